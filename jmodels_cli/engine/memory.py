"""Anonymous memory, on huge pages where the system has them. It imports nothing slow."""

import contextlib
import mmap
import threading

from jmodels_cli.engine._native import ffi, lib
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import mebibytes
from jmodels_cli.system.resources import free_memory

HUGE_PAGE = 2 << 20
# About what one thread can fault in before packing starts.
MOST_HEAD_START = 1 << 30


def map_zeros(size: int) -> memoryview:
    """It takes up memory only once it is written."""
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, max(size + slack, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise JModelsError(f"out of memory: the system refused {mebibytes(size)}") from None
    start = -address(memoryview(mapping)) % HUGE_PAGE if slack else 0
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(mapping)[start : start + size]


def address(buffer: object) -> int:
    return int(ffi.cast("uintptr_t", ffi.from_buffer(buffer)))


class _HeadStart:
    def __init__(self, file_size: int) -> None:
        # Packed weights are up to a few percent larger than their file, and hardly ever half of it.
        self._memory = _map_if_it_fits(file_size + file_size // 16)
        self._stop = ffi.new("int32_t *")
        start = ffi.from_buffer("uint8_t[]", self._memory)
        size = min(file_size // 2, MOST_HEAD_START)
        self._thread = threading.Thread(
            target=lib.jm_fault_in, args=(start, size, self._stop), daemon=True
        )
        self._thread.start()

    def finish(self) -> memoryview:
        self._stop[0] = 1
        self._thread.join()
        return self._memory


_head_starts: list[_HeadStart] = []


def expect_weights(file_size: int) -> None:
    """Faults memory in for the next model, on a core that would idle while Python imports NumPy and
    reads the header. In a virtual machine, fresh pages can cost more than packing them does."""
    # Loading will say what is wrong, once it knows the real size.
    with contextlib.suppress(JModelsError):
        _head_starts.append(_HeadStart(file_size))


def map_for_weights(size: int) -> memoryview:
    if _head_starts and len(ready := _head_starts.pop().finish()) >= size:
        return ready[:size]
    ready = memoryview(b"")  # a head start that was too small counts as free again
    return _map_if_it_fits(size)


def _map_if_it_fits(size: int) -> memoryview:
    """The system would grant more than it has, and kill the process part-way through loading."""
    if size > (free := free_memory()):
        raise JModelsError(
            f"the model needs {mebibytes(size)} of memory, and {mebibytes(free)} is available; "
            "use a smaller model or quantization"
        )
    return map_zeros(size)
