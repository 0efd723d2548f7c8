"""Decides, before each pass, whether to draft, with which drafter, and how many tokens.

A guess is worth checking if its chance of being used exceeds the tokens that its time would give
otherwise. Chances come from the drafter's confidence and its record, and times from this machine's
own passes. Below, the unit of time is a pass with no draft.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import mul

from jmodels_cli.engine.sketch import Sketch
from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.generation.drafters import Draft, DraftModel, Guess, ModelDrafter, PromptLookup
from jmodels_cli.generation.pass_costs import MOST_PASS_ROWS, PassCosts
from jmodels_cli.generation.scheduler import Request, Scheduler
from jmodels_cli.generation.sketching import Sketcher, SketchRecords, Text
from jmodels_cli.reporting import log

MOST_GUESSES = 31
MOST_RECURRENT_GUESSES = 7  # Each row of such a draft takes a whole state's memory.
# A model that has stopped paying is tried again after these many passes, doubling each time.
SHORTEST_REST = 16
LONGEST_REST = 1024
# The sketch gives way to a lookup whose first guesses are likely to give this many tokens.
LOOKUP_GUESSES = 8
LOOKUP_GAIN = 2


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
    """What a model's requests share: its draft model, its sketch, and all that was measured."""

    def __init__(self, model: DraftModel | None, sketch: Sketch | None) -> None:
        self.model = model
        self.sketching = SketchRecords(sketch)
        self.costs = PassCosts()
        # The keys are a kind of drafter, and whether the request samples.
        self.records: defaultdict[tuple[type, bool], Record] = defaultdict(Record)

    def close(self) -> None:
        self.sketching.sketch = None
        model = self.model
        self.model = None
        if model:
            model.close()


class Controller:
    """Drafts for one generation."""

    def __init__(
        self, shared: Speculation, scheduler: Scheduler, request: Request, text: Text
    ) -> None:
        sampler = text.sampler
        self._text = text
        self._sketcher = Sketcher(shared.sketching, scheduler, request, text)
        self._shared = shared
        self._scheduler = scheduler
        self._request = request
        self._lookup = PromptLookup()
        self._drafter = shared.model and ModelDrafter(shared.model, request, sampler)
        self._lookup_record = shared.records[PromptLookup, bool(sampler.temp)]
        self._model_record = shared.records[ModelDrafter, bool(sampler.temp)]
        # These describe the last round. Guesses that were not used are scored too, at no cost.
        self._length = 0
        self._cost = 1.0
        self._is_trial = False
        self._cost_of_token = 0.0  # A run of the sketch adds this for each token that it gave.
        self._looked_up: list[Guess] = []
        self._drafted: list[Guess] = []
        self._recent_tokens = self._recent_time = 1.0

    def propose(self, most: int) -> Draft:
        """Guesses up to `most` of the tokens that follow."""
        tokens = self._text.tokens
        self._learn(tokens)
        most = min(most, MOST_GUESSES)
        if self._request.sequence.layout.state_bytes:
            most = min(most, MOST_RECURRENT_GUESSES)
        if forced := self._text.forced_tokens():
            self._length = 0  # Forced tokens must not count as a drafter's hits.
            return Draft(self._text.before_any_end(forced[:most]))
        run = self._sketcher.plan(most)
        if guesses := self._guesses(tokens, most, run.cost if run else 1):
            return Draft(self._text.before_any_end(guesses))
        if not run:
            return Draft([])
        self._cost -= 1  # The run takes the place of the plain pass.
        self._cost_of_token = run.cost
        return self._sketcher.draft(run, self._lookup_would_pay)

    def _guesses(self, tokens: list[int], most: int, undrafted_cost: float) -> list[int]:
        """Asks the drafters, and keeps the guesses that beat a token's cost without them."""
        self._looked_up = list(islice(self._lookup.guesses(tokens), most))
        if not (self._looked_up or self._drafter):
            return []

        # Requests that share a pass are taken to draft alike, and each delays all the others.
        crowd = self._scheduler.crowd()
        if (most := min(most, min(self._scheduler.batch_size, MOST_PASS_ROWS) // crowd - 1)) < 1:
            return []
        seconds = self._shared.costs.seconds(slice(crowd, crowd * (most + 1) + 1, crowd))
        costs = [each / seconds[0] for each in seconds]
        costs[0] = undrafted_cost
        guesses = self._looked_up
        chances = self._lookup_record.chances(self._looked_up)
        if self._drafter:
            step = crowd * self._drafter.model.step_seconds / seconds[0]
            # A lookup is free, so it need not be quite as likely.
            if not chances or chances[0] < self._model_record.hit_rate - self._speed * step:
                self._draft(self._drafter, tokens, costs, step, may_try=crowd == 1)
            if self._drafted:
                guesses = self._drafted
                chances = self._model_record.chances(self._drafted)
                self._cost += step * len(guesses)
        gains = zip(accumulate(chances, initial=0.0), costs, strict=False)
        surpluses = [gain - self._speed * cost for gain, cost in gains]
        if count := surpluses.index(max(surpluses)):
            self._cost += costs[count] - 1
        return [token for token, _ in guesses[:count]]

    def _lookup_would_pay(self, tokens: list[int], unconfirmed: int) -> bool:
        guesses = list(islice(self._lookup.guesses(tokens, unconfirmed), LOOKUP_GUESSES))
        return sum(self._lookup_record.chances(guesses)) >= LOOKUP_GAIN

    @property
    def _speed(self) -> float:
        """Returns the recent rate, in tokens for the time of one plain pass."""
        return max(1, self._recent_tokens / self._recent_time)

    def _learn(self, tokens: list[int]) -> None:
        if self._length:
            new = tokens[self._length :]
            record = self._model_record
            self._cost += self._cost_of_token * len(new)
            self._recent_tokens = 0.95 * self._recent_tokens + len(new)
            self._recent_time = 0.95 * self._recent_time + self._cost
            self._lookup_record.score(self._looked_up, new)
            if self._drafted and record.score(self._drafted, new):
                if not self._is_trial:
                    record.rest = SHORTEST_REST
                elif record.hit_rate < 0.8:  # A trial that goes well goes on.
                    record.idle = record.rest = max(SHORTEST_REST, record.rest // 2)
        self._length = len(tokens)
        self._cost = 1
        self._looked_up = []
        self._drafted = []
        self._cost_of_token = 0
        self._sketcher.learn()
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
        record = self._model_record
        guesses = self._drafted

        def would_pay() -> bool:
            count = len(guesses)
            chance = [1, *record.chances(guesses)][-1] * record.hit_rate
            return chance >= self._speed * (step + costs[count + 1] - costs[count])

        self._is_trial = not would_pay()
        if self._is_trial:
            if not may_try:
                return
            record.idle += 1
            if record.idle < record.rest:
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
