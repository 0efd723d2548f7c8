"""Picks the next token. Like the logits, a seeded choice is the same on every machine."""

import hashlib
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.softmax import Distribution, cut_nucleus, draw, largest, softmax_weights
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.generation.result import LogProbability, TokenLogProbabilities
from jmodels_cli.options import NUMBERS, Options, checked

PENALTY_WINDOW = 64

Ids = NDArray[np.intp]

# These are the options that a file can recommend, by their keys under `general.sampling`.
RECOMMENDED = {name: name for name in ("temp", "top_k", "top_p", "min_p")} | {
    "penalty_repeat": "repeat_penalty",
    "penalty_present": "presence_penalty",
    "penalty_freq": "frequency_penalty",
}


def recommended_options(metadata: Metadata) -> Options:
    """Returns the sampling options that a file recommends. One that is out of range is left out."""
    keys = metadata.section("general.sampling")
    options: dict[str, Any] = {}
    with suppress(JModelsError):
        options["stop"] = [stop.decode(errors="replace") for stop in keys.strings("stop") if stop]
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

    def pick(
        self, kernels: Any, logits: Floats, history: list[int], among: Ids | None = None
    ) -> int:
        """Returns the token that follows `history`. Ties go to the lowest id. The logits are those
        of the whole vocabulary, or else of the ascending tokens that it must pick `among`."""
        if self.repeat_penalty != 1:
            logits = self._penalized(logits, history, among)
        if self.presence_penalty or self.frequency_penalty or self.logit_bias:
            logits = self._biased(logits, history[self.prompt_length :], among)
        index = (
            int(logits.argmax()) if self.is_greedy else self._draw(kernels, logits, len(history))
        )
        return index if among is None else int(among[index])

    @cached_property
    def is_greedy(self) -> bool:
        return bool(np.float32(self.temp) == 0)

    @cached_property
    def favoured(self) -> list[int]:
        """Their bias may lift these tokens from anywhere."""
        return [token for token, bias in self.logit_bias.items() if bias > 0]

    def _draw(self, kernels: Any, logits: Floats, position: int) -> int:
        best = largest(logits, self.top_k) if 0 < self.top_k < len(logits) else None
        weights = softmax_weights(kernels, logits if best is None else logits[best], self.temp)
        floor = cut_nucleus(weights, self.top_p) if self.top_p < 1 else 0
        # The largest weight is 1, so min-p is a floor too.
        index = draw(weights, max(floor, self.min_p), self._uniform(position))
        return index if best is None else int(best[index])

    def _penalized(self, logits: Floats, history: list[int], among: Ids | None) -> Floats:
        window = np.array(history[-PENALTY_WINDOW:], np.intp)
        recent, _ = _places(window[window >= 0], among)  # A picture's rows are no tokens.
        penalty = np.float32(self.repeat_penalty)
        seen = logits[recent]
        logits = logits.copy()
        logits[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
        return logits

    def _biased(self, logits: Floats, reply: list[int], among: Ids | None) -> Floats:
        logits = logits.copy()
        biased, present = _places(np.array(list(self.logit_bias), np.intp), among)
        logits[biased] += np.array(list(self.logit_bias.values()), np.float32)[present]
        tokens, counts = np.unique(np.array(reply, np.intp), return_counts=True)
        used, present = _places(tokens, among)
        penalties = counts[present] * self.frequency_penalty + self.presence_penalty
        logits[used] -= penalties.astype(np.float32)
        return logits

    def _uniform(self, position: int) -> float:
        """Hashes the seed and the position into [0, 1), so that there is no state to rewind."""
        digest = hashlib.sha256(f"{self.seed} {position}".encode()).digest()
        return (int.from_bytes(digest[:8], "little") >> 11) / (1 << 53)


def _places(tokens: Ids, among: Ids | None) -> tuple[Ids, NDArray[np.bool_] | slice]:
    """Returns where some tokens' logits are, and an index of those tokens that have one."""
    if among is None:
        return tokens, slice(None)
    places = among.searchsorted(tokens).clip(max=len(among) - 1)
    present = among[places] == tokens
    return places[present], present


def log_probabilities(distribution: Distribution, token: int, top: int) -> TokenLogProbabilities:
    """Describes a token and its `top` likeliest alternatives."""

    def entry(token: int) -> LogProbability:
        return {"token_id": token, "logprob": distribution.log_probability(token)}

    return {**entry(token), "top_logprobs": list(map(entry, distribution.likeliest(top)))}
