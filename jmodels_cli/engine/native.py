"""The native library, its constants, and memory to hand to it."""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine import _native  # type: ignore[attr-defined]
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import mebibytes

ffi: Any = _native.ffi
lib: Any = _native.lib

CHUNK: int = lib.JM_CHUNK
PAGE: int = lib.JM_PAGE
PANEL: int = lib.JM_PANEL
STRIP: int = lib.JM_STRIP

HUGE_PAGE = 2 << 20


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


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeros, on huge pages where the system has them. Memory is used only once it is written."""
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, max(size + slack, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise JModelsError(f"out of memory: the system refused {mebibytes(size)}") from None
    memory = np.frombuffer(mapping, np.uint8)
    start = -address(memory) % HUGE_PAGE if slack else 0
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size]


def pointer(array: NDArray[Any] | None, kind: str) -> Any:
    """The caller keeps the array alive for as long as C may use the pointer."""
    return ffi.NULL if array is None else ffi.cast(f"{kind} *", ffi.from_buffer(array))


def address(array: NDArray[Any]) -> int:
    return int(ffi.cast("uintptr_t", ffi.from_buffer(array)))
