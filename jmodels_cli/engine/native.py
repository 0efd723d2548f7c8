"""The native library, its constants, and memory to hand to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine._native import ffi as ffi
from jmodels_cli.engine._native import lib as lib
from jmodels_cli.engine.memory import map_zeros

CHUNK: int = lib.JM_CHUNK
MAX_EXPERTS: int = lib.JM_MAX_EXPERTS
MAX_HEAD: int = lib.JM_MAX_HEAD
PAGE: int = lib.JM_PAGE
PANEL: int = lib.JM_PANEL
STRIP: int = lib.JM_STRIP


@dataclass(frozen=True)
class Format:
    index: int
    columns: int  # in one stored block
    stored_bytes: int
    packed_bytes: int  # of one block for a whole panel

    @property
    def quantized(self) -> bool:
        return self.columns > 1


def _entries(entry_at: Callable[[int], Any]) -> Iterator[Any]:
    return takewhile(bool, map(entry_at, count()))


FORMATS = {
    ffi.string(entry.name).decode(): Format(
        index, entry.columns, entry.stored_bytes, entry.packed_bytes
    )
    for index, entry in enumerate(_entries(lib.jm_format_at))
}

# The instruction sets that this CPU runs, from slowest to fastest.
KERNELS: dict[str, Any] = {
    ffi.string(entry.name).decode(): entry.kernels
    for entry in _entries(lib.jm_isa_at)
    if entry.kernels
}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(width: int) -> int:
    return round_up(width, STRIP)


def pad(values: NDArray[np.float32]) -> NDArray[np.float32]:
    result = np.zeros(padded(len(values)), np.float32)
    result[: len(values)] = values
    return result


def allocate(size: int) -> NDArray[np.uint8]:
    return np.frombuffer(map_zeros(size), np.uint8)


def pointer(array: NDArray[Any] | None, kind: str) -> Any:
    """The caller keeps the array alive for as long as C may use the pointer."""
    return ffi.NULL if array is None else ffi.cast(f"{kind} *", ffi.from_buffer(array))
