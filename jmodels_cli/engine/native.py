"""The native library, its constants, and memory to hand to it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from jmodels_cli.engine._native import ffi as ffi
from jmodels_cli.engine._native import lib as lib
from jmodels_cli.system.resources import map_zeros

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

CHUNK: int = lib.JM_CHUNK
MAX_EXPERTS: int = lib.JM_MAX_EXPERTS
MAX_HADAMARD: int = lib.JM_MAX_HADAMARD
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
    packed_as: int  # This is the index of the format whose kernels read it.
    grid_entries: int
    name: str

    @property
    def quantized(self) -> bool:
        return self.columns > 1

    @cached_property
    def grid(self) -> NDArray[np.uint64] | None:
        """Returns the gguf package's grid for the type, in the form that jm_pack takes."""
        if not self.grid_entries:
            return None
        kind = getattr(quants, self.name)
        kind.init_grid()
        ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(self.grid_entries, -1))
        return np.pad(ranks, [(0, 0), (0, 8 - ranks.shape[1])]).astype(np.uint8).view(np.uint64)


def _entries(entry_at: Callable[[int], Any]) -> Iterator[Any]:
    return takewhile(bool, map(entry_at, count()))


def _format(index: int, entry: Any) -> Format:
    sizes = entry.columns, entry.stored_bytes, entry.packed_bytes
    name = ffi.string(entry.name).decode()
    return Format(index, *sizes, entry.packed_as, entry.grid_entries, name)


FORMATS = {f.name: f for f in map(_format, count(), _entries(lib.jm_format_at))}

BUILT_ISAS = [ffi.string(entry.name).decode() for entry in _entries(lib.jm_isa_at)]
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


def map_in(memory: memoryview) -> None:
    """Reads a byte from each page of a mapped file, and lets other threads run meanwhile."""
    lib.jm_map_in(pointer(np.asarray(memory), "uint8_t"), len(memory))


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
    starts = [pointer(share, "uint8_t") for share in shares]
    seconds = []
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(5):
            start = time.perf_counter()
            list(executor.map(lib.jm_read_memory, starts, map(len, shares)))
            seconds.append(time.perf_counter() - start)
    return READ_TEST_BYTES / min(seconds)
