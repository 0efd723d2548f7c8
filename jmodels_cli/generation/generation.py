"""Picks tokens, and hands them out as text."""

import hashlib
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from jmodels_cli.chat.replies import Part, Reply
from jmodels_cli.engine.graph import Floats
from jmodels_cli.engine.runner import AbortedError
from jmodels_cli.engine.softmax import Distribution
from jmodels_cli.generation.decoder import Decoder
from jmodels_cli.generation.prefix_cache import PromptCache
from jmodels_cli.generation.request import Request
from jmodels_cli.generation.result import LogProbability, Result, TokenLogProbabilities
from jmodels_cli.generation.scheduler import Scheduler
from jmodels_cli.tokenizer import Tokenizer


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    tokenizer: Tokenizer
    cache: PromptCache
    load_s: float


class Generation:
    """Nothing is computed until `parts` is read."""

    def __init__(self, engine: Engine, request: Request) -> None:
        # The generator refers to its own object and not to this one. With no cycle, a generation
        # that is dropped half-way gives its place in the scheduler up at once.
        self._state = _State(engine, request)
        self.parts = self._state.parts(engine)
        self._scheduler = weakref.ref(engine.scheduler)
        self._logprobs_seen = 0

    @property
    def prompt_logprobs(self) -> list[TokenLogProbabilities]:
        return self._state.prompt_logprobs

    def new_logprobs(self) -> list[TokenLogProbabilities]:
        """Those that have come since the last call."""
        entries = self._state.logprobs[self._logprobs_seen :]
        self._logprobs_seen += len(entries)
        return entries

    def abort(self) -> None:
        if scheduler := self._scheduler():
            scheduler.abort(self._state.decoder.client)

    def result(self) -> Result:
        for _ in self.parts:
            pass
        return self._state.result()


class _State:
    """It keeps no engine, so that a finished stream does not keep a closed model's weights."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._settings, self._load_s = engine.scheduler.runner.settings, engine.load_s
        self._request = request
        self.decoder = Decoder(request.prompt, request.max_tokens, request.speculate)
        self._reply = Reply(request.syntax, request.stops)
        self._handed_out: list[Part] = []
        self.logprobs: list[TokenLogProbabilities] = []
        self.prompt_logprobs: list[TokenLogProbabilities] = []
        self._seconds: list[float] = []  # for each token; the first has the prefill
        self._finish_reason: Literal["stop", "length"] = "stop"

    def parts(self, engine: Engine) -> Generator[Part, None, None]:
        request, reply, tokenizer = self._request, self._reply, engine.tokenizer
        ends = set() if request.ignore_eos else tokenizer.vocabulary.ends
        cache, marks = engine.cache if request.prompt_cache else None, request.syntax.marks()
        score = partial(self._score_prompt, engine) if request.prompt_logprobs else None
        rows = self.decoder.rows(engine.scheduler, cache, ends, score)
        with suppress(AbortedError), closing(rows):
            if score and not request.max_tokens:
                next(rows)
            for _ in range(request.max_tokens):
                # The clock stands still while the reader has the text.
                start = time.perf_counter()
                token = self._pick(engine, next(rows), ends)
                self._seconds.append(time.perf_counter() - start)
                if token in ends:
                    break
                self.decoder.history.append(token)
                spelling = tokenizer.vocabulary.pieces[token]
                piece = spelling if spelling in marks else tokenizer.piece(token)
                yield from self._note(reply.push(piece))
                if reply.stopped or (request.constraint and request.constraint.complete):
                    break
            else:
                self._finish_reason = "length"
        yield from self._note(reply.push(b"", last=True))
        if reply.stopped:
            self._finish_reason = "stop"

    def result(self) -> Result:
        text, reasoning = (
            "".join(piece for kind, piece in self._handed_out if kind == wanted)
            for wanted in ("text", "reasoning")
        )
        request, decoder, drafter = self._request, self.decoder, self.decoder.drafter
        prompt_tokens, prefill, decode = len(request.prompt), self._seconds[:1], self._seconds[1:]
        computed = prompt_tokens - decoder.cached_tokens
        return Result(
            text=text,
            token_ids=decoder.history[prompt_tokens:],
            finish_reason=self._finish_reason,
            prompt_tokens=prompt_tokens,
            cached_tokens=decoder.cached_tokens,
            load_s=self._load_s,
            prefill_tokens_per_s=computed / sum(prefill) if prefill else None,
            decode_tokens_per_s=len(decode) / sum(decode) if decode else None,
            isa=self._settings.isa,
            threads=self._settings.threads,
            seed=request.sampler.seed if request.sampler.temp else None,
            text_sha256=hashlib.sha256(text.encode()).hexdigest(),
            reasoning=reasoning.rstrip(),
            tool_calls=self._reply.tool_calls(f"call_{prompt_tokens}"),
            logprobs=None if request.logprobs is None else self.logprobs,
            prompt_logprobs=self.prompt_logprobs if request.prompt_logprobs else None,
            drafted_tokens=drafter.drafted,
            acceptance_rate=drafter.accepted / drafter.drafted if drafter.drafted else None,
        )

    def _pick(self, engine: Engine, logits: Floats, ends: set[int]) -> int:
        request, vocabulary = self._request, engine.tokenizer.vocabulary
        kernels = engine.scheduler.runner.kernels
        logits = logits[: len(vocabulary)]  # some models have spare rows, past their last token
        unbiased = None if request.logprobs is None else Distribution(kernels, logits.copy())
        logits[vocabulary.suppressed] = -np.inf
        constraint = None if self._reply.thinking else request.constraint
        if constraint:
            logits = constraint.apply(logits)
        elif request.constraint:
            logits[list(ends)] = -np.inf  # the answer is still to come
        token = request.sampler.pick(kernels, logits, self.decoder.history)
        if token in ends:
            return token
        if constraint:
            constraint.advance(token)
        if unbiased:
            self.logprobs.append(_entries(unbiased, token, request.logprobs or 0))
        return token

    def _score_prompt(self, engine: Engine, logits: Floats, token: int) -> None:
        logits = logits[: len(engine.tokenizer.vocabulary)]
        distribution = Distribution(engine.scheduler.runner.kernels, logits)
        self.prompt_logprobs.append(_entries(distribution, token, self._request.logprobs or 0))

    def _note(self, parts: list[Part]) -> Iterator[Part]:
        for part in parts:
            self._handed_out.append(part)
            yield part


def _entries(distribution: Distribution, token: int, top: int) -> TokenLogProbabilities:
    def entry(token: int) -> LogProbability:
        return {"token_id": token, "logprob": distribution.log_probability(token)}

    return {**entry(token), "top_logprobs": list(map(entry, distribution.likeliest(top)))}
