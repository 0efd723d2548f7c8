"""Continuous batching for the threads that share a model.

Each request keeps its own thread, and hands its next tokens in here. Whichever thread finds the
runner free takes everyone's rows through one pass, so a lone request pays for no hand-over. Logits
do not depend on the batch, so nothing here can change an answer.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from jmodels_cli.engine.call import Span
from jmodels_cli.engine.graph import Floats
from jmodels_cli.engine.runner import AbortedError, Runner
from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.prefix_cache import Tokens, shared_length
from jmodels_cli.system import forks

# Prompt tokens in a pass that others are waiting on. This many already fill the kernels' tiles.
SHARED_PREFILL_ROWS = 32
# How long a pass waits for those who were in the last one to pick their tokens, as a share of its
# time. One that left without them would split the requests into groups that take turns.
PATIENCE = 0.5
LONGEST_WAIT_SECONDS = 0.05
LEAST_SHARED_PREFIX = 64


@dataclass(eq=False)
class Client:
    """One request. Any thread may abort it, through the scheduler."""

    aborted: bool = False
    thread: int = 0  # that it last ran on


@dataclass(eq=False)
class _Ticket:
    client: Client
    span: Span
    done: int = 0  # tokens
    results: list[Floats] = field(default_factory=list)
    error: JModelsError | None = None
    alone: bool = False  # a pass that it was in has failed, and nobody knows whose fault that was

    @property
    def is_finished(self) -> bool:
        return self.error is not None or self.done == len(self.span.tokens)

    @property
    def is_prompt(self) -> bool:
        return len(self.span.tokens) > 1 and not self.span.tentative

    def advance(self, span: Span, logits: Floats) -> None:
        # Ctrl-C may stop the thread that does this for the others, and leave a commit half done.
        self.error = JModelsError("another thread was interrupted while it served this request")
        self.results.append(logits)
        self.done += len(span.tokens)
        if not span.tentative:
            span.sequence.commit(len(span.tokens))
        self.error = None

    def next_span(self, count: int) -> Span:
        first, span = self.done, self.span
        wanted = [at - first for at in span.wanted if first <= at < first + count]
        return Span(span.sequence, span.tokens[first : first + count], wanted, span.tentative)


class Scheduler:
    def __init__(self, runner: Runner, kv_budget: int) -> None:
        self.runner, self._kv_budget = runner, kv_budget
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Client] = []  # for memory, in order of arrival
        self._admitted: dict[Client, int] = {}  # with the bytes that each may come to hold
        self._prompts: dict[Client, Tokens] = {}  # that are being computed
        self._tickets: list[_Ticket] = []
        self._leader: _Ticket | None = None
        self._expected: set[Client] = set()
        self._deadline = 0.0

    @property
    def is_shared(self) -> bool:
        return len(self._admitted) > 1

    def abort(self, client: Client) -> None:
        with self._changed:
            client.aborted = True
            self._changed.notify_all()

    @contextmanager
    def admitted(self, client: Client, length: int) -> Iterator[None]:
        """Waits until a sequence of `length` fits the budget. One that never would runs alone."""
        size, client.thread = self.runner.graph.cache.size(length), threading.get_ident()

        def may_start() -> bool:
            # A thread that reads two streams by turns must not wait for itself.
            if any(other.thread == client.thread for other in self._admitted):
                return True
            fits = not self._admitted or size + sum(self._admitted.values()) <= self._kv_budget
            return fits and self._waiting[0] is client

        try:
            with self._changed:
                self._waiting.append(client)
                try:
                    self._wait(client, may_start)
                finally:
                    self._waiting.remove(client)
                self._admitted[client] = size
                self._changed.notify_all()
            yield
        finally:
            with self._changed:
                self._admitted.pop(client, None)
                self._expected.discard(client)
                self._changed.notify_all()

    @contextmanager
    def reading(self, client: Client, prompt: Tokens) -> Iterator[None]:
        """Waits for earlier prompts that are mostly this one's start, and will leave it cached."""
        try:
            with self._changed:
                earlier = {
                    other
                    for other, tokens in self._prompts.items()
                    if shared_length(tokens, prompt) >= max(LEAST_SHARED_PREFIX, len(tokens) // 2)
                }
                self._prompts[client] = prompt
                self._wait(client, lambda: earlier.isdisjoint(self._prompts))
            yield
        finally:
            with self._changed:
                self._prompts.pop(client, None)
                self._changed.notify_all()

    def forward(self, client: Client, span: Span) -> Floats:
        """The span's wanted logits. If this raises, its sequence is of no further use."""
        ticket = _Ticket(client, span)
        try:
            with self._changed:
                client.thread = threading.get_ident()
                self._tickets.append(ticket)
                self._expected = {c for c in self._expected if c.thread != client.thread}
            while batch := self._lead(ticket):
                self._run(batch)
        except BaseException:
            # Ctrl-C may come anywhere, and others must be able to go on.
            with self._changed:
                self._tickets = [t for t in self._tickets if not (t is ticket or t.is_finished)]
                self._leader = None if self._leader is ticket else self._leader
                self._changed.notify_all()
            raise
        if ticket.error:
            raise ticket.error
        return ticket.results[0] if len(ticket.results) == 1 else np.concatenate(ticket.results)

    def _wait(self, client: Client, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: client.aborted or condition())
        if client.aborted:
            raise AbortedError

    def _lead(self, ticket: _Ticket) -> dict[_Ticket, Span]:
        """The next pass, once it is this thread's to run. Empty when the ticket is done."""
        with self._changed:
            while True:
                self._wait(ticket.client, lambda: not self._leader or ticket.is_finished)
                if ticket.is_finished:
                    return {}
                # The last of those expected to arrive finds nobody missing, and leads.
                if not self._expected or (left := self._deadline - time.monotonic()) <= 0:
                    self._leader = ticket
                    return self._next_batch(ticket)
                self._changed.wait(left)

    def _next_batch(self, leader: _Ticket) -> dict[_Ticket, Span]:
        """Decoding rows first, and then prompts in order of arrival."""
        room = self.runner.settings.batch_size
        prefill_room = SHARED_PREFILL_ROWS if self.is_shared else room
        tickets = [t for t in self._tickets if t is leader or not t.client.aborted]
        tickets = [t for t in tickets if t.alone][:1] or tickets
        batch = {}
        for ticket in sorted(tickets, key=lambda ticket: ticket.is_prompt):
            count = left = len(ticket.span.tokens) - ticket.done
            if ticket.is_prompt:
                count = min(left, room, prefill_room)
                prefill_room -= count
            if 0 < count <= room:
                batch[ticket] = ticket.next_span(count)
                room -= count
        return batch

    def _run(self, batch: dict[_Ticket, Span]) -> None:
        start = time.monotonic()
        # They are committed under the lock, together with the tickets.
        spans = [Span(span.sequence, span.tokens, span.wanted, True) for span in batch.values()]
        logits = failure = None
        try:
            logits = self.runner.forward(spans, lambda: all(t.client.aborted for t in batch))
        except AbortedError:
            pass
        except JModelsError as error:
            failure = error
        with self._changed:
            for ticket, span in batch.items():
                if logits is not None:
                    ticket.advance(span, logits[: len(span.wanted)])
                    logits = logits[len(span.wanted) :]
                elif failure:
                    ticket.alone, ticket.error = True, failure if len(batch) == 1 else None
            self._tickets = [ticket for ticket in self._tickets if not ticket.is_finished]
            self._expected = {t.client for t in batch if t.is_finished} & self._admitted.keys()
            now = time.monotonic()
            self._deadline = now + min(PATIENCE * (now - start), LONGEST_WAIT_SECONDS)
            self._leader = None
            self._changed.notify_all()
