"""Generating text: the loop, the stream that hands it out, and the result."""

import hashlib
import secrets
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypedDict

import numpy as np

from jmodels_cli.choices import DEFAULT_MAX_TOKENS
from jmodels_cli.engine import kv_cache
from jmodels_cli.engine.call import Span
from jmodels_cli.engine.graph import Floats
from jmodels_cli.engine.runner import Runner
from jmodels_cli.engine.sampling import Sampler
from jmodels_cli.errors import JModelsError, check_integer, check_text
from jmodels_cli.reporting import progress
from jmodels_cli.text.streaming import TextStream
from jmodels_cli.text.tokenizer import Tokenizer
from jmodels_cli.text.vocabulary import Vocabulary


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `chat`."""

    max_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    temp: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    seed: int | None


@dataclass(frozen=True)
class Result:
    """A finished generation: the fields of `jmodels run --json`."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    load_s: float
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    isa: str
    threads: int
    seed: int | None
    text_sha256: str


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    stops: tuple[str, ...]
    ignore_eos: bool
    sampler: Sampler
    starts_text: bool  # the reply opens a text of its own, so a space that leads it is dropped

    @staticmethod
    def checked(prompt: list[int], room: int, starts_text: bool, options: Options) -> "Request":
        if unknown := options.keys() - Options.__optional_keys__:
            raise JModelsError(f"unknown option {min(unknown)!r}")
        stop = options.get("stop") or ()
        stops = tuple(
            check_text("stop", s) for s in (stop if isinstance(stop, list | tuple) else [stop])
        )
        if "" in stops:
            raise JModelsError("a stop string must not be empty")
        seed = options.get("seed")
        sampler = Sampler(
            options.get("temp", 0),
            options.get("top_k", 0),
            options.get("top_p", 1),
            options.get("min_p", 0),
            options.get("repeat_penalty", 1),
            secrets.randbits(32) if seed is None else seed,
        )
        limit = check_integer("max_tokens", options.get("max_tokens", DEFAULT_MAX_TOKENS), 0)
        ignore_eos = options.get("ignore_eos", False)
        return Request(prompt, min(limit, room), stops, ignore_eos, sampler, starts_text)


class Stream(Iterator[str]):
    """Text as it is generated. Nothing is computed until it is asked for."""

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, request: Request, load_s: float
    ) -> None:
        self._generation = _Generation(runner, tokenizer, request, load_s)
        self._pieces = self._generation.pieces()

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Stops generating. `result` then covers what there was so far."""
        self._pieces.close()

    def result(self) -> Result:
        """Generates whatever is left, and describes the whole."""
        for _ in self:
            pass
        return self._generation.result()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Generation:
    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, request: Request, load_s: float
    ) -> None:
        # Let go once the text ends, so that a kept stream does not keep a closed model's weights.
        self._engine: tuple[Runner, Tokenizer] | None = runner, tokenizer
        self._settings, self._request, self._load_s = runner.settings, request, load_s
        self._history = list(request.prompt)
        self._text: list[str] = []
        self._seconds: list[float] = []  # of the prefill, then of each decode step
        self._finish_reason: Literal["stop", "length"] = "stop"

    def pieces(self) -> Generator[str, None, None]:
        assert self._engine
        (runner, tokenizer), self._engine = self._engine, None
        request = self._request
        text = TextStream(request.stops, strip_space=request.starts_text and tokenizer.adds_space)
        ended = False
        for token in islice(self._tokens(runner, tokenizer.vocabulary), request.max_tokens):
            if ended := token in tokenizer.vocabulary.ends and not request.ignore_eos:
                break
            self._history.append(token)
            yield from self._emit(text.push(tokenizer.piece(token)))
            if text.stopped:
                break
        yield from self._emit(text.push(b"", last=True))
        if not ended and not text.stopped:
            self._finish_reason = "length"

    def result(self) -> Result:
        text, prompt_tokens = "".join(self._text), len(self._request.prompt)
        prefill, decode = self._seconds[:1], self._seconds[1:]
        return Result(
            text=text,
            token_ids=self._history[prompt_tokens:],
            finish_reason=self._finish_reason,
            prompt_tokens=prompt_tokens,
            cached_tokens=0,
            load_s=self._load_s,
            prefill_tokens_per_s=prompt_tokens / sum(prefill) if prefill else None,
            decode_tokens_per_s=len(decode) / sum(decode) if decode else None,
            isa=self._settings.isa,
            threads=self._settings.threads,
            seed=self._request.sampler.seed if self._request.sampler.temp else None,
            text_sha256=hashlib.sha256(text.encode()).hexdigest(),
        )

    def _tokens(self, runner: Runner, vocabulary: Vocabulary) -> Iterator[int]:
        """Endless. The clock stands still while the reader has the token."""
        sequence = runner.new_sequence()
        while True:
            start = time.perf_counter()
            if sequence.length:
                logits = runner.last_logits(sequence, self._history[-1:])
            else:
                logits = _prefill(runner, sequence, self._history)
            logits = logits[: len(vocabulary)]  # some models have spare rows, past their last token
            logits[vocabulary.suppressed] = -np.inf
            token = self._request.sampler.pick(runner.kernels, logits, self._history)
            self._seconds.append(time.perf_counter() - start)
            yield token

    def _emit(self, piece: str) -> Iterator[str]:
        if piece:
            self._text.append(piece)
            yield piece


def _prefill(runner: Runner, sequence: kv_cache.Sequence, tokens: list[int]) -> Floats:
    size = runner.settings.batch_size
    with progress("reading the prompt", len(tokens), "token") as advance:
        for start in range(0, len(tokens) - size, size):
            runner.forward([Span(sequence, tokens[start : start + size], [])])
            advance(size)
        return runner.last_logits(sequence, tokens[sequence.length :])
