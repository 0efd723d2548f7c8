"""Runs a graph over more rows than a pass should hold, such as the patches of a picture.

Attention in both directions needs every row's keys before any row can go on. So the operations are
cut into stages before and after each attention, and a stage takes all the rows, a pass at a time.
Only the values that cross a cut are held for every row. Passes stay short, so they work within the
caches, and other programs get their turns on the device.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from jmodels_cli.engine.batch import Calls, Media, Segment
from jmodels_cli.engine.device import AbortedError, Device
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.kv_cache import LayerCache, Sequence
from jmodels_cli.engine.native import Bytes, Floats, allocate, ffi, padded, pointer, round_up
from jmodels_cli.engine.ops import Attend, Op, Value
from jmodels_cli.engine.program import buffer_sizes, lower, structs_of
from jmodels_cli.engine.weights import CACHE_LINE, Store

PASS_ROWS = 264  # It is a multiple of the rows in each instruction set's tiles.

Key = tuple[Value, str]  # A value in one of its forms.


@dataclass(frozen=True)
class _Stage:
    ops: Any
    is_windowed: bool
    # A jm_value of a value that crosses a cut, its form, the first pass's rows, and their size.
    moving: list[tuple[Any, str, Any, int]]


class StagedProgram:
    """It has buffers for an exact number of rows, and one thread uses it."""

    def __init__(
        self,
        device: Device,
        graph: Graph,
        store: Store,
        rows: int,
        windowed: Collection[LayerCache] = (),
    ) -> None:
        """The `windowed` layers attend within the spans of a run. They count by identity."""
        self._device = device
        self._graph = graph
        self.rows = rows
        self._plan = _Plan(graph, rows)
        self._buffers = self._plan.buffers(allocate)
        self._sequence = Sequence(graph.cache)
        self._sequence.reserve(rows)
        self._calls = [Calls(graph.cache, rows, device.most_threads) for _ in range(2)]
        self._stages = [self._lower(ops, store, windowed) for ops in self._plan.stages]

    @staticmethod
    def bytes_needed(graph: Graph, rows: int) -> int:
        sizes: list[int] = []

        def count(size: int) -> Bytes:
            sizes.append(size)
            return np.empty(0, np.uint8)

        _Plan(graph, rows).buffers(count)
        # A caller makes the inputs in a few steps, and they are then copied in.
        inputs = sum(3 * 4 * rows * value.width for value in graph.inputs.values())
        return sum(sizes) + graph.cache.size(rows) + inputs

    def run(
        self,
        inputs: Mapping[str, Floats],
        media: Media,
        cancelled: Callable[[], bool],
        advance: Callable[[float], object] | None = None,
    ) -> dict[str, Floats]:
        """Returns views, which the next run overwrites. `advance` gets each share of the work."""
        for name, value in self._graph.inputs.items():
            floats = self._floats(value)
            floats[:, : value.width] = inputs[name]
            floats[:, value.width :] = 0
        whole = self._call(self._calls[0], Media(positions=media.positions))
        within_spans = self._call(self._calls[1], media) if media.spans else whole
        for stage in self._stages:
            for index, first in enumerate(range(0, self.rows, self._plan.pass_rows)):
                if cancelled():
                    raise AbortedError
                call = ffi.new("jm_call *", (within_spans if stage.is_windowed else whole)[0])
                call.rows += first
                call.row_count = min(self._plan.pass_rows, self.rows - first)
                for struct, form, start, size in stage.moving:
                    setattr(struct, form, ffi.cast(_POINTERS[form], start + index * size))
                self._device.run(self._device.settings.isa, stage.ops, call, None)
                if advance:
                    advance(call.row_count / self.rows / len(self._stages))
        return {name: self._floats(x)[:, : x.width] for name, x in self._graph.outputs.items()}

    def _call(self, calls: Calls, media: Media) -> Any:
        segment = Segment("prompt", self._sequence, [0] * self.rows, [], media=media)
        return calls.make([segment], self._device.settings.threads)

    def _lower(self, ops: list[Op], store: Store, windowed: Collection[LayerCache]) -> _Stage:
        lowered = lower(ops, self._buffers, store)
        moving = [
            (struct, form, pointer(self._buffers[value, form], "uint8_t"), size)
            for value in _values(ops)
            if value in self._plan.crossing
            for form, size in self._plan.pass_sizes(value).items()
            for struct in structs_of(value, ops, lowered)
        ]
        is_windowed = isinstance(ops[0], Attend) and any(ops[0].cache is c for c in windowed)
        return _Stage(lowered, is_windowed, moving)

    def _floats(self, value: Value) -> Floats:
        floats = self._buffers[value, "floats"].view(np.float32)
        return floats.reshape(-1, padded(value.width))[: self.rows]


_POINTERS = {"floats": "float *", "blocks": "jm_block *", "row_blocks": "jm_block *"}


class _Plan:
    """The stages, and the buffers that they need."""

    def __init__(self, graph: Graph, rows: int) -> None:
        self._passes = -(-rows // PASS_ROWS)
        self.pass_rows = min(rows, PASS_ROWS)
        runs = groupby(graph.ops, lambda op: isinstance(op, Attend))
        self.stages = [list(ops) for _, ops in runs]
        given = list(graph.inputs.values())
        results = list(graph.outputs.values())
        self._steps = [given, *(_values([op]) for op in graph.ops), results]
        self.crossing: set[Value] = set()
        seen: set[Value] = set()
        for values in given, *map(_values, self.stages), results:
            self.crossing |= seen.intersection(values)
            seen.update(values)

    def pass_sizes(self, value: Value) -> dict[str, int]:
        sizes = buffer_sizes(value, self.pass_rows).items()
        return {form: round_up(size, CACHE_LINE) for form, size in sizes}

    def buffers(self, make: Callable[[int], Bytes]) -> dict[Key, Bytes]:
        """A buffer is free again after its value's last use. A later pass of the same stage still
        needs its own rows of a crossing value, but those lie in another part of the buffer."""
        last_use = {value: index for index, step in enumerate(self._steps) for value in step}
        buffers: dict[Key, Bytes] = {}
        free: dict[tuple[str, int, bool], list[Bytes]] = {}
        for index, step in enumerate(self._steps):
            kinds = {
                (value, form): (form, size, value in self.crossing)
                for value in step
                for form, size in self.pass_sizes(value).items()
            }
            for key, kind in kinds.items():
                if key not in buffers:
                    _, size, crosses = kind
                    passes = self._passes if crosses else 1
                    spare = free.setdefault(kind, [])
                    buffers[key] = spare.pop() if spare else make(size * passes)
            for key, kind in kinds.items():
                if last_use[key[0]] == index:
                    free[kind].append(buffers[key])
        return buffers


def _values(ops: list[Op]) -> list[Value]:
    return list(dict.fromkeys(value for op in ops for value in op.find(Value)))
