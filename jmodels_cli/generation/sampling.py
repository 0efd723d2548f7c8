"""Picks the next token. Like the logits, a seeded choice is the same on every machine."""

import hashlib
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.softmax import Distribution, cut_nucleus, draw, largest, softmax_weights
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.generation.result import LogProbability, TokenLogProbabilities
from jmodels_cli.options import NUMBERS, Options, checked

PENALTY_WINDOW = 64


# These are the options that a file can recommend, by their keys under `general.sampling`.
RECOMMENDED = {name: name for name in ("temp", "top_k", "top_p", "min_p")} | {
    "penalty_repeat": "repeat_penalty"
}


def recommended_options(metadata: Metadata) -> Options:
    """Returns the sampling options that a file recommends. One that is out of range is left out."""
    keys, options = metadata.section("general.sampling"), {}
    for key, name in RECOMMENDED.items():
        with suppress(JModelsError):
            # A file holds float32, and a seed should give what it gives with the value as typed.
            value = float(f"{keys.number(key):.7g}")
            options[name] = checked(name, NUMBERS[name].kind(value))
    return cast(Options, options)


@dataclass(frozen=True)
class Sampler:
    """The penalties and the bias come first, then top-k, temperature, top-p and min-p."""

    temp: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = 1
    seed: int = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    prompt_length: int = 0  # OpenAI's two penalties count only the tokens after these.

    @staticmethod
    def of(options: Options, prompt_length: int) -> "Sampler":
        given = {k: v for k, v in options.items() if k in Sampler.__dataclass_fields__}
        seed = secrets.randbits(32) if options["seed"] is None else options["seed"]
        settings: dict[str, Any] = given | {"seed": seed, "prompt_length": prompt_length}
        return Sampler(**settings)

    def pick(self, kernels: Any, logits: Floats, history: list[int]) -> int:
        """Returns the token that follows `history`. Ties go to the lowest id."""
        if self.repeat_penalty != 1:
            logits = self._penalized(logits, history)
        if self.presence_penalty or self.frequency_penalty or self.logit_bias:
            logits = self._biased(logits, history[self.prompt_length :])
        if np.float32(self.temp) == 0:
            return int(logits.argmax())

        tokens = largest(logits, self.top_k) if 0 < self.top_k < len(logits) else None
        weights = softmax_weights(kernels, logits if tokens is None else logits[tokens], self.temp)
        floor = cut_nucleus(weights, self.top_p) if self.top_p < 1 else 0
        # The largest weight is 1, so min-p is a floor too.
        index = draw(weights, max(floor, self.min_p), self._uniform(len(history)))
        return index if tokens is None else int(tokens[index])

    def _penalized(self, logits: Floats, history: list[int]) -> Floats:
        recent, penalty = history[-PENALTY_WINDOW:], np.float32(self.repeat_penalty)
        logits, seen = logits.copy(), logits[recent]
        logits[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
        return logits

    def _biased(self, logits: Floats, reply: list[int]) -> Floats:
        logits = logits.copy()
        logits[list(self.logit_bias)] += np.array(list(self.logit_bias.values()), np.float32)
        used, counts = np.unique(np.array(reply, np.int64), return_counts=True)
        logits[used] -= (counts * self.frequency_penalty + self.presence_penalty).astype(np.float32)
        return logits

    def _uniform(self, position: int) -> float:
        """Hashes the seed and the position into [0, 1), so that there is no state to rewind."""
        digest = hashlib.sha256(f"{self.seed} {position}".encode()).digest()
        return (int.from_bytes(digest[:8], "little") >> 11) / (1 << 53)


def log_probabilities(distribution: Distribution, token: int, top: int) -> TokenLogProbabilities:
    """Describes a token and its `top` likeliest alternatives."""

    def entry(token: int) -> LogProbability:
        return {"token_id": token, "logprob": distribution.log_probability(token)}

    return {**entry(token), "top_logprobs": list(map(entry, distribution.likeliest(top)))}
