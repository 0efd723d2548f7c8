"""Brings a model's weights into reach: mapped from a packed file, or else packed into memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging import WARNING

from jmodels_cli.engine.device import Device
from jmodels_cli.engine.memory import HEADROOM
from jmodels_cli.engine.native import map_in
from jmodels_cli.engine.weights import Layout, MappedStore, Store, Weights, in_background
from jmodels_cli.errors import JModelsError, OutOfMemoryError, mebibytes
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.reporting import log
from jmodels_cli.store.cache_folder import PACKED_HEADER_BYTES
from jmodels_cli.store.packed import OpenFile, PackedFile
from jmodels_cli.system.files import map_file, read_at
from jmodels_cli.system.resources import free_memory, page_cache_room

SPARE_DISK = 1 << 30  # A file that nobody asked for never fills the disk.
SLOW_SECONDS = 2
LEAST_WORTH_PACKING = 1 << 30
STEP_BYTES = 32 << 20


@contextmanager
def loading(file: GGUFFile, weights: Weights, device: Device) -> Iterator[Store]:
    """Yields a store, which other threads make ready while the body runs."""
    packed = PackedFile(file, weights, device.settings.threads)
    opened = packed.open()
    if not (opened or device.memory.could_hold_weights(weights.size)):
        opened = _pack_unasked(packed, device.memory.obtainable())
    if opened:
        adapter = weights.subset(m for m in weights.placements if m not in packed.layout.placements)
        with _mapping(packed, opened, device) as mapped, filling(adapter, device) as extra:
            mapped.update(extra)
            yield mapped
        return
    start = time.perf_counter()
    with filling(weights, device) as store:
        yield store
    seconds = time.perf_counter() - start
    if seconds > SLOW_SECONDS and weights.size > LEAST_WORTH_PACKING and log.isEnabledFor(WARNING):
        with suppress(OSError):
            packed.path.parent.mkdir(parents=True, exist_ok=True)
            packed.path.with_suffix(".mentioned").touch(exist_ok=False)
            log.warning(
                "loading took %.1f s; after `jmodels pack MODEL`, which takes %s of disk space, "
                "this model starts at once",
                seconds,
                mebibytes(packed.size),
            )


@contextmanager
def filling(layout: Layout, device: Device) -> Iterator[Store]:
    store = layout.store(device.memory.allocate_weights(layout.size))
    with layout.filling(store, device.settings.threads):
        yield store


def _pack_unasked(packed: PackedFile, free: int) -> OpenFile | None:
    """A model that only lacks headroom may still go into memory, if it cannot be packed."""
    size = packed.layout.size
    shortage = f"the model needs {mebibytes(size + HEADROOM)} of memory, "
    shortage += f"and {mebibytes(free)} is available"
    try:
        packed.check_space(SPARE_DISK)
        log.warning(
            "%s; so it will run from a packed file, which takes %s in %s until `jmodels rm`",
            shortage,
            mebibytes(packed.size),
            packed.path.parent,
        )
        return packed.write()
    except (JModelsError, OSError) as error:
        if size <= free:
            return None
        raise OutOfMemoryError(f"{shortage}; it could run from the disk, but {error}") from None


@contextmanager
def _mapping(packed: PackedFile, opened: OpenFile, device: Device) -> Iterator[MappedStore]:
    """Reads the matrices that every token needs, and leaves the experts until they are chosen."""
    memory = map_file(opened.file, PACKED_HEADER_BYTES + packed.dense.size)[PACKED_HEADER_BYTES:]
    store = MappedStore(packed.layout.store(memory))
    store.check = opened.check
    if packed.size + HEADROOM <= (room := page_cache_room()):
        memory = memory[: packed.dense.size]
        read = _map_in
    else:
        # The system would drop any page of the file to make room for another, so these are copied.
        # The other half of the memory is for the context, and for what comes and goes.
        budget = min(room, free_memory() - HEADROOM) // 2
        places = packed.dense.placements
        kept = packed.dense.subset(m for m, at in places.items() if at.offset + m.size <= budget)
        memory = device.memory.allocate_weights(kept.size)
        read = partial(_copy_in, opened)
        store.update(kept.store(memory))
        if packed.dense.size > room:
            log.warning(
                "each token reads %s of weights from the disk, which is slow; "
                "a smaller model or quantization would stay in memory",
                mebibytes(packed.dense.size - kept.size),
            )
    starts = range(0, len(memory), STEP_BYTES)
    tasks = (partial(read, memory[start : start + STEP_BYTES], start) for start in starts)
    with in_background("loading", len(memory), tasks, device.settings.threads):
        yield store


def _map_in(memory: memoryview, offset: int) -> int:
    map_in(memory)
    return len(memory)


def _copy_in(opened: OpenFile, memory: memoryview, offset: int) -> int:
    if read_at(opened.file, memory, PACKED_HEADER_BYTES + offset) < len(memory):
        raise JModelsError(f"cannot read all of {opened.file.name}")
    return len(memory)
