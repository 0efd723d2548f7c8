"""Continuous batching for the threads that share a model.

Each request keeps its own thread, and hands its next segment in here. Whichever thread finds the
program free takes everyone's rows through one pass, so a lone request pays for no hand-over. Logits
do not depend on the batch, so nothing here can change an answer. Nothing else commits a sequence.

A sequence has one owner at a time. `run` borrows it, and never returns or raises while a pass on
any thread still holds its rows.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from jmodels_cli.architectures.layers.network import HIDDEN
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.device import AbortedError
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import Bytes, Floats
from jmodels_cli.engine.program import HEAD_INPUT, Program
from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.generation.prompt_cache import Tokens, shared_length
from jmodels_cli.system import forks

# A pass that others are decoding in takes this many prompt tokens, which already fill the tiles.
SHARED_PREFILL_ROWS = 32
# A pass waits for the requests of the last one to pick their tokens, for this share of its time.
# One that left without them would split the requests into groups that take turns.
PATIENCE = 0.5
LONGEST_WAIT_SECONDS = 0.05
# A stream that nobody has read for this long gives up the memory that it was promised.
PAUSE_SECONDS = 0.5
LEAST_SHARED_PREFIX = 64
# A reply with no limit is promised memory for this many tokens at a time. A promise of a whole
# context would keep every other request waiting.
OPEN_ENDED_TOKENS = 4096


@dataclass(eq=False)
class Request:
    """One sequence's place in the scheduler."""

    sequence: Sequence
    most_tokens: int
    horizon: int | None = None  # If it is given, the promise of memory goes only this far.
    aborted: bool = False
    is_decoding: bool = False
    thread: int = 0  # It last ran on this one.
    idle_since: float = math.inf
    last_pass: tuple[int, float] = 0, 0  # It gives the rows and seconds, unless it held a prompt.
    skipped_head: bool = False  # Its last pass gave the inputs of the head, and no logits.
    # A draft head keeps the hidden states of the latest rows here.
    hidden: deque[Floats] = field(default_factory=lambda: deque(maxlen=0))

    def allocations(self) -> list[Bytes]:
        return self.sequence.allocations()

    def is_paused(self) -> bool:
        """A thread that asks this cannot be reading the request's stream at the same time."""
        is_ours = self.thread == threading.get_ident()
        return is_ours or time.monotonic() > self.idle_since + PAUSE_SECONDS


@dataclass(eq=False)
class _Ticket:
    """A segment in the queue. Its progress is its sequence's length, which Ctrl-C cannot tear."""

    request: Request
    segment: Segment
    start: int
    logits: list[Floats] = field(default_factory=list)
    failure: tuple[type[JModelsError], str] | None = None
    alone: bool = False  # A pass that it was in has failed, and nobody knows whose fault that was.

    @property
    def left(self) -> int:
        if self.failure or (self.segment.kind == "draft" and self.logits):
            return 0
        return self.start + len(self.segment.tokens) - self.segment.sequence.length

    @property
    def is_prefill(self) -> bool:
        return self.segment.kind == "prompt" and len(self.segment.tokens) > 1

    def next_part(self, count: int) -> Segment:
        whole = self.segment
        first = self.segment.sequence.length - self.start
        if count == len(whole.tokens):
            return whole
        wanted = [at - first for at in whole.wanted if first <= at < first + count]
        return replace(whole, tokens=whole.tokens[first : first + count], wanted=wanted)

    def uncut(self, count: int) -> int:
        """Changes a number of rows so that they end between spans."""
        start = self.segment.sequence.length
        media = self.segment.media
        return media.end_of_pass(start, start + count) - start if media and count > 0 else count

    def advance(self, part: Segment, outputs: dict[str, Floats], first: int) -> None:
        self.request.skipped_head = HEAD_INPUT in outputs
        name = HEAD_INPUT if self.request.skipped_head else "logits"
        logits = outputs[name][first : first + len(part.wanted)]
        done = part.sequence.length - self.start
        # A pass that Ctrl-C kept from being committed runs again, and replaces its logits.
        known = sum(at < done for at in self.segment.wanted)
        self.logits[known:] = logits
        if part.kind != "draft":
            part.sequence.commit(len(part.tokens))


class Scheduler:
    def __init__(self, program: Program) -> None:
        self.program: Program | None = program
        self._memory = program.device.memory
        self.batch_size = program.device.settings.batch_size
        self.kernels = program.device.kernels
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Request] = []  # These wait for memory, in order of arrival.
        self._prefills: dict[Request, Tokens] = {}
        self._queue: list[_Ticket] = []
        self._leader: _Ticket | None = None  # Its thread is running a pass.
        self._in_pass: dict[_Ticket, Segment] = {}
        self._expected: set[Request] = set()
        self._deadline = self._patience = 0.0

    def close(self) -> None:
        """Lets the weights go, and ends every wait with an error."""
        with self._changed:
            self.program = None
            self._changed.notify_all()

    def abort(self, request: Request) -> None:
        """Any thread may call it. The request's own thread then gets an AbortedError."""
        with self._changed:
            request.aborted = True
            self._changed.notify_all()

    def admit(self, request: Request) -> None:
        """Waits until the memory that the request may come to need is promised to it."""
        request.thread = threading.get_ident()
        request.idle_since = math.inf
        if request in self._memory.reservations:
            return
        with self._changed:
            try:
                self._waiting.append(request)
                # Nothing announces a pause, or memory that another process frees.
                while not self._wait(request, lambda: self._reserve(request), PAUSE_SECONDS / 4):
                    pass
            finally:
                self._waiting = [other for other in self._waiting if other is not request]
                self._changed.notify_all()

    def release(self, request: Request) -> None:
        with self._changed:
            self._memory.release(request)
            self._expected = self._expected - {request}
            self._changed.notify_all()

    @contextmanager
    def sharing_prefix(self, request: Request, prompt: Tokens) -> Iterator[None]:
        """Waits for earlier prompts that are mostly this one's start, and will leave it cached."""
        try:
            with self._changed:
                earlier = {
                    other
                    for other, tokens in self._prefills.items()
                    if shared_length(tokens, prompt) >= max(LEAST_SHARED_PREFIX, len(tokens) // 2)
                }
                self._prefills[request] = prompt
                self._wait(request, lambda: earlier.isdisjoint(self._prefills))
            yield
        finally:
            with self._changed:
                self._prefills.pop(request, None)
                self._changed.notify_all()

    def crowd(self) -> int:
        """Returns the rows that this thread's next pass would have, if nobody drafted."""
        with self._changed:
            is_late = time.monotonic() >= self._deadline
            rows = {r: 1 for r in self._expected if not (is_late or r.is_paused())}
            rows |= {t.request: SHARED_PREFILL_ROWS if t.is_prefill else 1 for t in self._queue}
            return 1 + sum(rows.values())

    def postpone(self) -> None:
        """Makes the next pass wait a little longer, for a request that is still drafting."""
        with self._changed:
            self._deadline = max(self._deadline, time.monotonic() + self._patience)

    def make_room_for_draft(self, sequence: Sequence, rows: int) -> bool:
        """Says whether a draft fits. It may need a new page, and on a recurrent model a state for
        each row, which is more than the request was promised."""
        size = max(0, rows + 1 - len(sequence.states)) * sequence.layout.state_bytes
        if not sequence.has_room(rows) and sequence.has_room(1):
            size += sequence.layout.growth(rows)
        if not size:
            return True
        if not self._memory.has_spare(size):
            return False
        try:
            sequence.reserve(rows)
            sequence.hold_states(max(rows, len(sequence.states) - 1))
        except OutOfMemoryError:
            return False
        return True

    def run(self, request: Request, segment: Segment) -> list[Floats]:
        """Returns the segment's wanted logits, and commits it unless it is a draft. If this raises,
        the sequence is sound, and holds the passes that finished."""
        if request.horizon is not None and segment.sequence.length >= request.horizon:
            request.horizon += OPEN_ENDED_TOKENS
            self.release(request)
        self.admit(request)
        self._grow(segment)
        ticket = _Ticket(request, segment, segment.sequence.length)
        try:
            with self._changed:
                self._queue.append(ticket)
                self._expected = {r for r in self._expected if r.thread != request.thread}
            while (batch := self._lead(ticket)) and (program := self.program):
                start = time.perf_counter()
                outputs = None
                try:
                    outputs = program.run(
                        list(batch.values()), lambda: all(t.request.aborted for t in batch)
                    )
                except AbortedError:
                    pass
                except JModelsError as error:
                    for member in batch:
                        member.alone = True
                        member.failure = (type(error), str(error)) if len(batch) == 1 else None
                self._finish_pass(batch, outputs, time.perf_counter() - start)
        finally:
            self._leave(ticket)
        if ticket.failure:
            raise ticket.failure[0](ticket.failure[1])
        self._check(request)
        return ticket.logits

    def run_ahead(self, request: Request, token: int, ahead: int) -> tuple[Floats, bool]:
        """Adds one row to a draft that has `ahead` so far, and room for more. Returns the input of
        the head and False, or the logits and True if another request needed the head."""
        segment = Segment("draft", request.sequence, [token], [0], ahead, needs_logits=False)
        [row] = self.run(request, segment)
        return row, not request.skipped_head

    def run_together(self, segments: list[Segment]) -> None:
        """Makes the pass that as many requests would share, for a caller that is the only one."""
        assert self.program and not self._queue
        for segment in segments:
            self._grow(segment)
        self.program.run(segments)
        for segment in segments:
            segment.sequence.commit(len(segment.tokens))

    def accept(self, request: Request, draft: Segment, count: int) -> None:
        """Commits the first tokens of a draft."""
        draft.sequence.commit(count, of_draft=True)
        for _ in range(min(len(draft.tokens) - count, len(request.hidden))):
            request.hidden.pop()

    def _leave(self, ticket: _Ticket) -> None:
        """Gives the sequence back to its request, once C has stopped writing to it. Ctrl-C may come
        anywhere, and the other requests must be able to go on."""
        interrupt = None
        while True:
            try:
                with self._changed:
                    if ticket in self._queue or self._leader is ticket:
                        self._queue = [t for t in self._queue if t.left and t is not ticket]
                        if self._leader is ticket:
                            self._end_pass()
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: ticket not in self._in_pass)
                break
            except KeyboardInterrupt as error:
                interrupt = error
        ticket.request.idle_since = time.monotonic()
        if interrupt:
            raise interrupt

    def _end_pass(self) -> None:
        self._in_pass = {}
        self._leader = None

    def _grow(self, segment: Segment) -> None:
        """The system would grant more pages than it has, and kill the process as they fill."""
        sequence = segment.sequence
        count = segment.ahead + len(segment.tokens)
        if not sequence.has_room(count):
            if not self._memory.make_room(sequence.layout.growth(count)):
                raise OutOfMemoryError(
                    f"there is no memory for a context of more than {sequence.length} tokens"
                )
            sequence.reserve(count)

    def _check(self, request: Request) -> None:
        if request.aborted:
            raise AbortedError
        if self.program is None:
            raise JModelsError("the model is closed")

    def _wait(self, request: Request, until: Callable[[], bool], most: float | None = None) -> bool:
        met = self._changed.wait_for(lambda: request.aborted or not self.program or until(), most)
        self._check(request)
        return met

    def _reserve(self, request: Request) -> bool:
        if self._waiting[0] is not request:
            return False
        tokens = min(request.most_tokens, request.horizon or request.most_tokens)
        size = request.sequence.layout.size(tokens)
        for other in list(self._memory.reservations):
            if isinstance(other, Request) and other.is_paused():
                self._memory.release(other)
        return self._memory.reserve(request, size)

    def _lead(self, ticket: _Ticket) -> dict[_Ticket, Segment]:
        """Returns the next pass once it is this thread's to run, or nothing once it is done."""
        with self._changed:
            while True:
                self._wait(ticket.request, lambda: not (self._leader and ticket.left))
                if not ticket.left:
                    return {}
                # The last expected request to arrive has nobody to wait for, and leads the pass.
                if not self._expected or (left := self._deadline - time.monotonic()) <= 0:
                    self._leader = ticket
                    self._in_pass = self._next_batch(ticket)
                    return self._in_pass
                self._changed.wait(left)

    def _next_batch(self, leader: _Ticket) -> dict[_Ticket, Segment]:
        """Takes the decoding rows first, and then prompts in order of arrival."""
        if len(self._queue) == 1 and leader.segment.kind != "prompt":
            return {leader: leader.segment}
        tickets = [t for t in self._queue if t.left and (t is leader or not t.request.aborted)]
        tickets = [t for t in tickets if t.alone][:1] or tickets
        has_decoders = any(t.segment.kind != "prompt" for t in tickets) or any(
            late.is_decoding and not late.is_paused() for late in self._expected
        )
        room = self.batch_size
        batch = {}
        prefill_room = SHARED_PREFILL_ROWS if has_decoders else room
        for ticket in sorted(tickets, key=lambda ticket: ticket.is_prefill):
            count = ticket.left
            if ticket.is_prefill:
                count = ticket.uncut(min(count, room, prefill_room))
                prefill_room -= count
            # A span goes whole, even past the batch's size.
            if 0 < count <= room or (count > 0 and ticket.is_prefill):
                batch[ticket] = ticket.next_part(count)
                room -= count
        return batch

    def _finish_pass(
        self, batch: dict[_Ticket, Segment], outputs: dict[str, Floats] | None, seconds: float
    ) -> None:
        rows = sum(len(part.tokens) for part in batch.values())
        is_typical = not any(part.kind == "prompt" for part in batch.values())
        timing = (rows, seconds) if is_typical else (0, 0)
        with self._changed:
            first = first_hidden = 0
            hidden = (outputs or {}).get(HIDDEN, ())
            for ticket, part in batch.items():
                with_hidden = part.tokens if len(hidden) == rows else part.wanted
                end_hidden = first_hidden + len(with_hidden)
                # A request that has left the queue is only waiting for the pass to end.
                if outputs and ticket in self._queue:
                    ticket.advance(part, outputs, first)
                    request = ticket.request
                    request.is_decoding = part.kind != "prompt"
                    request.last_pass = timing
                    request.hidden.extend(hidden[first_hidden:end_hidden])
                first += len(part.wanted)
                first_hidden = end_hidden
            self._expected = {t.request for t in batch if t in self._queue and not t.left}
            self._queue = [ticket for ticket in self._queue if ticket.left]
            self._patience = PATIENCE * seconds
            self._deadline = time.monotonic() + min(self._patience, LONGEST_WAIT_SECONDS)
            self._end_pass()
            self._changed.notify_all()
