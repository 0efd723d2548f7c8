"""Picks the next token. Like the logits, a seeded choice is the same on every machine."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.softmax import Distribution, cut_nucleus, draw, largest, softmax_weights
from jmodels_cli.generation.result import LogProbability, TokenLogProbabilities
from jmodels_cli.options import Options

PENALTY_WINDOW = 64


@dataclass(frozen=True)
class Sampler:
    """The penalty comes first, then top-k, temperature, top-p and min-p."""

    temp: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = 1
    seed: int = 0

    @staticmethod
    def of(options: Options) -> "Sampler":
        seed = secrets.randbits(32) if options["seed"] is None else options["seed"]
        limits = options["top_k"], options["top_p"], options["min_p"]
        return Sampler(options["temp"], *limits, options["repeat_penalty"], seed)

    def pick(self, kernels: Any, logits: Floats, history: list[int]) -> int:
        """Returns the token that follows `history`. Ties go to the lowest id."""
        if self.repeat_penalty != 1:
            logits = self._penalized(logits, history)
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

    def _uniform(self, position: int) -> float:
        """Hashes the seed and the position into [0, 1), so that there is no state to rewind."""
        digest = hashlib.sha256(f"{self.seed} {position}".encode()).digest()
        return (int.from_bytes(digest[:8], "little") >> 11) / (1 << 53)


def log_probabilities(distribution: Distribution, token: int, top: int) -> TokenLogProbabilities:
    """Describes a token and its `top` likeliest alternatives."""

    def entry(token: int) -> LogProbability:
        return {"token_id": token, "logprob": distribution.log_probability(token)}

    return {**entry(token), "top_logprobs": list(map(entry, distribution.likeliest(top)))}
