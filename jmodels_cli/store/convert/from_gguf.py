"""Gives a GGUF file's matrices another type, and keeps its keys and its other tensors."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValueType, GGUFWriter

from jmodels_cli.architectures import build_network, is_draft_head
from jmodels_cli.engine.native import FORMATS, Bytes
from jmodels_cli.files.gguf_file import GGUFFile, Tensor
from jmodels_cli.reporting import log
from jmodels_cli.store.convert.tensor_types import Mix, file_type
from jmodels_cli.store.convert.writing import PlannedTensor, write_file, writing

MAX_ALIGNMENT = 1 << 21
# These describe the old file, and not the model.
_REPLACED = "general.file_type", "general.quantization_version", "split."
_FLOATS = {name for name, format in FORMATS.items() if not format.quantized}


class _StoredValue(bytes):
    """A key's type and value, as a file had them."""


class _Writer(GGUFWriter):
    """The stock writer cannot say all that a file may hold, such as an empty array."""

    def _pack_val(self, val: Any, *arguments: Any, **options: Any) -> bytes:
        return val if type(val) is _StoredValue else super()._pack_val(val, *arguments, **options)


def requantize(source: Path, out: Path, type_name: str, overwrite: bool = True) -> None:
    file = GGUFFile(source)
    # Of a model that does not run, we cannot tell what must stay float.
    if not is_draft_head(file):
        build_network(file)
    with writing(out, file.paths, overwrite) as temporary:
        tensors = _plan_tensors(file, type_name)
        writer = _Writer(temporary, "")
        writer.data_alignment = file.metadata.integer("general.alignment", 32, most=MAX_ALIGNMENT)
        writer.kv_data[0].clear()
        for key, value in file.stored_keys().items():
            if not key.startswith(_REPLACED):
                writer.add_key_value(key, _StoredValue(value), GGUFValueType.STRING)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        writer.add_file_type(file_type(type_name))
        write_file(writer, temporary, tensors)


def _plan_tensors(file: GGUFFile, type_name: str) -> list[PlannedTensor]:
    keys = file.metadata.section(file.metadata.text("general.architecture"))
    layers = keys.integer("block_count")
    heads = keys.integer_at("attention.head_count", 0, layers)
    kv_heads = keys.integer_at("attention.head_count_kv", 0, layers, heads, least=0)
    mix = Mix(type_name, layers, kv_heads < heads, keys.integer("expert_count", 0, least=0))
    tensors = file.tensors.values()
    types = mix.types({tensor.name: tensor.shape for tensor in tensors})
    if lossy := {tensor.type.name for tensor in tensors if tensor.name in types} - _FLOATS:
        log.warning(
            "%s is already quantized (%s), and the errors add up; "
            "an F16 or BF16 file gives a better result",
            file.path,
            ", ".join(sorted(lossy)),
        )
    plans = []
    for tensor in tensors:
        kind = types.get(tensor.name, tensor.type)
        read = partial(_read, tensor, kind == tensor.type or tensor.type.name in _FLOATS)
        plans.append(PlannedTensor(tensor.name, kind, tensor.shape, read, kind == tensor.type))
    return plans


def _read(tensor: Tensor, as_stored: bool, piece: slice) -> tuple[Bytes, str]:
    rows = tensor.rows[piece] if as_stored else tensor.dequantize(piece).view(np.uint8)
    return rows, tensor.type.name if as_stored else "F32"
