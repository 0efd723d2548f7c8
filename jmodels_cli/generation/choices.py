"""An answer that is one of several texts, with the probability of each among them.

Masking a token at a time would judge the choices by their first tokens alone. Here each is scored
whole. The arithmetic is `decimal`'s, so the result is the same on every machine.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from decimal import Context, Decimal, localcontext
from typing import Any

import numpy as np

from jmodels_cli.chat.text_grammars import GrammarError, check_size
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.softmax import Distribution
from jmodels_cli.generation.sampling import Sampler
from jmodels_cli.tokenizer import Tokenizer

# It takes tokens that might come next, and yields the logits that would follow each.
Try = Callable[[list[int]], Iterable[Floats]]

_PRECISION = Context(prec=24)


class Choices:
    def __init__(
        self,
        texts: Sequence[str],
        tokenizer: Tokenizer,
        leads_with_space: bool,
        ends: Collection[int],
        room: int,
    ) -> None:
        """One of the `ends` must follow a whole choice. Without any, as after a plain prompt, a
        choice is whole unless a longer one goes on from it. The context has `room` for one."""
        check_size("list of choices", "".join(texts))
        self._size = len(tokenizer.vocabulary)
        self._ends = sorted(ends)
        lead = " " if leads_with_space else ""
        self._tokens = {text: _spelled(tokenizer, lead + text) for text in texts}
        self.longest = max(map(len, self._tokens.values()))
        if self.longest > room:
            raise GrammarError(
                f"a choice has {self.longest} tokens, and the context has room for {room}"
            )
        self.probabilities: dict[str, float] | None = None

    def pick(
        self, kernels: Any, logits: Floats, attempt: Try, sampler: Sampler, history: list[int]
    ) -> list[int]:
        """Returns the tokens of the likeliest choice, or of one that is drawn as a token would be.
        The `logits` follow the `history`."""
        first = Distribution(kernels, logits[: self._size])
        with localcontext(_PRECISION):
            weights = {
                text: self._weight(kernels, first, tokens, attempt)
                for text, tokens in self._tokens.items()
            }
            if not self._ends:
                self._take_off_longer(weights)
            total = sum(weights.values())
            if not total:
                raise GrammarError("the model gives none of the choices any probability")
            shares = {text: weight / total for text, weight in weights.items()}
            scores = [float(share.ln()) for share in shares.values()]
        self.probabilities = {text: float(share) for text, share in shares.items()}

        options = list(self._tokens.values())
        biases = [sum(sampler.logit_bias.get(token, 0) for token in tokens) for tokens in options]
        biased = np.array(scores, np.float32) + np.array(biases, np.float32)
        plain = replace(
            sampler, repeat_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias={}
        )
        return options[plain.pick(kernels, biased, history)]

    def _weight(
        self, kernels: Any, first: Distribution, tokens: list[int], attempt: Try
    ) -> Decimal:
        """Returns the probability of the tokens, and then of an end if there are any."""
        score = Decimal(first.log_probability(tokens[0]))
        rows = attempt(tokens if self._ends else tokens[:-1])
        for at, logits in enumerate(rows, 1):
            distribution = Distribution(kernels, logits[: self._size])
            followers = tokens[at : at + 1] or self._ends
            score += _probability(distribution, followers).ln()
        return score.exp()

    def _take_off_longer(self, weights: dict[str, Decimal]) -> None:
        """Subtracts from each choice the probability of the longer choices that extend it."""
        texts = {tuple(tokens): text for text, tokens in self._tokens.items()}
        whole = dict(weights)
        ancestors: list[tuple[int, ...]] = []
        for tokens in sorted(texts):
            while ancestors and tokens[: len(ancestors[-1])] != ancestors[-1]:
                ancestors.pop()
            if ancestors:
                shorter = texts[ancestors[-1]]
                weights[shorter] = max(Decimal(0), weights[shorter] - whole[texts[tokens]])
            ancestors.append(tokens)


def _probability(distribution: Distribution, tokens: list[int]) -> Decimal:
    terms = (Decimal(distribution.log_probability(token)).exp() for token in tokens)
    return sum(terms, Decimal(0))


def _spelled(tokenizer: Tokenizer, text: str) -> list[int]:
    tokens = tokenizer.encode_fragment(text)
    if b"".join(map(tokenizer.piece, tokens)) != text.encode():
        raise GrammarError(f"the model's tokens cannot spell a choice: {text[:100]!r}")
    return tokens
