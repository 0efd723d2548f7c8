"""Decides, before each pass, whether to draft, with which drafter, and how many tokens.

A guess is worth checking if its chance of being used exceeds the tokens that its time would give
otherwise. Chances come from the drafter's confidence and its record, and times from this machine's
own passes. Below, the unit of time is a pass with no draft.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import mul

import numpy as np

from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.generation.drafters import DraftModel, Guess, ModelDrafter, PromptLookup
from jmodels_cli.generation.sampling import Sampler
from jmodels_cli.generation.scheduler import Request, Scheduler
from jmodels_cli.reporting import log

MOST_GUESSES = 31
MOST_RECURRENT_GUESSES = 7  # Each row of such a draft takes a whole state's memory.
MOST_PASS_ROWS = 64  # Rows are not cheap in any larger pass.
# A model that has stopped paying is tried again after these many passes, doubling each time.
SHORTEST_REST, LONGEST_REST = 16, 1024

# Row n says how much of each doubling, from 1 row to 2 and so on, a pass of n rows has undergone.
_DOUBLINGS = np.log2(np.arange(MOST_PASS_ROWS + 1).clip(1))[:, None] - np.arange(6)
_FEATURES = np.hstack([np.ones((MOST_PASS_ROWS + 1, 1)), _DOUBLINGS.clip(0, 1)])


class PassCosts:
    """The time of a pass, by its rows. A Kalman filter follows the logarithms of one row's time,
    which drifts with the context and the machine's load, and of the factor for each doubling."""

    NOISE = 0.1**2
    DRIFT = np.diag([0.03**2] + [0.003**2] * 6)

    def __init__(self) -> None:
        typical = np.log([0.05, 1.12, 1.25, 1.55, 1.8, 1.9, 1.95])
        self._belief = typical, np.diag([100] + [0.1**2] * 6)  # Threads replace it whole.

    def observe(self, rows: int, seconds: float) -> None:
        (mean, covariance), features = self._belief, _FEATURES[rows]
        covariance = covariance + self.DRIFT
        spread = covariance @ features
        variance = features @ spread + self.NOISE
        # A pass that the system interrupted says little about the next.
        most = 2 * math.sqrt(variance)
        surprise = min(max(math.log(seconds) - features @ mean, -most), most)
        gain = spread / variance
        self._belief = mean + gain * surprise, covariance - gain[:, None] * spread

    def seconds(self, rows: slice) -> list[float]:
        mean = self._belief[0].copy()
        mean[1:] = mean[1:].clip(0.01, math.log(2))
        return list(np.exp(_FEATURES[rows] @ mean).tolist())


@dataclass
class Record:
    """How a drafter's recent guesses have fared. The prior is 1.4 hits in 2 tries."""

    tries: float = 0
    hits: float = 0
    confidence: float = 0  # It is the sum over the tries.
    rest: int = SHORTEST_REST
    idle: int = 0  # This many passes have gone by without it.

    @property
    def hit_rate(self) -> float:
        return (self.hits + 1.4) / (self.tries + 2)

    def chances(self, guesses: Iterable[Guess]) -> list[float]:
        """Returns, for each guess, the chance that it and all before it are right."""
        trust = (self.hits + 2) / (self.confidence + 2)
        return list(accumulate((min(trust * confidence, 0.98) for _, confidence in guesses), mul))

    def score(self, guesses: list[Guess], tokens: list[int]) -> bool:
        """Counts the guesses up to the first miss, and says whether there was none."""
        for (guess, confidence), token in zip(guesses, tokens, strict=False):
            self.tries = 0.97 * self.tries + 1
            self.hits = 0.97 * self.hits + (guess == token)
            self.confidence = 0.97 * self.confidence + confidence
            if guess != token:
                return False
        return True


class Speculation:
    """What a model's requests share: its draft model, and all that has been measured."""

    def __init__(self, model: DraftModel | None) -> None:
        self.model = model
        self.costs = PassCosts()
        # The keys are a kind of drafter, and whether the request samples.
        self.records: defaultdict[tuple[type, bool], Record] = defaultdict(Record)

    def close(self) -> None:
        model, self.model = self.model, None
        if model:
            model.close()


class Controller:
    """Drafts for one generation."""

    def __init__(
        self, shared: Speculation, scheduler: Scheduler, request: Request, sampler: Sampler
    ) -> None:
        self._shared, self._scheduler, self._request = shared, scheduler, request
        self._lookup = PromptLookup()
        self._drafter = shared.model and ModelDrafter(shared.model, request, sampler)
        self._lookup_record = shared.records[PromptLookup, bool(sampler.temp)]
        self._model_record = shared.records[ModelDrafter, bool(sampler.temp)]
        # These describe the last round. Guesses that were not used are scored too, at no cost.
        self._length, self._cost, self._is_trial = 0, 1.0, False
        self._looked_up: list[Guess] = []
        self._drafted: list[Guess] = []
        self._recent_tokens = self._recent_time = 1.0

    def propose(self, tokens: list[int], most: int, forced: list[int]) -> list[int]:
        """Guesses up to `most` of the tokens that follow. A grammar demands the `forced` ones."""
        self._learn(tokens)
        most = min(most, MOST_GUESSES)
        if self._request.sequence.layout.state_bytes:
            most = min(most, MOST_RECURRENT_GUESSES)
        if forced:
            self._length = 0  # What they gain says nothing of the drafters.
            return forced[:most]
        self._looked_up = list(islice(self._lookup.guesses(tokens), most))
        if not (self._looked_up or self._drafter):
            return []

        # Requests that share a pass are taken to draft alike, and each delays all the others.
        crowd = self._scheduler.crowd()
        if (most := min(most, min(self._scheduler.batch_size, MOST_PASS_ROWS) // crowd - 1)) < 1:
            return []
        seconds = self._shared.costs.seconds(slice(crowd, crowd * (most + 1) + 1, crowd))
        costs = [each / seconds[0] for each in seconds]
        guesses, chances = self._looked_up, self._lookup_record.chances(self._looked_up)
        if self._drafter:
            step = crowd * self._drafter.model.step_seconds / seconds[0]
            # A lookup is free, so it need not be quite as likely.
            if not chances or chances[0] < self._model_record.hit_rate - self._speed * step:
                self._draft(self._drafter, tokens, costs, step, may_try=crowd == 1)
            if self._drafted:
                guesses, chances = self._drafted, self._model_record.chances(self._drafted)
                self._cost += step * len(guesses)
        gains = zip(accumulate(chances, initial=0.0), costs, strict=False)
        surpluses = [gain - self._speed * cost for gain, cost in gains]
        count = surpluses.index(max(surpluses))
        self._cost += costs[count] - 1
        return [token for token, _ in guesses[:count]]

    @property
    def _speed(self) -> float:
        """The tokens that a unit of time has lately given."""
        return max(1, self._recent_tokens / self._recent_time)

    def _learn(self, tokens: list[int]) -> None:
        if self._length:
            new, record = tokens[self._length :], self._model_record
            self._recent_tokens = 0.95 * self._recent_tokens + len(new)
            self._recent_time = 0.95 * self._recent_time + self._cost
            self._lookup_record.score(self._looked_up, new)
            if self._drafted and record.score(self._drafted, new):
                if not self._is_trial:
                    record.rest = SHORTEST_REST
                elif record.hit_rate < 0.8:  # A trial that goes well goes on.
                    record.idle = record.rest = max(SHORTEST_REST, record.rest // 2)
        self._length, self._cost, self._looked_up, self._drafted = len(tokens), 1, [], []
        rows, seconds = self._request.last_pass
        # While nothing is drafted, a sample of the passes will do.
        if 0 < rows <= MOST_PASS_ROWS and (rows > 1 or self._drafter or len(tokens) % 4 == 0):
            self._shared.costs.observe(rows, seconds)

    def _draft(
        self,
        drafter: ModelDrafter,
        tokens: list[int],
        costs: list[float],
        step: float,
        may_try: bool,
    ) -> None:
        """Takes steps for as long as the next guess is likely to repay its step and its row."""
        record, guesses = self._model_record, self._drafted

        def would_pay() -> bool:
            count, chance = len(guesses), [1, *record.chances(guesses)][-1] * record.hit_rate
            return chance >= self._speed * (step + costs[count + 1] - costs[count])

        self._is_trial = not would_pay()
        if self._is_trial:
            record.idle += may_try
            if not may_try or record.idle < record.rest:
                return
            record.rest = min(2 * record.rest, LONGEST_REST)
        record.idle = 0
        try:
            self._scheduler.postpone()
            for guess in drafter.guesses(tokens):
                guesses.append(guess)
                # A trial's first step is mostly catching up, so a second one is timed.
                is_timing = self._is_trial and len(guesses) == 1
                if len(guesses) == len(costs) - 1 or not (is_timing or would_pay()):
                    break
                self._scheduler.postpone()
        except (OutOfMemoryError, MemoryError):
            drafter.forget()  # It starts afresh once memory allows.
        except JModelsError as error:
            if self._scheduler.program:
                log.warning("the draft model failed, and is no longer used: %s", error)
            self._drafter = self._shared.model = None
