"""What a PEFT folder may hold beside its factors: whole embeddings, a tokenizer and a template."""

import re
from pathlib import Path

import numpy as np

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.parts import check_companion, configured_template, read_json
from jmodels_cli.files.safetensors import SourceTensor
from jmodels_cli.files.tensor_types import BLOCKS
from jmodels_cli.system.text import decode

MERGE_FIRST = "merge it into its base model with PEFT, and run that"
ROWS_AT_ONCE = 2048
BF16_ERROR = 2**-7

_TABLE = re.compile(r".*\.(\w+)\.base_layer\.weight")


def is_copy_of_table(source: SourceTensor, base: GGUFFile) -> bool:
    """PEFT saves the embeddings or the head whole if an adapter touches them, changed or not. Each
    row of a copy is as near to the base's as the base's quantization allows."""
    if not (match := _TABLE.fullmatch(source.name)):
        return False
    source.check()
    head = base.tensors.get("output.weight") if match[1] == "lm_head" else None
    table = head or base.tensors.get("token_embd.weight")
    if not table or source.shape[1:] != table.shape[1:] or source.shape[0] > table.shape[0]:
        return False
    weights, size = BLOCKS[table.type]
    tolerance = max(BF16_ERROR, 2 ** (2.5 - 8 * size / weights))
    for first in range(0, source.shape[0], ROWS_AT_ONCE):
        last = min(first + ROWS_AT_ONCE, source.shape[0])
        theirs = source.floats(np.arange(first, last))
        with np.errstate(all="ignore"):
            errors = np.linalg.norm(theirs - table.dequantize(slice(first, last)), axis=1)
            lengths = np.linalg.norm(theirs, axis=1)
            if not (errors <= tolerance * (lengths + lengths.mean() / 16)).all():
                return False
    return True


def check_same_tokens(folder: Path, base: GGUFFile) -> None:
    """A token that the adapter's tokenizer adds would never reach the model."""
    added = read_json(folder / "tokenizer.json", optional=True).get("added_tokens", [])
    pieces = base.metadata.strings("tokenizer.ggml.tokens") if added else []
    for entry in added:
        spellings = entry["content"], entry["content"].replace("\u2581", " ")
        is_within = 0 <= entry["id"] < len(pieces)  # Gemma's token for images is not.
        if is_within and pieces[entry["id"]].decode(errors="replace") not in spellings:
            raise JModelsError(f"the adapter adds the token {entry['content']!r}; {MERGE_FIRST}")


def own_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        check_companion(path)
        return decode(path.read_bytes(), str(path))
    source = configured_template(folder / "tokenizer_config.json")
    return source if isinstance(source, str) else None
