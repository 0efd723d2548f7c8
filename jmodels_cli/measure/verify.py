"""Checks the promise: one hash of the logits, however they are computed.

Each run goes through the phases of a generation, as `run` does. The first is plain. The others
start again from the prompt cache, and draft the first one's tokens with a mistake in them.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from jmodels_cli.chat.replies import Syntax
from jmodels_cli.chat.templates import Prompt
from jmodels_cli.engine.device import Device, Settings, isas_up_to
from jmodels_cli.engine.native import PAGE, DefaultFloatMode, Floats
from jmodels_cli.generation.drafters import Draft
from jmodels_cli.generation.embedding import Text
from jmodels_cli.generation.generator import Generator
from jmodels_cli.generation.loaded_model import ModelWeights
from jmodels_cli.generation.phases import Decode, Prefill, Score
from jmodels_cli.generation.prompt_cache import MemoryCache
from jmodels_cli.measure import fixed_tokens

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
    weights: ModelWeights, device: Device, prompt_tokens: int, decode_tokens: int, with_pages: bool
) -> Iterator[Run]:
    """Hashes the logits of each prompt token, and then of each greedy step. `with_pages` adds a
    hash for a prompt that crosses a page, from its last token on, if the context has room."""
    network = weights.network
    with_pages &= PAGED_PROMPT_TOKENS + decode_tokens <= network.ctx_size
    size = network.vocabulary_size
    kind = _Check if "generate" in network.tasks else _PooledCheck
    check = kind(fixed_tokens(prompt_tokens, size), decode_tokens, hashes_prompt=True)
    paged = kind(fixed_tokens(PAGED_PROMPT_TOKENS, size), decode_tokens, hashes_prompt=False)
    for settings in _variations(device.settings):
        with closing(Device(settings, device.memory)) as variant, DefaultFloatMode():
            plain_hash = check.hash(weights, variant)
            paged_hash = paged.hash(weights, variant) if with_pages else None
        yield Run(settings.isa, settings.threads, settings.batch_size, plain_hash, paged_hash)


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

    def hash(self, weights: ModelWeights, device: Device) -> str:
        digest = hashlib.sha256()

        def add(logits: Floats, token: int = 0) -> None:
            digest.update(logits.astype("<f4", copy=False).tobytes())

        program = weights.program(device)
        score = add if self.hashes_prompt else None
        if self.expected is None:
            self.expected = self._generate(Generator(program), score, add)
            return digest.hexdigest()
        generator = Generator(program, MemoryCache(program.graph.cache, device.memory))
        with closing(generator):
            # This prefill fills the cache, and hashes all of the prompt's rows but the last.
            with generator.request(len(self.prompt)) as request:
                Prefill(
                    generator, request, Prompt(self.prompt, Syntax()), generator.prompt_cache
                ).run(score)
            self._generate(generator, None, add)
        return digest.hexdigest()

    def _generate(
        self, generator: Generator, score: Score | None, watch: Callable[[Floats], None]
    ) -> list[int]:
        """Takes the largest logit at each step, and returns the prompt with those tokens."""
        tokens = self.prompt.copy()

        def guess(most: int) -> Draft:
            guesses = (self.expected or [])[len(tokens) :][:most]
            if len(guesses) > 1:  # The last guess is wrong, so that the draft is cut.
                guesses[-1] = 0 if guesses[-1] else 1
            return Draft(guesses)

        # The last token is picked, and never run.
        with generator.request(len(tokens) + self.steps + 1) as request:
            logits = Prefill(
                generator, request, Prompt(self.prompt, Syntax()), generator.prompt_cache
            ).run(score)
            decode = Decode(generator.scheduler, request, tokens, logits)
            while len(tokens) < request.most_tokens:
                logits = decode.next_logits(guess)
                watch(logits)
                tokens.append(int(logits.argmax()))
        return tokens


class _PooledCheck(_Check):
    """The text and its starts share passes as far as the batch size lets them."""

    def hash(self, weights: ModelWeights, device: Device) -> str:
        lengths = [len(self.prompt), *range(1, 1 + min(self.steps, len(self.prompt)))]
        texts = [Text(self.prompt[:length], length // 2) for length in lengths]
        embedder = weights.embedder(device)
        compute = embedder.vectors if "embed" in weights.network.tasks else embedder.scores
        return hashlib.sha256(np.array([*compute(texts)], "<f4").tobytes()).hexdigest()
