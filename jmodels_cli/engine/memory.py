"""One account of a device's weights, KV caches and prompt caches, against what is really free.

The system knows only of pages that have been written. The account adds what running requests have
been promised and not yet used, and what the prompt caches could give back.

It imports nothing slow, so that a command can fault memory in while Python imports NumPy.
"""

import threading
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

from jmodels_cli.engine._native import ffi, lib
from jmodels_cli.errors import OutOfMemoryError, mebibytes
from jmodels_cli.system import forks
from jmodels_cli.system.resources import free_memory, map_zeros, physical_memory

# Working buffers, logits and Python's own objects come out of this.
HEADROOM = 256 << 20
# A context stops growing this far short of the end, since a pass touches memory of its own.
RESERVE = 64 << 20
# One thread can fault in about this much before packing starts.
MOST_PREFAULTED = 1 << 30


class Holder(Protocol):
    def allocations(self) -> Iterable[Sized]:
        """Yields its KV pages and recurrent states, which other holders may share."""


class Footprint(NamedTuple):
    """Some allocations, by their identities, and their bytes with each counted once."""

    ids: frozenset[int]
    size: int

    @staticmethod
    def of(allocations: Iterable[Sized]) -> "Footprint":
        sizes = {id(item): len(item) for item in allocations}
        return Footprint(frozenset(sizes), sum(sizes.values()))


class Cache(Protocol):
    def footprint(self) -> Footprint:
        """Every request asks for it several times. No two caches share memory."""

    def evict(self) -> bool:
        """Drops the entry that was used longest ago, and says whether there was one."""


class MemoryAccount:
    def __init__(self) -> None:
        self._caches: WeakSet[Cache] = WeakSet()
        self.kv_limit: int | None = None  # It bounds the sum of all reservations, in bytes.
        self.unload: Callable[[], bool] | None = None  # It closes an idle model, if there is one.
        self._weights: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        # Memory that a thread is faulting in, and the function that stops that thread.
        self._prefaulted: tuple[memoryview, Callable[[], None]] | None = None
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may close a stream at any time.
        self.reservations: dict[Holder, int] = {}
        self._loans: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def add_cache(self, cache: Cache) -> None:
        with self._lock:
            self._caches.add(cache)

    def reserve(self, holder: Holder, size: int) -> bool:
        """Promises a request the bytes that it may come to hold, if they fit beside the promises to
        others. One that is alone always gets them, since waiting would gain it nothing."""
        with self._lock:
            promised = size + sum(self.reservations.values())
            if self.reservations:
                if self.kv_limit is not None and promised > self.kv_limit:
                    return False
                # Whatever is allocated already either serves a promise or can be evicted.
                if promised + self._lent() + HEADROOM > self._free() + self._held(holder):
                    return False
            self.reservations[holder] = size
            return True

    def release(self, holder: Holder) -> None:
        with self._lock:
            self.reservations.pop(holder, None)

    def lend(self, borrower: object, size: int, what: str) -> bool:
        """Counts an encoder's buffers as promised, until they are taken back. It says False if they
        must wait for another's, and raises if no wait would help."""
        self.make_room(size + self._promised())
        with self._lock:
            free = max(0, self._free() - self._promised() - RESERVE)
            if size <= free:
                self._loans[borrower] = size
                return True
            if self._loans:
                return False
        raise OutOfMemoryError(
            f"{what} needs {mebibytes(size)} of memory, and {mebibytes(free)} is available; "
            "lower --image-tokens"
        )

    def take_back(self, borrower: object) -> None:
        with self._lock:
            self._loans.pop(borrower, None)

    def make_room(self, size: int) -> bool:
        """Evicts cache entries, and then idle models, until `size` more bytes leave headroom. It
        says whether they fit without touching the reserve."""
        while size + HEADROOM > (free := self._free()):
            has_evicted = any(cache.evict() for cache in self._all_caches())
            if not has_evicted and not (self.unload and self.unload()):
                break
        return size + RESERVE <= free

    def has_spare(self, size: int) -> bool:
        """Says whether something that could be done without fits beside all that is promised."""
        return size + HEADROOM + self._promised() <= self._free()

    def unpromised(self) -> int:
        """Returns what could still be promised, with the prompt caches emptied for it."""
        with self._lock:
            promised = sum(self.reservations.values()) + self._lent()
            return self._free() + self._held() - promised - HEADROOM

    def caches_outweigh_free(self) -> bool:
        """Other programs cannot ask for memory back, so the caches leave as much as they hold."""
        return sum(cache.footprint().size for cache in self._all_caches()) > self._free()

    def obtainable(self) -> int:
        """Returns the bytes that would be free with no request running, and no idle model."""
        idle = self._weight_bytes() if self.unload else 0
        return self._free() + self._held() + idle

    def could_hold_weights(self, size: int) -> bool:
        if self._prefaulted and size <= len(self._prefaulted[0]):
            return True
        self._take_prefaulted()  # It then counts as free again.
        return size + HEADROOM <= self.obtainable()

    def allocate_weights(self, size: int) -> memoryview:
        memory = self._take_prefaulted()
        if memory is None or len(memory) < size:
            del memory  # A mapping that is too small must be gone before the new one is counted.
            memory = self._map_if_it_fits(size)
        with self._lock:
            self._weights[memory.obj] = size
        return memory[:size]

    def prefault(self, file_size: int) -> None:
        """Faults memory in for the next model's weights, on a core that would idle while Python
        reads the header. In a virtual machine, fresh pages can cost more than packing does."""
        # Packed weights are up to a few percent larger than the file, and hardly ever half.
        if not self.has_spare(expected := file_size + file_size // 16):
            return
        with suppress(OutOfMemoryError):  # Loading will say so, once it knows the real size.
            memory = map_zeros(expected)
            size = min(file_size // 2, MOST_PREFAULTED)
            flag = ffi.new("int32_t *")
            arguments = ffi.from_buffer("uint8_t[]", memory), size, flag
            thread = threading.Thread(target=lib.jm_fault_in, args=arguments, daemon=True)
            thread.start()

            def stop() -> None:
                flag[0] = 1
                thread.join()

            self._prefaulted = memory, stop

    def _take_prefaulted(self) -> memoryview | None:
        if not self._prefaulted:
            return None
        memory, stop = self._prefaulted
        self._prefaulted = None
        stop()
        return memory

    def _map_if_it_fits(self, size: int) -> memoryview:
        """The system would grant more than it has, and kill the process as it loads. Running
        requests keep their headroom too, without which they would stop short of their promises."""
        promised = self._promised()
        self.make_room(size + promised)
        if self.reservations:
            promised += HEADROOM
        if size > (free := max(0, self._free() - promised)):
            raise OutOfMemoryError(
                f"the model needs {mebibytes(size)} of memory, and {mebibytes(free)} is available; "
                "use a smaller model or quantization"
            )
        return map_zeros(size)

    def _promised(self) -> int:
        """Returns what running requests have been promised, and have not used yet."""
        with self._lock:
            unused = sum(self.reservations.values()) - held_bytes([*self.reservations])
            return max(0, unused) + self._lent()

    def _lent(self) -> int:
        """A loan counts in full even once it has been written, which errs on the safe side."""
        with self._lock:
            return sum(self._loans.values())

    def _free(self) -> int:
        """Where the system does not say what is in use, what this account holds still counts."""
        return min(free_memory(), physical_memory() - self._weight_bytes() - self._held())

    def _held(self, *others: Holder) -> int:
        return held_bytes([*self.reservations, *others], self._all_caches())

    # A weak container that another thread adds to cannot be iterated.

    def _all_caches(self) -> list[Cache]:
        with self._lock:
            return list(self._caches)

    def _weight_bytes(self) -> int:
        with self._lock:
            return sum(self._weights.values())


def held_bytes(holders: Iterable[Holder], caches: Iterable[Cache] = ()) -> int:
    cached = [cache.footprint() for cache in caches]
    allocations = [item for holder in holders for item in holder.allocations()]
    for footprint in cached:
        allocations = [item for item in allocations if id(item) not in footprint.ids]
    return Footprint.of(allocations).size + sum(footprint.size for footprint in cached)
