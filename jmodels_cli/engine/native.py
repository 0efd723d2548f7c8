"""The native library, its constants, and memory to hand to it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine._native import ffi as ffi
from jmodels_cli.engine._native import lib as lib
from jmodels_cli.system.resources import map_zeros

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

CHUNK: int = lib.JM_CHUNK
MAX_EXPERTS: int = lib.JM_MAX_EXPERTS
MAX_HEAD: int = lib.JM_MAX_HEAD
PAGE: int = lib.JM_PAGE
PANEL: int = lib.JM_PANEL
STRIP: int = lib.JM_STRIP

# This is larger than any last-level cache that a process is likely to have to itself.
READ_TEST_BYTES = 512 << 20


@dataclass(frozen=True)
class Format:
    index: int
    columns: int  # One stored block has this many.
    stored_bytes: int
    packed_bytes: int  # One block takes this many for a whole panel.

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


def pad(values: Floats) -> Floats:
    result = np.zeros(padded(len(values)), np.float32)
    result[: len(values)] = values
    return result


def allocate(size: int) -> Bytes:
    return np.frombuffer(map_zeros(size), np.uint8)


def pointer(array: NDArray[Any] | None, kind: str) -> Any:
    """The caller keeps the array alive for as long as C may use the pointer."""
    return ffi.NULL if array is None else ffi.cast(f"{kind} *", ffi.from_buffer(array))


class DefaultFloatMode:
    """Another library may have changed this thread's rounding, or made it flush subnormals.
    Python's and NumPy's arithmetic runs within this wherever it feeds a logit or a token."""

    def __enter__(self) -> None:
        self._saved = ffi.new("jm_float_mode *")
        lib.jm_enter_default_float_mode(self._saved)

    def __exit__(self, *exception: object) -> None:
        lib.jm_restore_float_mode(self._saved)


def read_rate(threads: int) -> float:
    """Measures the bytes that this machine reads in a second, which is the limit of decode."""
    memory = allocate(READ_TEST_BYTES)
    memory[::4096] = 1  # Pages that were never written all share one frame.
    shares = np.array_split(memory, threads)
    starts, seconds = [pointer(share, "uint8_t") for share in shares], []
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(5):
            start = time.perf_counter()
            list(executor.map(lib.jm_read_memory, starts, map(len, shares)))
            seconds.append(time.perf_counter() - start)
    return READ_TEST_BYTES / min(seconds)
