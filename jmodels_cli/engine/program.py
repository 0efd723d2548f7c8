"""Lowers a graph to C structs, with buffers for batches of up to a given size."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.graph import Graph, Op, Routes, Value
from jmodels_cli.engine.kv_cache import LayerCache
from jmodels_cli.engine.matrix import Matrix
from jmodels_cli.engine.native import CHUNK, allocate, ffi, lib, padded, pointer, round_up

Buffers = dict[tuple[Value, str], NDArray[np.uint8]]
Buffer = TypeVar("Buffer")

_STRUCT_NAMES = {"merge": "attend"}
_ELEMENT_TYPES = {"float32": "float", "uint64": "uint64_t"}


class Program:
    def __init__(self, graph: Graph, rows: int) -> None:
        self.graph = graph  # owns what the structs point to
        self.buffers = _share_buffers(graph, rows, allocate)
        self.ops = lower(graph.ops, self.buffers)

    def floats(self, value: Value) -> NDArray[np.float32]:
        return self.buffers[value, "floats"].view(np.float32).reshape(-1, padded(value.width))

    def direct_logits_to(self, logits: NDArray[np.float32]) -> None:
        assert logits.shape[1] == padded(self.graph.logits.width)
        self.ops[len(self.ops) - 1].matmul.parts[0].out.floats = pointer(logits, "float")


def buffer_sizes(value: Value, rows: int) -> dict[str, int]:
    """In bytes, for each form that the value needs."""
    if isinstance(value, Routes):
        return {"routes": ffi.sizeof("jm_routes") + rows * value.width * ffi.sizeof("jm_choice")}
    rows *= value.copies
    chunks = round_up(value.width, CHUNK) // CHUNK
    blocks = (chunks * rows + lib.JM_TILE_SLACK) * (CHUNK // lib.JM_BLOCK) * ffi.sizeof("jm_block")
    sizes = {"floats": rows * padded(value.width) * 4, "blocks": blocks, "row_blocks": blocks}
    return {form: size for form, size in sizes.items() if getattr(value, form)}


def lower(ops: list[Op], buffers: Buffers) -> Any:
    """A jm_op array."""
    structs = [
        {
            "kind": _lowered(op.kind, buffers),
            _STRUCT_NAMES.get(op.kind, op.kind): _lowered(op.fields, buffers),
        }
        for op in ops
    ]
    return ffi.new("jm_op[]", structs)


def _lowered(item: Any, buffers: Buffers) -> Any:
    if isinstance(item, dict):
        return {key: _lowered(value, buffers) for key, value in item.items() if value is not None}
    if isinstance(item, list):
        return [_lowered(value, buffers) for value in item]
    if isinstance(item, str):
        return getattr(lib, f"JM_{item.upper()}")
    if isinstance(item, Routes):
        return pointer(buffers[item, "routes"], "jm_routes")
    if isinstance(item, Value):
        floats = pointer(buffers.get((item, "floats")), "float")
        blocks = pointer(buffers.get((item, "blocks")), "jm_block")
        row_blocks = pointer(buffers.get((item, "row_blocks")), "jm_block")
        return floats, blocks, row_blocks, item.width, padded(item.width)
    if isinstance(item, Matrix):
        assert item.panels is not None
        panels, scales = pointer(item.panels, "uint8_t"), pointer(item.row_scales, "float")
        return panels, item.format.index, item.rows, item.columns, scales
    if isinstance(item, np.ndarray):
        return pointer(item, _ELEMENT_TYPES[item.dtype.name])
    return vars(item) if isinstance(item, LayerCache) else item


def buffer_bytes(graph: Graph, rows: int) -> int:
    """What a Program would allocate."""
    sizes: list[int] = []
    _share_buffers(graph, rows, sizes.append)
    return sum(sizes)


def _share_buffers(
    graph: Graph, rows: int, make: Callable[[int], Buffer]
) -> dict[tuple[Value, str], Buffer]:
    """A buffer is free again after its value's last use, so all layers work in the same few."""
    steps = [[out for lookup in graph.inputs for out in lookup.outs]]
    steps += [list(op.values()) for op in graph.ops]
    last_use = {value: index for index, step in enumerate(steps) for value in step}
    buffers: dict[tuple[Value, str], Buffer] = {}
    free: defaultdict[int, list[Buffer]] = defaultdict(list)
    for index, step in enumerate(steps):
        forms = {
            (value, form): size
            for value in step
            for form, size in buffer_sizes(value, rows).items()
        }
        for key, size in forms.items():
            if key not in buffers:
                buffers[key] = free[size].pop() if free[size] else make(size)
        for key, size in forms.items():
            if last_use[key[0]] == index:
                free[size].append(buffers[key])
    return buffers
