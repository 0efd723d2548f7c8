"""The two phases that compute a request's logits. They see tokens, and nothing of text."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import numpy as np

from jmodels_cli.chat.pictures import PICTURE_ROW
from jmodels_cli.chat.templates import Prompt
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.memory import RESERVE
from jmodels_cli.engine.native import Floats
from jmodels_cli.errors import OutOfMemoryError, mebibytes
from jmodels_cli.generation.drafters import Draft
from jmodels_cli.generation.generator import Generator
from jmodels_cli.generation.looking import Looking
from jmodels_cli.generation.prompt_cache import PromptCache, Tokens, shared_length
from jmodels_cli.generation.scheduler import Request, Scheduler
from jmodels_cli.generation.sight import Sight
from jmodels_cli.reporting import progress

# It takes a token of the prompt, and the logits that came before it.
Score = Callable[[Floats, int], None]
# It returns guesses at the next tokens, and takes the most that a pass has room for.
Guess = Callable[[int], Draft]


class Prefill:
    """Computes a prompt, from the longest prefix that the prompt cache has."""

    def __init__(
        self,
        generator: Generator,
        request: Request,
        prompt: Prompt,
        cache: PromptCache | None,
        sight: Sight | None = None,
    ) -> None:
        self._generator = generator
        self._request = request
        self.prompt = prompt
        self._cache = cache
        self._sight = sight
        self.cached_tokens = 0
        self.encode_s = 0.0

    def run(self, score: Score | None = None) -> Floats:
        """Returns the logits that follow the prompt. If this raises, the cache may have taken the
        request's sequence, which must then not go on."""
        scheduler = self._generator.scheduler
        request = self._request
        cache = self._cache
        keys = self.prompt.keys()
        preamble = self.prompt.preamble
        scheduler.admit(request)
        self._check_fits()
        with scheduler.sharing_prefix(request, keys) if cache else nullcontext():
            shared = 0
            if cache and not score:  # The cache holds no logits to score by.
                request.sequence, shared = self._find(cache, keys)
            sequence = request.sequence
            self.cached_tokens = sequence.length
            stops = cache.snapshot_lengths(self.prompt, sequence.length, shared) if cache else []
            snapshots: list[Sequence] = []
            try:
                with self._looking() as looking:
                    return self._compute(looking, stops, snapshots, score)
            except BaseException:
                # A prompt that is cut short keeps what it has, so that a retry gets further.
                is_worth_it = cache and cache.distances(keys[self.cached_tokens : sequence.length])
                snapshots = [*snapshots, sequence] if is_worth_it else []
                raise
            finally:
                if cache and snapshots:
                    cache.keep(keys, snapshots)
                    cache.keep_preamble(keys, snapshots, preamble, self.cached_tokens)

    def _find(self, cache: PromptCache, keys: Tokens) -> tuple[Sequence, int]:
        """Reuses all of a picture or none, since only all of its keys tell it from another."""
        sequence, shared = cache.find(keys, self.prompt.preamble)
        for picture in reversed(self.prompt.pictures):
            if picture.slots.start < sequence.length < picture.slots.stop:
                sequence, _ = cache.find(keys[: picture.slots.start + 1], self.prompt.preamble)
        return sequence, shared

    @contextmanager
    def _looking(self) -> Iterator[Looking | None]:
        if not self.prompt.pictures:
            yield None
            return
        assert self._sight
        request = self._request
        graph = self._generator.program.graph
        caches = self._cache is not None
        looking = Looking(self._sight, graph, self.prompt, caches, lambda: request.aborted)
        try:
            yield looking
            request.sequence.shift = looking.shift
        finally:
            looking.rest()
            self.encode_s = looking.seconds

    def _check_fits(self) -> None:
        """Nobody should wait for minutes to learn that a prompt leaves no reply."""
        count = len(self.prompt.tokens)
        needed = self._generator.kv_layout.size(count) + RESERVE
        if needed > (free := self._generator.device.memory.obtainable()):
            raise OutOfMemoryError(
                f"a prompt of {count} tokens needs {mebibytes(needed)} of memory, "
                f"and {mebibytes(free)} is available{memory_hint(self._generator)}"
            )

    def _compute(
        self,
        looking: Looking | None,
        stops: list[int],
        snapshots: list[Sequence],
        score: Score | None,
    ) -> Floats:
        """Adds a snapshot at each of the `stops`, where a batch therefore ends."""
        scheduler = self._generator.scheduler
        sequence = self._request.sequence
        prompt = self.prompt.tokens
        length = len(prompt)
        with progress("reading the prompt", length - sequence.length, "token") as advance:
            while True:
                first = sequence.length
                end = min(first + scheduler.batch_size, stops[0] if stops else length)
                tokens = prompt[first:end]
                media = None
                if looking:
                    scheduler.admit(self._request)  # Encoding is no pause.
                    end = looking.end_of_pass(first, end)
                    # Gemma 4 looks a picture's rows up as token 0.
                    tokens = [max(token, 0) for token in prompt[first:end]]
                    media = looking.media(first, end)
                wanted = [len(tokens) - 1] if end == length else []
                if score:
                    wanted = list(range(len(tokens)))
                segment = Segment("prompt", sequence, tokens, wanted, media=media)
                rows = scheduler.run(self._request, segment)
                if score:
                    for row, token in zip(rows, prompt[first + 1 : end + 1], strict=False):
                        if token != PICTURE_ROW:
                            score(row, token)
                advance(len(tokens))
                if end in stops[:1]:
                    with suppress(OutOfMemoryError):  # A snapshot only saves time.
                        snapshots.append(sequence.fork(stops.pop(0)))
                if end == length:
                    return rows[-1]


@dataclass
class Tally:
    guesses: int = 0
    hits: int = 0

    @property
    def hit_rate(self) -> float | None:
        return self.hits / self.guesses if self.guesses else None


class Decode:
    """Gives the logits that follow a text, as its owner appends a token at a time. A pass over a
    draft gives those of several steps, for as long as the tokens are the draft's."""

    def __init__(
        self, scheduler: Scheduler, request: Request, tokens: list[int], logits: Floats
    ) -> None:
        """The request's sequence holds the `tokens`, and the `logits` follow them."""
        self._scheduler = scheduler
        self._request = request
        self._tokens = tokens
        self._rows = deque([logits])  # These are computed, and no token is picked from them yet.
        self._draft: Segment | None = None  # It has been run, and is not committed yet.
        self._is_sketched = False
        self.drafted = Tally()
        self.sketched = Tally()

    def next_logits(self, guess: Guess) -> Floats:
        if not (self._rows and self._follows_draft()):
            self._settle_draft()
            room = self._request.most_tokens - len(self._tokens)
            draft = guess(min(self._scheduler.batch_size, room) - 1)
            segment = self._segment_of(draft)
            self._rows = deque(draft.logits or self._scheduler.run(self._request, segment))
            self._draft = segment if segment.kind == "draft" else None
            self._is_sketched = draft.logits is not None
        return self._rows.popleft()

    def attempt(self, tokens: list[int]) -> Iterator[Floats]:
        """Yields the logits that would follow each of some further tokens, and keeps nothing of
        them. The last call of `next_logits` must have been for the text as it is now."""
        self._rows.clear()
        self._settle_draft()
        request = self._request
        size = self._scheduler.batch_size
        branch = request.sequence.branch()
        hidden = request.hidden
        request.hidden = deque(maxlen=0)  # A draft head must not see them.
        try:
            for start in range(0, len(tokens), size):
                part = tokens[start : start + size]
                segment = Segment("prompt", branch, part, list(range(len(part))))
                yield from self._scheduler.run(request, segment)
        finally:
            request.hidden = hidden

    def end(self) -> None:
        """Leaves the sequence with all that is certain, and nothing of a draft."""
        self._rows.clear()
        self._settle_draft()
        self._request.sequence.hold_states(1)

    def _follows_draft(self) -> bool:
        picked = self._tokens[self._request.sequence.length :]
        return not self._draft or self._draft.tokens[: len(picked)] == picked

    def _settle_draft(self) -> None:
        draft = self._draft
        self._draft = None
        if draft:
            picked = self._tokens[draft.sequence.length :]
            right = shared_length(np.array(draft.tokens), np.array(picked))
            self._scheduler.accept(self._request, draft, right)
            tally = self.sketched if self._is_sketched else self.drafted
            tally.guesses += len(draft.tokens) - 1
            tally.hits += right - 1

    def _segment_of(self, draft: Draft) -> Segment:
        sequence = self._request.sequence
        rows = [self._tokens[-1], *draft.guesses]
        if draft.logits or (
            draft.guesses and self._scheduler.make_room_for_draft(sequence, len(rows))
        ):
            return Segment("draft", sequence, rows, list(range(len(rows))))
        return Segment("token", sequence, rows[:1], [0])


def memory_hint(generator: Generator) -> str:
    return "" if generator.kv_layout.quantized else "; --kv-type q8 takes about half"
