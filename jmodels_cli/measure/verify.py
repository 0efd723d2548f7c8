"""Checks the promise: one hash of the logits, however they are computed.

Each run is a generation, so it goes through the scheduler as `run` does. The first is plain. The
others start again from the prompt cache, and draft the first one's tokens with a mistake in them.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from jmodels_cli.chat.replies import Reply, Syntax
from jmodels_cli.chat.templates import Context, Prompt
from jmodels_cli.engine.device import Device, Settings, isas_up_to
from jmodels_cli.engine.native import PAGE, Floats
from jmodels_cli.generation.embedding import Text
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.loop import Generation
from jmodels_cli.measure import fixed_tokens
from jmodels_cli.options import Options

# Attention over this many tokens merges two pages, both in prefill and in decode.
PAGED_PROMPT_TOKENS = PAGE + 12


@dataclass(frozen=True)
class Run:
    isa: str
    threads: int
    batch_size: int
    logits_sha256: str
    paged_logits_sha256: str | None


def verify(
    model: LoadedModel, prompt_tokens: int, decode_tokens: int, with_pages: bool
) -> Iterator[Run]:
    """Hashes the logits of each prompt token, and then of each greedy step. `with_pages` adds a
    hash for a prompt that crosses a page, from its last token on, if the context has room."""
    with_pages &= PAGED_PROMPT_TOKENS + decode_tokens <= model.context.size
    model.context = Context(model.context.size + 1)  # The last token is picked, and never run.
    size = model.vocabulary_size
    kind = _Check if "generate" in model.tasks else _PooledCheck
    check = kind(fixed_tokens(prompt_tokens, size), decode_tokens, hashes_prompt=True)
    paged = kind(fixed_tokens(PAGED_PROMPT_TOKENS, size), decode_tokens, hashes_prompt=False)
    for settings in _variations(model.device.settings):
        with closing(model.on(Device(settings, model.device.memory))) as twin:
            hashes = check.hash(twin), paged.hash(twin) if with_pages else None
        yield Run(settings.isa, settings.threads, settings.batch_size, *hashes)


def _variations(chosen: Settings) -> list[Settings]:
    """Lists every instruction set as chosen, and the chosen one on other threads and batches.
    Batches of 1, 3 and 13 reach the one-token kernels, the few-token ones, and ragged tiles."""
    chosen = replace(chosen, rival_isa=None)
    others = [Settings(chosen.isa, n, n, batch) for n, batch in ((1, 1), (2, 3), (3, 13))]
    isas = (replace(chosen, isa=isa) for isa in isas_up_to(chosen.isa))
    return list(dict.fromkeys([chosen, *others, *isas]))


@dataclass
class _Check:
    """One prompt, and the tokens that its first run gave."""

    prompt: list[int]
    steps: int
    hashes_prompt: bool
    expected: list[int] | None = None

    def hash(self, model: LoadedModel) -> str:
        digest, scores = hashlib.sha256(), self.hashes_prompt
        if self.expected is None:
            plain: Options = {"speculate": False, "prompt_cache": False, "prompt_logprobs": scores}
            self.expected = self._generate(model, 1 + self.steps, plain, digest.update)
        else:
            # This one fills the cache, and hashes all of the prompt's rows but the last.
            watch = digest.update if scores else None
            self._generate(model, 0 if scores else 1, {"prompt_logprobs": scores}, watch)
            self._generate(model, 1 + self.steps, {}, digest.update)
        return digest.hexdigest()

    def _generate(
        self,
        model: LoadedModel,
        count: int,
        options: Options,
        watch: Callable[[bytes], object] | None,
    ) -> list[int]:
        options = {**options, "max_tokens": count, "ignore_eos": True}
        generation = _Greedy(model, Prompt(self.prompt, Syntax()), options)
        generation.watch, generation.expected = watch, self.expected or []
        generation.result()
        return generation.tokens


class _PooledCheck(_Check):
    """The text and its starts share passes as far as the batch size lets them."""

    def hash(self, model: LoadedModel) -> str:
        lengths = [len(self.prompt), *range(1, 1 + min(self.steps, len(self.prompt)))]
        texts = [Text(self.prompt[:length], length // 2) for length in lengths]
        compute = model.embedder.vectors if "embed" in model.tasks else model.embedder.scores
        return hashlib.sha256(np.array([*compute(texts)], "<f4").tobytes()).hexdigest()


class _Greedy(Generation):
    """Takes the largest logit, shows every row that it is given to `watch`, and makes no text."""

    watch: Callable[[bytes], object] | None
    expected: list[int]

    def _guesses(self, most: int) -> list[int]:
        guesses = self.expected[len(self.tokens) :][:most]
        return [*guesses[:-1], int(not guesses[-1])] if len(guesses) > 1 else guesses

    def _begin_reply(self, syntax: Syntax, most: int) -> tuple[Reply, set[int]]:
        return Reply(syntax, []), set()

    def _score(self, logits: Floats, token: int) -> None:
        if self.watch:
            self.watch(logits.astype("<f4", copy=False).tobytes())

    def _pick(self, logits: Floats) -> int:
        self._score(logits, 0)
        return int(logits.argmax())

    def _read(self, token: int) -> bool:
        return False
