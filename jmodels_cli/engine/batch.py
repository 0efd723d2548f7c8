"""Describes a batch to C: its rows, and the sequences that they continue."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.kv_cache import CacheLayout, Sequence
from jmodels_cli.engine.native import Floats, allocate, ffi, lib, pointer, round_up

Reach = Literal["by_layer", "whole_span", "only_span"]  # These are the members of jm_reach.


@dataclass(frozen=True)
class Media:
    """How some rows differ from text. All of it goes by slot, so a part of a segment shares it."""

    vectors: tuple[tuple[int, Floats], ...] = ()  # The rows from each slot on have these inputs.
    positions: NDArray[np.int32] | None = None  # Each slot has three.
    spans: tuple[range, ...] = ()  # The rows of each see one another, so no pass may end in one.
    reach: Reach = "by_layer"

    def end_of_pass(self, start: int, end: int) -> int:
        """Moves an end that would cut a span to before it, or if no row would be left, past it."""
        for span in self.spans:
            if span.start < end < span.stop:
                return span.start if span.start > start else span.stop
        return end


@dataclass(frozen=True)
class Segment:
    """Tokens that continue a sequence, which must have room for them.

    A prompt may be split between passes. A draft is the last token and guesses at the next, and is
    committed only as far as the guesses turn out right.
    """

    kind: Literal["prompt", "token", "draft"]
    sequence: Sequence
    tokens: list[int]
    wanted: list[int]  # These tokens' outputs are needed, by ascending index.
    ahead: int = 0  # It goes on from this many rows of a draft, which earlier passes computed.
    needs_logits: bool = True  # Otherwise the inputs of the head will do.
    media: Media | None = None

    @property
    def start(self) -> int:
        """The slot of its first token."""
        return self.sequence.length + self.ahead


class Calls:
    """Fills in the jm_call for each batch, and owns the memory that it points to. A step of decode
    finds Python's own code and data out of the caches, so little is made anew."""

    def __init__(
        self, layout: CacheLayout, rows: int, threads: int, extra_scratch: int = 0
    ) -> None:
        self._layout = layout
        self._threads = threads
        # Each thread gets whole pages, so that no two write to one cache line.
        scratch_bytes = round_up(lib.jm_scratch_bytes(rows) + extra_scratch, 4096)
        self._scratch = allocate(scratch_bytes * threads)
        self._partials = allocate(0)
        # cffi checks every index into these.
        self._rows = ffi.new("jm_row[]", rows)
        self._wanted = ffi.new("int32_t[]", rows)
        self._wanted_rows = ffi.new("jm_row[]", rows)
        self._tables = ffi.new("uint64_t *[]", rows)
        self._states = ffi.new("jm_state[]", rows)
        self._not_finite = ffi.new("int32_t *")
        self._alive: list[object] = []  # A cffi struct does not hold the arrays that it points to.
        self._template = ffi.new("jm_call *")
        call = self._template
        call.rows = self._rows
        call.wanted = self._wanted
        call.wanted_rows = self._wanted_rows
        call.sequences = self._tables
        call.table_count = len(layout.page_bytes)
        call.states = self._states
        call.scratch = pointer(self._scratch, "uint8_t")
        call.scratch_bytes = scratch_bytes
        call.not_finite = self._not_finite

    def make(self, segments: list[Segment], threads: int) -> Any:
        """Returns a jm_call, which is valid until the next one is made. The sequences must keep
        their pages and states until it has run."""
        assert threads <= self._threads
        assert len({segment.sequence for segment in segments}) == len(segments)
        self._alive = []
        rows = wanted = pages = 0
        for index, segment in enumerate(segments):
            sequence = segment.sequence
            count = len(segment.tokens)
            assert sequence.layout is self._layout and sequence.has_room(segment.ahead + count)
            self._describe_text(segment, index, rows)
            if segment.media:
                self._describe_media(segment, segment.media, rows)
            previous = -1
            for at in segment.wanted:
                assert previous < at < count
                self._wanted[wanted] = rows + at
                self._wanted_rows[wanted] = self._rows[rows + at]
                wanted += 1
                previous = at
            rows += count
            pages = max(pages, len(sequence.addresses))
            self._point_at(index, segment)

        size = pages * lib.JM_SPLIT_ROWS * self._layout.partial_floats * 4
        if size > len(self._partials):
            self._partials = allocate(2 * size)
            self._template.partials = pointer(self._partials, "float")
        self._not_finite[0] = 0
        # A thread that was started for a cancelled call may still look at that one's flag.
        call = ffi.new("jm_call *", self._template[0])
        call.row_count = rows
        call.wanted_count = wanted
        call.threads = threads
        return call

    def _describe_text(self, segment: Segment, index: int, first_row: int) -> None:
        start = segment.start
        shift = segment.sequence.shift
        # An encoder's rows see their whole text.
        last = start + len(segment.tokens) - 1 if self._layout.is_bidirectional else 0
        for at, token in enumerate(segment.tokens):
            slot = start + at
            positions = (slot + shift,) * 3
            row = token, index, slot, slot, last or slot, lib.JM_BY_LAYER, positions, ffi.NULL
            self._rows[first_row + at] = row

    def _describe_media(self, segment: Segment, media: Media, first_row: int) -> None:
        slots = range(segment.start, segment.start + len(segment.tokens))
        rows = self._rows + (first_row - slots.start)  # A slot is now an index.
        if media.positions is not None:
            listed = media.positions[slots.start : slots.stop].tolist()
            for slot, positions in zip(slots, listed, strict=True):
                rows[slot].positions = positions
        reach = getattr(lib, f"JM_{media.reach.upper()}")
        for span in media.spans:
            inside = _overlap(span, slots)
            assert len(inside) in (0, len(span))
            for slot in inside:
                rows[slot].first_slot = span.start
                rows[slot].reach = reach
                rows[slot].last_slot = span.stop - 1
        for first, vectors in media.vectors:
            assert vectors.dtype == np.float32 and vectors.flags.c_contiguous
            floats = pointer(vectors, "float")
            for slot in _overlap(range(first, first + len(vectors)), slots):
                rows[slot].vector = floats + (slot - first) * vectors.shape[1]

    def _point_at(self, index: int, segment: Segment) -> None:
        sequence = segment.sequence
        self._tables[index] = table = ffi.from_buffer("uint64_t[]", sequence.addresses)
        self._alive.append(table)
        if self._layout.state_bytes:
            before, *after = (pointer(state, "float") for state in sequence.states[segment.ahead :])
            each_row = segment.kind == "draft"
            assert len(after) >= (len(segment.tokens) if each_row else 1)
            self._alive.append(array := ffi.new("float *[]", after))
            self._states[index] = before, array, each_row


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
