"""Gives a GGUF file's matrices another type, and keeps its keys and its other tensors."""

import struct
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValueType, GGUFWriter

from jmodels_cli.architectures import build_network, is_draft_head
from jmodels_cli.engine.native import FORMATS, Bytes
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile, Tensor
from jmodels_cli.files.overrides import NO_OVERRIDES, Overrides
from jmodels_cli.reporting import log
from jmodels_cli.store.convert.importance import MomentSource
from jmodels_cli.store.convert.tensor_types import Mix, file_type
from jmodels_cli.store.convert.writing import PlannedTensor, write_model, writing

MAX_ALIGNMENT = 1 << 21
# These describe the old file, and not the model.
_REPLACED = "general.file_type", "general.quantization_version", "quantize.", "split."
_FLOATS = {name for name, format in FORMATS.items() if not format.quantized}


class _StoredValue(bytes):
    """A key's type and value, as a file had them."""


class _Writer(GGUFWriter):
    """The stock writer cannot say all that a file may hold, such as an empty array."""

    def _pack_val(self, val: Any, *arguments: Any, **options: Any) -> bytes:
        return val if type(val) is _StoredValue else super()._pack_val(val, *arguments, **options)


def requantize(
    source: Path,
    out: Path,
    type_name: str,
    overwrite: bool = True,
    moments: MomentSource | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> None:
    file = GGUFFile(source, overrides)
    # Of a model that does not run, we cannot tell what must stay float.
    if not is_draft_head(file):
        build_network(file)
    with writing(out, file.paths, overwrite) as temporary:
        write_model(partial(_plan, file, temporary), temporary, type_name, moments)


def _plan(
    file: GGUFFile, out: Path, type_name: str, is_guided: bool
) -> tuple[GGUFWriter, list[PlannedTensor]]:
    writer = _Writer(out, "")
    stored = file.stored_keys()
    writer.data_alignment = file.metadata.integer("general.alignment", 32, most=MAX_ALIGNMENT)
    writer.kv_data[0].clear()
    overridden = dict(file.overrides.pairs)
    for key in stored | overridden:
        if key.startswith(_REPLACED):
            continue
        if key not in overridden:
            writer.add_key_value(key, _StoredValue(stored[key]), GGUFValueType.STRING)
        elif overridden[key]:
            _add_override(writer, key, file.metadata.value(key), stored.get(key))
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_file_type(file_type(type_name))
    return writer, _plan_tensors(file, type_name, is_guided)


def _add_override(writer: GGUFWriter, key: str, value: Any, old: bytes | None) -> None:
    """llama.cpp refuses a key of the wrong type, so a float stays one."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    kind = GGUFValueType.get_type(value)
    if kind == GGUFValueType.INT32 and old and old[0] == GGUFValueType.FLOAT32:
        kind = GGUFValueType.FLOAT32
    elif kind == GGUFValueType.INT32 and value >= 0:
        kind = GGUFValueType.UINT32
    try:
        packed = writer._pack_val(value, kind, add_vtype=True)
    except (OverflowError, ValueError, struct.error):
        raise JModelsError(f"GGUF cannot hold that value of {key}") from None
    writer.add_key_value(key, _StoredValue(packed), GGUFValueType.STRING)


def _plan_tensors(file: GGUFFile, type_name: str, is_guided: bool) -> list[PlannedTensor]:
    keys = file.metadata.section(file.metadata.text("general.architecture"))
    layers = keys.integer("block_count")
    heads = keys.integer_at("attention.head_count", 0, layers)
    kv_heads = keys.integer_at("attention.head_count_kv", 0, layers, heads, least=0)
    mix = Mix(
        type_name, layers, kv_heads < heads, keys.integer("expert_count", 0, least=0), is_guided
    )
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
