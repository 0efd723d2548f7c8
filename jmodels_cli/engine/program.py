"""Lowers a graph to C structs, and runs batches of rows through it on a device."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.batch import Calls, Segment
from jmodels_cli.engine.device import DECODE_ROWS, Device, never
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.kv_cache import LayerCache, Sequence
from jmodels_cli.engine.native import (
    CHUNK,
    Bytes,
    DefaultFloatMode,
    Floats,
    allocate,
    ffi,
    lib,
    padded,
    pointer,
    round_up,
)
from jmodels_cli.engine.ops import Gated, Matmul, Op, Projection, Routes, Value
from jmodels_cli.engine.weights import MappedStore, Matrix, Store
from jmodels_cli.errors import JModelsError

Buffers = dict[tuple[Value, str], Bytes]
Buffer = TypeVar("Buffer")

# Two sets of kernels are timed on this many multiply-adds. For one row, they outgrow the caches.
TRIAL_PRODUCTS = 64 << 20
TRIAL_ROWS = 64
TRIAL_ROUNDS = 3

_C_NAMES = {"merge": "attend", "x": "in"}
_C_TYPES = {"float32": "float", "int32": "int32_t", "uint8": "uint8_t", "uint64": "uint64_t"}

HEAD_INPUT = "inputs of the head"  # A pass that skips the head gives these in place of the logits.


class Program:
    """A graph with its weights and buffers. It runs one batch at a time, and commits nothing."""

    def __init__(self, device: Device, graph: Graph, store: Store, rows: int = 0) -> None:
        """It has room for `rows` in a pass, or for the device's batch size if that is more."""
        self.device = device
        self.graph = graph
        self.store = store
        self.profile: NDArray[np.int64] | None = None  # Set it to collect each op's nanoseconds.
        self._make_room(max(rows, device.settings.batch_size))
        self.decode_isa, self.prefill_isa = map(self._faster_isa, (1, min(TRIAL_ROWS, self.rows)))

    def _make_room(self, rows: int) -> None:
        """Nothing changes until all the memory is there."""
        graph = self.graph
        buffers = _share_buffers(graph, rows, allocate)
        ops = lower(graph.ops, buffers, self.store)
        calls = Calls(graph.cache, rows, self.device.most_threads)
        outputs = graph.outputs.items()
        structs = {name: list(structs_of(value, graph.ops, ops)) for name, value in outputs}
        layers = ops[0 : len(graph.ops) - 1]  # These are all but the head.
        self._buffers = buffers
        self._ops = ops
        self._layers = layers
        self._calls = calls
        self._output_structs = structs
        self.rows = rows

    def run(
        self,
        segments: list[Segment],
        cancelled: Callable[[], bool] = never,
        inputs: Mapping[str, Floats] | None = None,
    ) -> dict[str, Floats]:
        """Makes one forward pass. Inputs have a row for each token, and outputs for each wanted,
        unless the graph declares otherwise."""
        graph = self.graph
        tokens: list[int] = []
        skips_head = needs_head = False
        for segment in segments:
            assert segment.start + len(segment.tokens) <= graph.position_limit
            tokens += segment.tokens
            skips_head |= not segment.needs_logits
            needs_head |= segment.needs_logits and bool(segment.wanted)
            if segment.media:
                assert all(rows.shape[1] == graph.vector_width for _, rows in segment.media.vectors)
        skips_head &= not needs_head
        assert min(tokens) >= 0 and max(tokens) < graph.token_limit
        if len(tokens) > self.rows and any(segment.media for segment in segments):
            self._make_room(len(tokens))  # A span may be longer than any batch.

        call = self._calls.make(segments, self.device.threads_for(len(tokens)))
        call.nanoseconds = pointer(self.profile, "int64_t")
        if isinstance(self.store, MappedStore):
            self.store.check()
            call.is_mapped = True
        if graph.inputs or graph.lookups:
            self._fill_inputs(tokens, inputs or {})
        outputs = self._new_outputs(call, skips_head)
        isa = self.decode_isa if len(tokens) <= DECODE_ROWS else self.prefill_isa
        self.device.run(isa, self._layers if skips_head else self._ops, call, cancelled)

        if skips_head and graph.head:
            outputs[HEAD_INPUT] = self._floats(graph.head.x, call.wanted_count).copy()
        for name, rows in outputs.items():
            is_checked_in_c = graph.head and name == "logits"
            is_finite = not call.not_finite[0] if is_checked_in_c else np.isfinite(rows).all()
            if not is_finite:
                what = "logits" if name == HEAD_INPUT else name
                raise JModelsError(f"the model's {what} are not finite; its file may be damaged")
        return outputs

    def _new_outputs(self, call: Any, skips_head: bool) -> dict[str, Floats]:
        """C writes straight into new arrays, since copying logits would take a megabyte a token."""
        outputs = {}
        for name, value in self.graph.outputs.items():
            if skips_head and name == "logits":
                continue
            count = call.row_count if value in self.graph.for_every_row else call.wanted_count
            rows = np.empty((count, padded(value.width)), np.float32)
            for struct in self._output_structs[name]:
                struct.floats = ffi.from_buffer("float[]", rows)
            outputs[name] = rows[:, : value.width]
        return outputs

    def _faster_isa(self, rows: int) -> str:
        """Times the first products that SME has kernels for, with the weights and threads that real
        passes use. The choice is safe to make by the clock, since the bits are the same."""
        isa = self.device.settings.isa
        rival = self.device.settings.rival_isa
        if not rival:
            return isa
        structs = []
        products = 0
        for op, struct in zip(self.graph.ops, self._ops, strict=True):
            if isinstance(op, Matmul | Gated) and not op.routes and products < TRIAL_PRODUCTS:
                matrices = [m for m in op.find(Matrix) if m.per_channel or not m.format.quantized]
                if matrices and not {*op.find(Value)} & {*self.graph.outputs.values()}:
                    structs.append(struct)
                    products += rows * sum(matrix.rows * matrix.columns for matrix in matrices)
        if not structs:
            return rival
        sequence = Sequence(self.graph.cache)
        ops = ffi.new("jm_op[]", structs)
        sequence.reserve(rows)
        segment = Segment("prompt", sequence, [0] * rows, [])
        times = []
        for name in (isa, rival) * TRIAL_ROUNDS:
            call = self._calls.make([segment], self.device.threads_for(rows))
            start = time.perf_counter()
            self.device.run(name, ops, call)
            times.append((time.perf_counter() - start, name))
        return min(times)[1]

    def _fill_inputs(self, tokens: list[int], inputs: Mapping[str, Floats]) -> None:
        given = [(value, inputs[name]) for name, value in self.graph.inputs.items()]
        for lookup in self.graph.lookups:
            with DefaultFloatMode():
                rows = lookup.table.dequantize(np.array(tokens)) * np.float32(lookup.scale)
            parts = rows.reshape(len(tokens), len(lookup.outs), -1).swapaxes(0, 1)
            given += zip(lookup.outs, parts, strict=True)
        for value, rows in given:
            floats = self._floats(value, len(tokens))
            floats[:, : value.width] = rows
            floats[:, value.width :] = 0

    def _floats(self, value: Value, rows: int) -> Floats:
        """Returns a view of a value's first rows, with their padding."""
        floats = self._buffers[value, "floats"].view(np.float32)
        return floats.reshape(-1, padded(value.width))[:rows]


def lower(ops: list[Op], buffers: Buffers, store: Store) -> Any:
    """Returns a jm_op array."""
    structs = [
        {
            "kind": _lowered(op.KIND, buffers, store),
            _C_NAMES.get(op.KIND, op.KIND): _lowered(op, buffers, store),
        }
        for op in ops
    ]
    return ffi.new("jm_op[]", structs)


def _lowered(item: Any, buffers: Buffers, store: Store) -> Any:
    if isinstance(item, Op | Projection | LayerCache):
        fields = vars(item).items()
        return {_C_NAMES.get(k, k): _lowered(v, buffers, store) for k, v in fields if v is not None}
    if isinstance(item, list):
        return [_lowered(part, buffers, store) for part in item]
    if isinstance(item, str):
        return getattr(lib, f"JM_{item.upper()}")
    if isinstance(item, Routes):
        return pointer(buffers[item, "routes"], "jm_routes")
    if isinstance(item, Value):
        floats = pointer(buffers.get((item, "floats")), "float")
        blocks = (pointer(buffers.get((item, f)), "jm_block") for f in ("blocks", "row_blocks"))
        return floats, *blocks, item.width, padded(item.width)
    if isinstance(item, Matrix):
        panels, scales = item.split(store[item])
        shape = item.format.packed_as, item.rows, item.columns
        return pointer(panels, "uint8_t"), *shape, pointer(scales, "float")
    return pointer(item, _C_TYPES[item.dtype.name]) if isinstance(item, np.ndarray) else item


def structs_of(value: Value, item: object, struct: Any) -> Iterator[Any]:
    """Yields each jm_value that stands for `value` within `item`, whose C form is `struct`."""
    if item is value:
        yield struct
    elif isinstance(item, list):
        for part, lowered in zip(item, struct, strict=False):
            yield from structs_of(value, part, lowered)
    elif isinstance(item, Projection) or (isinstance(item, Op) and value in item.find(Value)):
        if isinstance(item, Op):
            struct = getattr(struct, _C_NAMES.get(item.KIND, item.KIND))
        for name, part in vars(item).items():
            if part is not None:
                yield from structs_of(value, part, getattr(struct, _C_NAMES.get(name, name)))


def buffer_sizes(value: Value, rows: int) -> dict[str, int]:
    """Returns the bytes of each form that the value needs."""
    if isinstance(value, Routes):
        return {"routes": ffi.sizeof("jm_routes") + rows * value.width * ffi.sizeof("jm_choice")}
    rows *= value.copies
    chunks = round_up(value.width, CHUNK) // CHUNK
    blocks = (chunks * rows + lib.JM_TILE_SLACK) * (CHUNK // lib.JM_BLOCK) * ffi.sizeof("jm_block")
    floats = rows * padded(value.width) * 4
    return {form: floats if form == "floats" else blocks for form in sorted(value.forms)}


def buffer_bytes(graph: Graph, rows: int) -> int:
    """Returns what a Program would allocate."""
    sizes: list[int] = []
    _share_buffers(graph, rows, sizes.append)
    return sum(sizes)


def _share_buffers(
    graph: Graph, rows: int, make: Callable[[int], Buffer]
) -> dict[tuple[Value, str], Buffer]:
    """A buffer is free again after its value's last use, so all layers work in the same few.
    It keeps its form: a tile reads past the last row, where floats would overflow its integers."""
    steps = [graph.given(), *(list(op.find(Value)) for op in graph.ops)]
    last_use = {value: index for index, step in enumerate(steps) for value in step}
    buffers: dict[tuple[Value, str], Buffer] = {}
    free: defaultdict[tuple[str, int], list[Buffer]] = defaultdict(list)
    for index, step in enumerate(steps):
        sizes = {
            (value, form): size
            for value in step
            for form, size in buffer_sizes(value, rows).items()
            if form != "floats" or value not in graph.outputs.values()
        }
        for key, size in sizes.items():
            if key not in buffers:
                spare = free[key[1], size]
                buffers[key] = spare.pop() if spare else make(size)
        for key, size in sizes.items():
            if last_use[key[0]] == index:
                free[key[1], size].append(buffers[key])
    return buffers
