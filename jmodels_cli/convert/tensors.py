"""Renames, rearranges and quantizes a model's tensors, one at a time."""

import math
import re
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, TensorNameMap
from gguf.quants import quant_shape_to_byte_shape, quantize
from numpy.typing import NDArray

from jmodels_cli.convert import k_quants
from jmodels_cli.convert.config import Config
from jmodels_cli.convert.types import tensor_type
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.safetensors import SourceTensor, read_tensors
from jmodels_cli.reporting import progress

PIECE_VALUES = 1 << 20
# Parts that see images, and tables that readers compute for themselves.
_LEFT_OUT = re.compile(
    r"vision_tower|multi_modal_projector|rotary_emb\.inv_freq|\.attn\.(masked_)?bias$"
)


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: GGMLQuantizationType
    source: SourceTensor
    rows: NDArray[np.intp]  # of the source, in their new order
    plus_one: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.source.shape[1:]

    def stored(self) -> NDArray[np.uint8]:
        pieces, encode = [], k_quants.quantize if self.type.name.endswith("_K") else quantize
        for rows in np.array_split(
            self.rows, min(len(self.rows), math.prod(self.shape) // PIECE_VALUES + 1)
        ):
            values = self.source.floats(rows)
            pieces.append(encode(values + 1 if self.plus_one else values, self.type))
        return np.concatenate(pieces).view(np.uint8)


def plan_tensors(
    folder: Path, config: Config, vocabulary_size: int, type_name: str
) -> list[PlannedTensor]:
    names = TensorNameMap(MODEL_ARCH[config.architecture.upper()], config.layers)
    plans = []
    if (divisors := config.rope_divisors()) is not None:
        source = SourceTensor("rope_freqs.weight", "F32", divisors.shape, divisors.view(np.uint8))
        plans.append(
            PlannedTensor(source.name, GGMLQuantizationType.F32, source, np.arange(len(divisors)))
        )
    sources = read_tensors(folder)
    has_head = any(source.name.endswith("lm_head.weight") for source in sources)
    head = "output.weight" if has_head else "token_embd.weight"
    for source in sources:
        if _LEFT_OUT.search(source.name):
            continue
        name = names.get_name(source.name.replace("language_model.", ""), (".weight", ".bias"))
        if name is None:
            raise JModelsError(
                f"GGUF's {config.architecture} has no place for tensor {source.name!r}"
            )
        if not 0 < math.prod(source.shape) <= len(source.data):
            raise JModelsError(f"the size of tensor {source.name!r} does not match its shape")
        if config.architecture == "gpt2" and name.startswith("blk.") and len(source.shape) == 2:
            source = replace(source, shape=source.shape[::-1], by_column=True)
        rows = np.arange(source.shape[0])
        if name in ("token_embd.weight", "output.weight"):
            rows = rows[:vocabulary_size]
        if config.architecture == "llama" and re.search(r"attn_[qk]\.", name):
            # transformers pairs a head's two halves for RoPE, and GGUF's llama pairs neighbours.
            rows = rows.reshape(-1, 2, config.head_size // 2).swapaxes(1, 2).ravel()
        # Gemma's norms multiply by one plus their weight.
        plus_one = config.architecture == "gemma3" and name.endswith("norm.weight")
        plans.append(
            PlannedTensor(
                name,
                tensor_type(name, source.shape, type_name, config, head),
                source,
                rows,
                plus_one,
            )
        )
    return plans


def write_tensors(writer: GGUFWriter, plans: list[PlannedTensor]) -> None:
    """Writes the whole file, with the keys that the writer has been given."""
    total = 0
    for plan in plans:
        shape = quant_shape_to_byte_shape(plan.shape, plan.type)
        writer.add_tensor_info(plan.name, shape, np.dtype(np.uint8), math.prod(shape), plan.type)
        total += math.prod(shape)
    with closing(writer), progress("converting", total, "B") as advance:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for plan in plans:
            stored = plan.stored()
            writer.write_tensor_data(stored)
            advance(stored.nbytes)
