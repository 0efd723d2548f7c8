"""The generation loop: `prefill` once, `step` for each token, and `close`."""

import hashlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from jmodels_cli.chat.replies import Part, Reply
from jmodels_cli.chat.templates import Prompt
from jmodels_cli.engine.device import AbortedError
from jmodels_cli.engine.kv_cache import CacheLayout, Sequence
from jmodels_cli.engine.native import DefaultFloatMode
from jmodels_cli.errors import OutOfMemoryError
from jmodels_cli.generation.answer import Answer
from jmodels_cli.generation.drafters import Draft
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.phases import Decode, Prefill, Tally, memory_hint
from jmodels_cli.generation.result import FinishReason, Result, TokenLogProbabilities
from jmodels_cli.generation.scheduler import OPEN_ENDED_TOKENS, Request
from jmodels_cli.generation.speculation import Controller
from jmodels_cli.options import Options, checked_options
from jmodels_cli.reporting import log


class Phase(Enum):
    PREFILL = auto()  # The prompt is still to be computed.
    DECODE = auto()
    FINISHED = auto()  # The sequence is the prompt cache's, or gone.


@dataclass
class _Clock:
    """The first token needs no pass of its own, so its step counts as prefill."""

    prefill_seconds: float = 0
    decode_seconds: float = 0
    steps: int = 0

    def add_step(self, seconds: float) -> None:
        if self.steps:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds
        self.steps += 1

    def prefill_rate(self, tokens: int) -> float | None:
        return tokens / self.prefill_seconds if self.steps else None

    def decode_rate(self) -> float | None:
        return (self.steps - 1) / self.decode_seconds if self.steps > 1 else None


class Generation(Iterator[Part]):
    """One reply, and the owner of its sequence. Nothing is computed until it is asked for, and
    iterating it calls `step`. Whichever thread holds its lock acts for it."""

    phase = Phase.FINISHED  # One that fails to be made has nothing to release.

    def __init__(self, model: LoadedModel, prompt: Prompt, options: Options) -> None:
        self._options = options = checked_options(options)
        self._generator = generator = model.generator
        self._load_s = model.load_s
        self._answer = Answer(model, prompt, options)
        self._request = Request(Sequence(generator.kv_layout), self._answer.most_tokens)
        if options["max_tokens"] >= model.context.size:
            self._request.horizon = len(prompt.tokens) + OPEN_ENDED_TOKENS
        self._cache = generator.prompt_cache if options["prompt_cache"] else None
        self._prefill = Prefill(generator, self._request, prompt, self._cache, model.sight)
        self._decode: Decode | None = None
        self._controller: Controller | None = None
        if options["speculate"] and generator.speculation:
            self._controller = Controller(
                generator.speculation, generator.scheduler, self._request, self._answer
            )
        self._clock = _Clock()
        self._parts_read = 0
        self._logprobs_read = 0
        self._lock = threading.RLock()
        self.finish_reason: FinishReason | None = None
        self.lacked_memory = False
        self.phase = Phase.PREFILL

    def prefill(self) -> None:
        """Computes the prompt, unless that is done."""
        with self._lock, DefaultFloatMode():
            if self.phase is not Phase.PREFILL:
                return
            start = time.perf_counter()
            has_room = len(self.tokens) < self._answer.most_tokens
            score = self._answer.score if self._options["prompt_logprobs"] else None
            try:
                if has_room or score:
                    logits = self._prefill.run(score)
                    scheduler = self._generator.scheduler
                    self._decode = Decode(scheduler, self._request, self.tokens, logits)
                    self.phase = Phase.DECODE
                self._clock.prefill_seconds = time.perf_counter() - start
                if not has_room:
                    self._finish("length")
            except AbortedError:
                self._finish("abort")
            except BaseException:
                self.close()
                raise

    def step(self) -> list[Part]:
        """Picks one token, and returns the text that it makes certain."""
        if self.phase is Phase.PREFILL:
            self.prefill()
        with self._lock, DefaultFloatMode():
            if self.phase is Phase.FINISHED:
                return []
            assert self._decode
            start = time.perf_counter()
            known = len(self._answer.parts)
            try:
                if self._request.aborted:
                    raise AbortedError
                logits = self._decode.next_logits(self._guess)
                reason = self._answer.take(logits, self._decode.attempt)
                self._clock.add_step(time.perf_counter() - start)
                if reason:
                    self._finish(reason)
            except AbortedError:
                self._finish("abort")
            except (OutOfMemoryError, MemoryError):
                self.lacked_memory = True
                self._finish("length")
                log.warning(
                    "stopped after %d tokens: there is no memory for a longer context%s",
                    len(self.tokens) - len(self._prefill.prompt.tokens),
                    memory_hint(self._generator),
                )
            except BaseException:
                self.close()
                raise
            return self._answer.parts[known:]

    def abort(self) -> None:
        """Makes the thread that reads it stop soon, even in the middle of a prompt."""
        self._generator.scheduler.abort(self._request)

    def close(self) -> None:
        """Ends it now, from any thread. Text that was held back for a stop string is dropped."""
        if self.phase is not Phase.FINISHED:
            self.abort()
            with self._lock:
                self._release("abort")

    def __del__(self) -> None:
        # No thread can be reading it, and after a fork its lock may never be free.
        if self.phase is Phase.DECODE:
            self._release("abort")

    def __next__(self) -> Part:
        parts = self._answer.parts
        while self._parts_read == len(parts):
            if self.finish_reason:
                raise StopIteration
            self.step()
        self._parts_read += 1
        return parts[self._parts_read - 1]

    @property
    def tokens(self) -> list[int]:
        """The prompt's, and then the reply's."""
        return self._answer.tokens

    @property
    def reply(self) -> Reply:
        return self._answer.reply

    @property
    def cached_tokens(self) -> int:
        return self._prefill.cached_tokens

    @property
    def prefilled_tokens(self) -> int | None:
        """How much of the prompt is done, for any thread. It is None once all of it is."""
        return self._request.sequence.length if self.phase is Phase.PREFILL else None

    @property
    def seconds(self) -> dict[str, float]:
        return {"prefill": self._clock.prefill_seconds, "decode": self._clock.decode_seconds}

    @property
    def thinking_tokens(self) -> int:
        return self._answer.guide.thinking_tokens

    @property
    def prompt_logprobs(self) -> list[TokenLogProbabilities]:
        return self._answer.prompt_logprobs

    @property
    def ending_logprobs(self) -> TokenLogProbabilities | None:
        return self._answer.ending_logprobs

    def new_logprobs(self) -> list[TokenLogProbabilities]:
        """Returns the entries that have come since the last call."""
        entries = self._answer.logprobs[self._logprobs_read :]
        self._logprobs_read += len(entries)
        return entries

    def result(self) -> Result:
        """Generates whatever is left, and describes the whole."""
        while not self.finish_reason:
            self.step()
        answer = self._answer
        settings = self._generator.device.settings
        self._parts_read = len(answer.parts)
        text = answer.text_of("text")
        prompt_tokens = len(self._prefill.prompt.tokens)
        drafted = self._decode.drafted if self._decode else Tally()
        sketched = self._decode.sketched if self._decode else Tally()
        return Result(
            text=text,
            token_ids=answer.tokens[prompt_tokens:],
            finish_reason=self.finish_reason,
            prompt_tokens=prompt_tokens,
            cached_tokens=self.cached_tokens,
            load_s=self._load_s,
            prefill_tokens_per_s=self._clock.prefill_rate(prompt_tokens - self.cached_tokens),
            decode_tokens_per_s=self._clock.decode_rate(),
            isa=settings.isa,
            threads=settings.threads,
            seed=answer.sampler.seed if answer.sampler.temp else None,
            text_sha256=hashlib.sha256(text.encode()).hexdigest(),
            reasoning=answer.text_of("reasoning").rstrip(),
            tool_calls=answer.reply.tool_calls(),
            logprobs=None if self._options["logprobs"] is None else answer.logprobs,
            prompt_logprobs=answer.prompt_logprobs if self._options["prompt_logprobs"] else None,
            choice_probabilities=answer.choices.probabilities if answer.choices else None,
            drafted_tokens=drafted.guesses,
            acceptance_rate=drafted.hit_rate,
            sketched_tokens=sketched.guesses,
            sketch_acceptance_rate=sketched.hit_rate,
            encode_s=self._prefill.encode_s,
        )

    def _guess(self, most: int) -> Draft:
        return self._controller.propose(most) if self._controller else Draft([])

    def _finish(self, reason: FinishReason) -> None:
        self._release(self._answer.finish(reason))

    def _release(self, reason: FinishReason) -> None:
        """Gives the sequence to the prompt cache, and the promised memory back."""
        if self.phase is Phase.FINISHED:
            return
        request = self._request
        cache = self._cache
        self.phase = Phase.FINISHED
        try:
            if self._decode:
                self._decode.end()
                if cache and cache.keeps_replies:
                    prompt = self._prefill.prompt
                    cache.keep(prompt.keys(self.tokens[len(prompt.tokens) :]), [request.sequence])
        finally:
            self.finish_reason = reason
            self._controller = None
            self._generator.scheduler.release(request)
            request.sequence = Sequence(CacheLayout())  # It needs no memory, which may be short.
            request.hidden.clear()


def run_together(generations: Iterator[Generation], parallel: int) -> list[Result]:
    """Finishes each on a thread of its own, so that they share passes. A failure stops them all."""
    running: dict[Future[Result], Generation] = {}
    futures = []
    with ThreadPoolExecutor(parallel) as threads:
        try:
            while True:
                for generation in islice(generations, parallel - len(running)):
                    futures.append(threads.submit(generation.result))
                    running[futures[-1]] = generation
                if not running:
                    return [future.result() for future in futures]
                # On Windows, Ctrl-C ends no wait.
                for future in wait(running, 0.2, FIRST_COMPLETED).done:
                    del running[future]
                    future.result()
        finally:
            for generation in running.values():
                generation.abort()
