"""Converts a safetensors model to a standard GGUF file.

Tensors are renamed, rearranged and quantized one at a time, so a model need not fit in memory.
"""

import hashlib
import math
import os
import re
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    MODEL_ARCH,
    GGMLQuantizationType,
    GGUFWriter,
    LlamaFileType,
    TensorNameMap,
)
from gguf.quants import quant_shape_to_byte_shape, quantize
from numpy.typing import NDArray

from jmodels_cli.architectures import build_network
from jmodels_cli.errors import JModelsError, one_line
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.safetensors import (
    COMPANION_FILES,
    MALFORMED,
    SourceTensor,
    check_companion,
    read_tensors,
    weight_files,
)
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.reporting import progress
from jmodels_cli.store.convert import k_quants
from jmodels_cli.store.convert.keys import Config, add_vocabulary
from jmodels_cli.system.files import converted_folder, replacing
from jmodels_cli.tokenizer import Tokenizer

# This goes into a cached file's name. Raise it when a source would convert to a better file.
CONVERTER_VERSION = 1


def convert(folder: Path, out: Path, type_name: str, name: str) -> None:
    if type_name not in CONVERT_TYPES:
        raise JModelsError(f"cannot convert to {type_name}; choose from {', '.join(CONVERT_TYPES)}")
    with replacing(out) as temporary:
        try:
            with np.errstate(all="ignore"):  # Weights that are not finite get their own error.
                _write(folder, temporary, type_name, name)
        except MALFORMED as error:
            raise JModelsError(
                f"a JSON file in {folder} has a missing or malformed entry: {error!r}"
            ) from error
        # Only a file that will load gets the name.
        file = GGUFFile(temporary)
        build_network(file, "packed").check_vocabulary(len(Tokenizer(file.metadata).vocabulary))


def _write(folder: Path, out: Path, type_name: str, name: str) -> None:
    for path in (folder / file for file in COMPANION_FILES):
        if path.exists():
            check_companion(path)
    config = Config(folder)
    writer = GGUFWriter(out, config.architecture)
    writer.add_name(one_line(name))
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_file_type(_file_type(type_name))
    config.add_keys(writer)
    sources = _named_sources(folder, config)
    size = add_vocabulary(writer, folder, config, _embedding_rows(sources, config))
    _write_tensors(writer, out, _plan_tensors(sources, config, size, type_name))


def converted(folder: Path, type_name: str, name: str) -> Path:
    """Returns the cached conversion of a folder, and makes it if the folder is new or changed."""
    sources = [folder / file for file in (*COMPANION_FILES, *weight_files(folder))]
    stamps = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
        for path in filter(os.path.exists, sources)
    ]
    digest = hashlib.sha256(ascii((CONVERTER_VERSION, stamps)).encode()).hexdigest()[:16]
    out = converted_folder() / f"{name.replace('/', '--')}-{digest}-{type_name}.gguf"
    if not out.exists():
        convert(folder, out, type_name, name)
    return out


def _file_type(type_name: str) -> LlamaFileType:
    irregular = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}
    return LlamaFileType[irregular.get(type_name, f"MOSTLY_{type_name}")]


# A K-quant needs a width that 256 divides. Any other matrix takes these types instead.
NARROW = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
LAYERS_OF_70B = 80


def _tensor_type(
    name: str, shape: tuple[int, ...], choice: str, config: Config, head: str
) -> GGMLQuantizationType:
    """Returns the type that llama-quantize gives a tensor. `head` is the one that gives logits."""
    if len(shape) == 1 or name == "position_embd.weight":
        return GGMLQuantizationType.F32
    kind = choice.removesuffix("_M")
    if kind in NARROW:
        kind = "Q6_K" if name == head else _in_mix(name, kind, config)
    for fallback in kind, NARROW.get(kind, kind):
        if shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[fallback]][0] == 0:
            return GGMLQuantizationType[fallback]
    return GGMLQuantizationType.F16


def _in_mix(name: str, kind: str, config: Config) -> str:
    """Gives six bits to the value and down projections, which matter most, in the
    first and last eighth of the layers, and in every third one between."""
    if not (match := re.fullmatch(r"blk\.(\d+)\.(attn_v|attn_qkv|ffn_down)\.weight", name)):
        return kind
    layer, count = int(match[1]), config.layers
    if not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2:
        return "Q6_K"
    is_70b = count == LAYERS_OF_70B and config.kv_heads < config.heads
    return "Q5_K" if is_70b and match[2] == "attn_v" and kind == "Q4_K" else kind


PIECE_VALUES = 1 << 20
# A vision tower is left out, and so are the tables that readers compute for themselves.
_LEFT_OUT = re.compile(
    r"vision_tower|multi_modal_projector|rotary_emb\.inv_freq|\.attn\.(masked_)?bias$"
)

Sources = dict[str, SourceTensor]


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor of the GGUF file, and how to make it from its source."""

    name: str
    type: GGMLQuantizationType
    source: SourceTensor
    rows: NDArray[np.intp]  # These are the source's rows, in their new order.
    plus_one: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.source.shape[1:]

    def stored(self) -> NDArray[np.uint8]:
        pieces, encode = [], k_quants.quantize if self.type.name.endswith("_K") else quantize
        count = min(len(self.rows), math.prod(self.shape) // PIECE_VALUES + 1)
        # Past this, float16 weights and scales would overflow.
        largest = np.inf if self.type.name in ("F32", "BF16") else np.finfo(np.float16).max
        for rows in np.array_split(self.rows, count):
            values = self.source.floats(rows)
            if not np.abs(values).max() < largest:
                raise JModelsError(
                    f"tensor {self.source.name!r} holds weights that are not finite as "
                    f"{self.type.name}"
                )
            pieces.append(encode(values + 1 if self.plus_one else values, self.type))
        return np.concatenate(pieces).view(np.uint8)


def _named_sources(folder: Path, config: Config) -> Sources:
    """Checks the tensors that a text model needs, and returns them under GGUF's names."""
    names = TensorNameMap(MODEL_ARCH[config.architecture.upper()], config.layers)
    sources: Sources = {}
    for source in read_tensors(folder):
        if _LEFT_OUT.search(source.name):
            continue
        name = names.get_name(source.name.replace("language_model.", ""), (".weight", ".bias"))
        if name is None or name in sources:
            raise JModelsError(
                f"GGUF's {config.architecture} has no place for tensor {source.name!r}"
            )
        source.check()
        if config.architecture == "gpt2" and name.startswith("blk.") and len(source.shape) == 2:
            source = replace(source, shape=source.shape[::-1], by_column=True)
        sources[name] = source
    return sources


def _embedding_rows(sources: Sources, config: Config) -> int:
    table = sources.get("token_embd.weight")
    if table is None or table.shape[1:] != (config.width,):
        raise JModelsError(f"the model has no embeddings of config.json's width, {config.width}")
    return table.shape[0]


def _plan_tensors(
    sources: Sources, config: Config, vocabulary_size: int, type_name: str
) -> list[PlannedTensor]:
    if (divisors := config.rope_divisors()) is not None:
        table = SourceTensor("rope_freqs.weight", "F32", divisors.shape, divisors.view(np.uint8))
        sources = {table.name: table} | sources
    head = "output.weight" if "output.weight" in sources else "token_embd.weight"
    plans = []
    for name, source in sources.items():
        rows = np.arange(source.shape[0])
        if name in ("token_embd.weight", "output.weight"):
            rows = rows[:vocabulary_size]
        if config.architecture == "llama" and re.search(r"attn_[qk]\.", name):
            if len(rows) % config.head_size or config.head_size % 2:
                raise JModelsError(
                    f"tensor {source.name!r} has the shape {source.shape}, which does not fit "
                    f"config.json's heads of {config.head_size}"
                )
            # transformers pairs a head's two halves for RoPE, and GGUF's llama pairs neighbours.
            rows = rows.reshape(-1, 2, config.head_size // 2).swapaxes(1, 2).ravel()
        # Gemma's norms multiply by one plus their weight.
        plus_one = config.architecture == "gemma3" and name.endswith("norm.weight")
        kind = _tensor_type(name, source.shape, type_name, config, head)
        plans.append(PlannedTensor(name, kind, source, rows, plus_one))
    return plans


def _write_tensors(writer: GGUFWriter, out: Path, plans: list[PlannedTensor]) -> None:
    """Writes the whole file, with the keys that the writer has been given."""
    total = 0
    for plan in plans:
        shape = quant_shape_to_byte_shape(plan.shape, plan.type)
        writer.add_tensor_info(plan.name, shape, np.dtype(np.uint8), math.prod(shape), plan.type)
        total += math.prod(shape)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    # The writer would use NumPy's `tofile`, which can miss a full disk.
    with out.open("ab") as file, progress("converting", total, "B") as advance:
        for plan in plans:
            writer.write_padding(file, file.tell())
            advance(file.write(plan.stored().tobytes()))
        writer.write_padding(file, file.tell())
