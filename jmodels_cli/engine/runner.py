"""Runs a graph on one instruction set, with its own threads and buffers."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.call import Span, Workspace
from jmodels_cli.engine.graph import Floats, Graph
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import KERNELS, lib, padded, pointer
from jmodels_cli.engine.pool import Pool
from jmodels_cli.engine.program import Program
from jmodels_cli.engine.settings import Settings
from jmodels_cli.errors import JModelsError
from jmodels_cli.system import forks

# Batches of up to this many rows are bound by memory, and count as decode.
DECODE_ROWS = 8


class AbortedError(Exception):
    """Nobody wants the result any more."""


class Runner:
    """Threads that share one take turns. A Scheduler puts them in one batch instead."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self.kernels = KERNELS[settings.isa]
        self.profile: NDArray[np.int64] | None = None  # set it to collect each op's nanoseconds
        threads = max(settings.threads, settings.decode_threads)
        self._program = Program(graph, settings.batch_size)
        self._workspace = Workspace(graph.cache, settings.batch_size, threads)
        self._pool: Pool | None = Pool(threads)
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool.close()
                self._pool = None

    def new_sequence(self) -> Sequence:
        return Sequence(self.graph.cache)

    def batches(self, sequence: Sequence, tokens: list[int], wanted: list[int]) -> Iterator[Span]:
        size = self.settings.batch_size
        for start in range(0, len(tokens), size):
            share = wanted[bisect_left(wanted, start) : bisect_left(wanted, start + size)]
            yield Span(sequence, tokens[start : start + size], [at - start for at in share])

    def feed(self, sequence: Sequence, tokens: list[int], wanted: list[int]) -> Iterator[Floats]:
        """Runs any number of tokens, and yields each batch's share of the wanted logits."""
        return (self.forward([span]) for span in self.batches(sequence, tokens, wanted))

    def last_logits(self, sequence: Sequence, tokens: list[int]) -> Floats:
        *_, last = self.feed(sequence, tokens, [len(tokens) - 1])
        row: Floats = last[0]
        return row

    def forward(self, spans: list[Span], aborted: Callable[[], bool] = bool) -> Floats:
        """One batch in one native call. If it fails or is interrupted, no sequence advances."""
        tokens = [token for span in spans for token in span.tokens]
        assert min(tokens) >= 0 and max(tokens) < self.graph.token_limit
        assert all(s.sequence.length + len(s.tokens) <= self.graph.position_limit for s in spans)
        decoding = len(tokens) <= DECODE_ROWS
        with self._lock:
            if self._pool is None:
                raise JModelsError("the model is closed")
            threads = self.settings.decode_threads if decoding else self.settings.threads
            call = self._workspace.call(spans, threads)
            call.nanoseconds = pointer(self.profile, "int64_t")
            width = self.graph.logits.width
            logits = np.empty((call.wanted_count, padded(width)), np.float32)
            self._program.direct_logits_to(logits)
            self._look_up(tokens)
            if decoding:
                self._run(self._pool.handle(), call)
            else:
                self._run_interruptibly(self._pool.handle(), call, aborted)
            if not np.isfinite(logits).all():
                raise JModelsError("the model's logits are not finite; its file may be damaged")
            for span in spans:
                if not span.tentative:
                    span.sequence.commit(len(span.tokens))
        return logits[:, :width]

    def _look_up(self, tokens: list[int]) -> None:
        for lookup in self.graph.inputs:
            rows = lookup.table.dequantize(np.array(tokens)) * np.float32(lookup.scale)
            parts = rows.reshape(len(tokens), len(lookup.outs), -1).swapaxes(0, 1)
            for out, part in zip(lookup.outs, parts, strict=True):
                floats = self._program.floats(out)[: len(tokens)]
                floats[:, : out.width], floats[:, out.width :] = part, 0

    def _run(self, pool: Any, call: Any) -> bool:
        """False if it was cancelled."""
        ops = self._program.ops
        return bool(lib.jm_forward(pool, self.kernels, ops, len(ops), call))

    def _run_interruptibly(self, pool: Any, call: Any, aborted: Callable[[], bool]) -> None:
        """Python handles Ctrl-C only between native calls, so another thread makes a long one."""
        running = threading.RLock()

        def run() -> None:
            with running:
                if not call.cancel:
                    self._run(pool, call)

        helper = threading.Thread(target=run)
        try:
            helper.start()
            while helper.is_alive():
                if aborted():
                    raise AbortedError
                helper.join(0.05)  # a signal that lands on another thread does not end the wait
        finally:
            call.cancel = 1
            # C must be done with our buffers before we leave, however often Ctrl-C comes.
            while True:
                with suppress(KeyboardInterrupt), running:
                    break
