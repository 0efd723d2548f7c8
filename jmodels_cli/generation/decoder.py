"""The logits that follow a growing text, with whatever a cache or a draft can save."""

from collections.abc import Callable, Container, Generator
from contextlib import nullcontext
from itertools import takewhile

import numpy as np

from jmodels_cli.engine.call import Span
from jmodels_cli.engine.graph import Floats
from jmodels_cli.generation.drafters import Drafter
from jmodels_cli.generation.prefix_cache import Found, PromptCache, shared_length
from jmodels_cli.generation.scheduler import Client, Scheduler
from jmodels_cli.reporting import progress


class Decoder:
    def __init__(self, prompt: list[int], max_tokens: int, speculates: bool) -> None:
        self.history = list(prompt)
        self.drafter = Drafter(self.history)
        self.client = Client()
        self.cached_tokens = 0
        self._last_length, self._speculates = len(prompt) + max_tokens - 1, speculates

    def rows(
        self,
        scheduler: Scheduler,
        cache: PromptCache | None,
        ends: Container[int],
        score: Callable[[Floats, int], None] | None = None,
    ) -> Generator[Floats, None, None]:
        """The reader adds a token to `history` for each row, or else closes this. `score` is given
        each token of the prompt after the first, with the logits that came before it."""
        prompt, client = np.array(self.history, np.int32), self.client
        with scheduler.admitted(client, self._last_length + 1):
            with scheduler.reading(client, prompt) if cache else nullcontext():
                found = cache.find(prompt) if cache and not score else None
                first = self._prefill(
                    scheduler, cache, found or Found(scheduler.runner.new_sequence(), 0), score
                )
            try:
                yield first
                while True:
                    yield from self._step(scheduler, ends)
            except GeneratorExit:
                # Any other exception may have come in the middle of a commit. This one goes no
                # further, since Python 3.10's contextlib would tie it and the model in a cycle.
                if cache and cache.keeps_replies:
                    cache.keep(np.array(self.history, np.int32), [self._sequence])

    def _prefill(
        self,
        scheduler: Scheduler,
        cache: PromptCache | None,
        found: Found,
        score: Callable[[Floats, int], None] | None,
    ) -> Floats:
        self._sequence = sequence = found.sequence
        self.cached_tokens, end = sequence.length, len(self.history)
        places = self._snapshot_places(cache, found) if cache else []

        snapshots = []
        with progress("reading the prompt", end - sequence.length, "token") as advance:
            while sequence.length < end:
                start = sequence.length
                stop = min(start + scheduler.runner.settings.batch_size, end, *places[-1:])
                tokens = self.history[start:stop]
                wanted = range(0 if score else len(tokens) - (stop == end), len(tokens))
                logits = scheduler.forward(self.client, Span(sequence, tokens, list(wanted)))
                if score:
                    for row, token in zip(logits, self.history[start + 1 : stop + 1], strict=False):
                        score(row, token)
                if sequence.length in places[-1:]:
                    snapshots.append(sequence.fork(places.pop()))
                advance(len(tokens))
        if cache and snapshots:
            cache.keep(np.array(self.history, np.int32), snapshots)
        last: Floats = logits[-1]
        return last

    def _snapshot_places(self, cache: PromptCache, found: Found) -> list[int]:
        """Descending. Where this prompt parts from an earlier one, a third is likely to as well."""
        start, end = found.sequence.length, len(self.history)
        wanted = {end - distance for distance in cache.distances(end - start)}
        places: list[int] = []
        for place in sorted(wanted and wanted | {found.shared}, reverse=True):
            covered = places and found.sequence.layout.reach(places[-1], place) == place
            if place > start and not covered:
                places.append(place)
        return places

    def _step(self, scheduler: Scheduler, ends: Container[int]) -> Generator[Floats, None, None]:
        """One pass over the last token and a draft. Each row is what a pass of its own would give,
        for as long as the reader picks the draft's tokens."""
        sequence, history = self._sequence, self.history
        start, pending, draft = sequence.length, history[sequence.length :], []
        # Beside other requests, the weights are read for several rows anyway.
        if self._speculates and len(pending) == 1 and not scheduler.is_shared:
            most = min(scheduler.runner.settings.batch_size - 1, self._last_length - len(history))
            draft = list(takewhile(lambda token: token not in ends, self.drafter.propose(most)))
        tokens = pending + draft
        wanted = list(range(len(pending) - 1, len(tokens)))
        logits = scheduler.forward(
            self.client, Span(sequence, tokens, wanted, tentative=bool(draft))
        )
        try:
            for row, guess in zip(logits, [*draft, None], strict=True):
                yield row
                if history[-1] != guess:
                    break
        finally:
            if draft:
                right = shared_length(np.array(tokens), np.array(history[start:]))
                self.drafter.record(len(draft), right - 1)
                # A recurrent state cannot stop part-way, so the next pass runs those tokens again.
                if right == len(tokens) or not sequence.layout.state_bytes:
                    sequence.commit(right)
