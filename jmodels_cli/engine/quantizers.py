"""The native quantizers of `convert`. native/abi/quantizing.h describes them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.native import (
    CHUNK,
    FORMATS,
    Bytes,
    Floats,
    ffi,
    lib,
    padded,
    pointer,
    round_up,
)


@dataclass(frozen=True)
class Guide:
    """The arrays of a jm_guide."""

    importance: Floats
    order: NDArray[np.int32] | None = None
    feedback: Floats | None = None


def quantize(floats: Bytes, source: str, target: str) -> Bytes | None:
    """Takes the bytes of a float type, and returns them as GGUF stores the target type. It returns
    None if a weight is not finite in that type."""
    index = lib.jm_find_quantizer(target.encode())
    given = FORMATS[source]
    wanted = FORMATS[target]
    count, rest = divmod(floats.size, given.stored_bytes)
    assert index >= 0 and not given.quantized and rest == 0 and count % wanted.columns == 0
    whole = padded(count)
    floats = floats.ravel()
    if whole > count:
        floats = np.pad(floats, (0, (whole - count) * given.stored_bytes))
    stored = np.empty(whole // wanted.columns * wanted.stored_bytes, np.uint8)
    arguments = pointer(floats, "uint8_t"), whole, pointer(stored, "uint8_t")
    fits = lib.jm_quantize(index, given.index, *arguments)
    return stored[: count // wanted.columns * wanted.stored_bytes] if fits else None


def takes_guide(target: str) -> bool:
    index = lib.jm_find_quantizer(target.encode())
    return index >= 0 and bool(lib.jm_takes_guide(index))


def quantize_guided(rows: Bytes, source: str, target: str, guide: Guide) -> Bytes | None:
    """Does as `quantize` does, for whole rows."""
    given = FORMATS[source]
    wanted = FORMATS[target]
    columns = rows.shape[1] // given.stored_bytes
    whole = round_up(columns, CHUNK)
    assert takes_guide(target) and not given.quantized and columns % wanted.columns == 0
    assert guide.importance.size == whole and (guide.order is None) == (guide.feedback is None)
    assert guide.order is None or guide.order.size == whole
    assert guide.feedback is None or guide.feedback.size == whole * CHUNK
    rows = np.ascontiguousarray(rows)
    stored = np.empty((len(rows), columns // wanted.columns * wanted.stored_bytes), np.uint8)
    arrays = zip(vars(guide).values(), ("float", "int32_t", "float"), strict=True)
    c_guide = ffi.new("jm_guide *", [pointer(*array) for array in arrays])
    floats = given.index, pointer(rows, "uint8_t"), len(rows), columns
    index = lib.jm_find_quantizer(target.encode())
    fits = lib.jm_quantize_guided(index, *floats, c_guide, pointer(stored, "uint8_t"))
    return stored if fits else None


def factor_moments(moments: NDArray[np.float64]) -> None:
    assert moments.shape == (CHUNK, CHUNK)
    lib.jm_factor_moments(pointer(moments, "double"))
