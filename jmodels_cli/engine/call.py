"""The arguments of one native call: a batch's rows, and the memory that it works in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.kv_cache import CacheLayout, Sequence
from jmodels_cli.engine.native import allocate, ffi, lib, pointer, round_up


@dataclass(frozen=True)
class Span:
    """Tokens that continue a sequence."""

    sequence: Sequence
    tokens: list[int]
    wanted: list[int]  # ascending indices of the tokens whose logits are needed
    tentative: bool = False  # the caller commits as many of them as it wants to keep


class Workspace:
    def __init__(self, layout: CacheLayout, rows: int, threads: int) -> None:
        self._layout, self._rows, self._threads = layout, rows, threads
        # Whole pages, so that no two threads write to one cache line.
        self._scratch_bytes = round_up(lib.jm_scratch_bytes(rows), 4096)
        self._scratch = allocate(self._scratch_bytes * threads)
        self._partials = allocate(0)
        self._alive: object = None

    def call(self, spans: list[Span], threads: int) -> Any:
        """A jm_call, which is valid until the next one is made."""
        rows: list[tuple[int, int, int]] = []
        wanted: list[int] = []
        for index, span in enumerate(spans):
            assert span.sequence.layout is self._layout
            assert span.wanted == sorted(set(span.wanted).intersection(range(len(span.tokens))))
            span.sequence.reserve(len(span.tokens))
            wanted += [len(rows) + at for at in span.wanted]
            rows += [
                (token, index, at) for at, token in enumerate(span.tokens, span.sequence.length)
            ]
        assert len(rows) <= self._rows and threads <= self._threads
        assert len({id(span.sequence) for span in spans}) == len(spans)

        tables = [pointer(span.sequence.addresses, "uint64_t") for span in spans]
        states = [[pointer(state, "float") for state in span.sequence.states] for span in spans]
        self._alive = arrays = {
            "rows": ffi.new("jm_row[]", rows),
            "wanted": ffi.new("int32_t[]", wanted),
            "wanted_rows": ffi.new("jm_row[]", [rows[at] for at in wanted]),
            "sequences": ffi.new("uint64_t *[]", tables),
            "states": ffi.new("jm_state[]", states),
        }
        fields = {
            "row_count": len(rows),
            "wanted_count": len(wanted),
            "table_count": len(self._layout.page_bytes),
            "partials": pointer(self._room_for_partials(spans), "float"),
            "scratch": pointer(self._scratch, "uint8_t"),
            "scratch_bytes": self._scratch_bytes,
            "threads": threads,
        }
        return ffi.new("jm_call *", {**arrays, **fields})

    def _room_for_partials(self, spans: list[Span]) -> NDArray[np.uint8]:
        pages = max(len(span.sequence.addresses) for span in spans)
        size = pages * lib.JM_SPLIT_ROWS * self._layout.partial_floats * 4
        if size > len(self._partials):
            self._partials = allocate(2 * size)
        return self._partials
