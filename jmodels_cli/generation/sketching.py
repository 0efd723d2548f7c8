"""Decodes a run of tokens without reading the output head for each.

The layers take one token at a time, as they would anyway, and the next is picked from the sketch's
shortlist. One pass of the real head then gives the logits of the whole run. To the rest of the loop
that is a draft which has already been checked, so a miss rewinds, and no guess is ever shown.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median_low
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.sketch import MOST_ROWS, Shortlist, Sketch
from jmodels_cli.engine.softmax import largest
from jmodels_cli.generation.drafters import Draft, shortlist_panels
from jmodels_cli.generation.guide import Lookahead
from jmodels_cli.generation.pass_costs import PassCosts
from jmodels_cli.generation.sampling import Sampler
from jmodels_cli.generation.scheduler import Request, Scheduler

LONGEST_HOLD_SECONDS = 0.3  # No text is shown during a run.
MOST_COST = 0.97  # The estimates cannot tell a smaller gain from a loss.
NEAR_TIE = 0.01
MOST_CROWD = 3  # More requests than this share one reading of the real head well enough.
# A probe is a run of one token. It costs what a plain step does, and times the layers and the head
# apart. Making the sketch takes about as long as it saves in this many tokens, so these come first.
FIRST_PROBES = 8
PASSES_BETWEEN_PROBES = 32  # Probes are this far apart while the sketch does not pay.
PROBED_TOKENS = 128


class Text(Protocol):
    """What guessing needs to know of a reply."""

    tokens: list[int]
    sampler: Sampler

    def forced_tokens(self) -> list[int]: ...
    def before_any_end(self, guesses: list[int]) -> list[int]: ...
    def lookahead(self) -> Lookahead | None: ...


class Run(NamedTuple):
    length: int
    cost: float  # A token is expected to take this share of a plain step's time.


@dataclass
class _Record:
    """How one kind of sampler has fared. The prior is 1.7 hits in 2 tries."""

    tries: float = 0
    hits: float = 0
    guess_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=5))

    @property
    def hit_rate(self) -> float:
        return (self.hits + 1.7) / (self.tries + 2)

    def add(self, is_hit: bool) -> None:
        self.tries = 0.99 * self.tries + 1
        self.hits = 0.99 * self.hits + is_hit


class SketchRecords:
    """A model's sketch, and what all its requests have measured of it."""

    def __init__(self, sketch: Sketch | None) -> None:
        self.sketch = sketch
        self.probes = 0
        self.layer_seconds = deque[float](maxlen=5)
        self.head_costs = PassCosts()
        # A sampler that looks only at the best tokens starts from what real models have shown.
        self.greedy = _Record(tries=20, hits=20)
        self.top_k = _Record(tries=10, hits=10)
        self.unbounded = _Record()

    def record_of(self, sampler: Sampler) -> _Record:
        if sampler.is_greedy:
            return self.greedy
        return self.top_k if sampler.top_k else self.unbounded

    def best_run(self, record: _Record, share: float, most: int, crowd: int) -> Run:
        """`share` is the sketch's size over the head's. Requests share the passes through the
        layers, and each makes its own calls for the sketch and the head."""
        layers = median_low(list(self.layer_seconds))
        head = self.head_costs.seconds(slice(MOST_ROWS + 1))
        timings = list(record.guess_seconds)
        guess = median_low(timings) if len(timings) >= 3 else 1.2 * share * head[1]
        runs = []
        for length in range(2, most + 1):
            seconds = length * layers + crowd * ((length - 1) * guess + head[length])
            if seconds > LONGEST_HOLD_SECONDS:
                break
            tokens = sum(record.hit_rate**row for row in range(length))
            cost = seconds / tokens / (layers + head[crowd])
            if cost < MOST_COST:
                runs.append(Run(length, cost))
        # The head's time is learnt only for lengths that are tried, so a tie goes to the longer.
        least = min((run.cost for run in runs), default=1)
        return max((run for run in runs if run.cost <= least + NEAR_TIE), default=Run(1, 1))


class Sketcher:
    """One generation's use of the sketch."""

    def __init__(
        self, shared: SketchRecords, scheduler: Scheduler, request: Request, text: Text
    ) -> None:
        self._shared = shared
        self._scheduler = scheduler
        self._request = request
        self._text = text
        self._record = shared.record_of(text.sampler)
        self._idle_passes = 0  # This many go by before the next probe.
        self._crowd = 1
        self._guesses: list[int] = []
        self._guessed_from = 0

    def learn(self) -> None:
        """Scores the last run's guesses, up to the first miss."""
        guesses = self._guesses
        self._guesses = []
        for guess, token in zip(guesses, self._text.tokens[self._guessed_from :], strict=False):
            self._record.add(guess == token)
            if guess != token:
                break

    def plan(self, most_guesses: int) -> Run | None:
        """Returns None where a plain step is best."""
        sketch = self._shared.sketch
        record = self._record
        if not sketch or most_guesses < 1:
            return None
        if self._idle_passes:
            self._idle_passes -= 1
            return None if self._idle_passes else Run(1, 1)
        self._crowd = self._scheduler.crowd()
        if self._crowd > MOST_CROWD:
            return None
        is_unknown = record.tries < FIRST_PROBES - 1 or not self._shared.layer_seconds
        if is_unknown or self._shared.probes < FIRST_PROBES:
            return Run(1, 1)
        most = min(most_guesses + 1, MOST_ROWS)
        run = self._shared.best_run(record, sketch.share_of_head, most, self._crowd)
        if run.length > 1:
            return run
        self._idle_passes = PASSES_BETWEEN_PROBES
        record.guess_seconds = deque(list(record.guess_seconds)[1:], 5)  # Old timings may be noise.
        return None

    def draft(self, run: Run, yields_to: Callable[[list[int], int], bool]) -> Draft:
        """Makes the run. `yields_to` takes the text and its number of guesses, and may end it."""
        sketch = self._shared.sketch
        request = self._request
        shared = self._shared
        if not (sketch and self._has_memory(sketch, run)):
            self._idle_passes = PASSES_BETWEEN_PROBES
            return Draft([])
        history = self._text.tokens.copy()
        self._guessed_from = len(history)
        lookahead = self._text.lookahead()
        head_seconds = shared.head_costs.seconds(slice(MOST_ROWS + 1))
        deadline = perf_counter() + LONGEST_HOLD_SECONDS - head_seconds[run.length]
        inputs: list[Floats] = []
        while True:
            start = perf_counter()
            row, is_logits = self._scheduler.run_ahead(request, history[-1], len(inputs))
            if is_logits:
                logits = [*self._confirm(sketch, inputs), row]
                break
            inputs.append(row)
            rows, seconds = request.last_pass
            if rows:
                shared.layer_seconds.append(seconds)
                request.last_pass = rows, seconds + head_seconds[min(rows, MOST_ROWS)]
            pass_seconds = perf_counter() - start
            is_late = perf_counter() + pass_seconds > deadline  # Another pass would end too late.
            if (
                len(inputs) == run.length
                or is_late
                or not self._extend(sketch, history, row, lookahead, yields_to)
            ):
                logits = self._confirm(sketch, inputs)
                break
        guesses = history[self._guessed_from :]
        self._guesses = guesses if run.length > 1 else self._probe(logits[0], lookahead)
        return Draft(guesses, logits)

    def _has_memory(self, sketch: Sketch, run: Run) -> bool:
        has_room = self._scheduler.make_room_for_draft(self._request.sequence, run.length)
        return has_room and (run.length == 1 or sketch.make())

    def _extend(
        self,
        sketch: Sketch,
        history: list[int],
        x: Floats,
        lookahead: Lookahead | None,
        yields_to: Callable[[list[int], int], bool],
    ) -> bool:
        """Appends a guess to the history, unless the run should end before that token."""
        start = perf_counter()
        self._scheduler.postpone()
        panels = shortlist_panels(sketch, self._text.sampler)
        allowed = lookahead.allowed() if lookahead else None
        shortlist = sketch.shortlist(x, panels, allowed, self._text.sampler.favoured)
        if not shortlist:
            return False
        token = self._pick(shortlist, history)
        goes_on = not lookahead or lookahead.advance(token)
        self._record.guess_seconds.append(self._own_seconds(start))
        history.append(token)
        guesses = len(history) - self._guessed_from
        if not (goes_on and self._text.before_any_end([token])) or yields_to(history, guesses):
            history.pop()
            return False
        return True

    def _confirm(self, sketch: Sketch, inputs: list[Floats]) -> list[Floats]:
        if not inputs:
            return []
        start = perf_counter()
        self._scheduler.postpone()
        logits = list(sketch.logits(inputs))
        self._shared.head_costs.observe(len(inputs), self._own_seconds(start))
        return logits

    def _probe(self, logits: Floats, lookahead: Lookahead | None) -> list[int]:
        """Returns the guess of a perfect sketch. A sampler that draws from a long tail misses even
        with that, and then no sketch is made."""
        self._shared.probes += 1
        sampler = self._text.sampler
        if lookahead:
            allowed = lookahead.allowed()
            logits = np.where(allowed, logits[: len(allowed)], np.float32(-np.inf))
        best = largest(logits, min(PROBED_TOKENS, len(logits)))
        best = np.array(sorted({*best.tolist(), *sampler.favoured}))
        if not np.isfinite(logits[best].max()):
            return []
        return [self._pick(Shortlist(logits[best], best), self._text.tokens)]

    def _pick(self, shortlist: Shortlist, history: list[int]) -> int:
        """The sampler draws the same random number here as it will from the real logits."""
        kernels = self._scheduler.kernels
        return self._text.sampler.pick(kernels, shortlist.logits, history, shortlist.tokens)

    def _own_seconds(self, start: float) -> float:
        """A call has waited for half of the other requests' calls, on average."""
        return (perf_counter() - start) * 2 / (self._crowd + 1)
