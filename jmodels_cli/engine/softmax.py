"""From logits to probabilities, with the same bits on every machine."""

from decimal import Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.graph import Floats
from jmodels_cli.engine.native import CHUNK, lib, pointer

_DOUBLE_PRECISION = Context(prec=17, rounding="ROUND_HALF_EVEN", traps=[])


def softmax_weights(kernels: Any, logits: Floats, temperature: float = 1) -> Floats:
    """In proportion to the probabilities. The largest is 1."""
    assert logits.dtype == np.float32 and logits.ndim == 1
    weights = np.empty_like(logits)
    source, target = pointer(logits, "float"), pointer(weights, "float")
    lib.jm_softmax_weights(kernels, source, len(logits), logits.max(), temperature, target)
    return weights


def chunk_bounds(weights: Floats, floor: float = 0) -> NDArray[np.float64]:
    """The total up to the end of each CHUNK of weights, without those below `floor`."""
    sums = np.empty(-(-len(weights) // CHUNK))
    lib.jm_sum_by_chunk(pointer(weights, "float"), len(weights), floor, pointer(sums, "double"))
    return sums.cumsum()  # a running sum has one order, which NumPy's other sums do not promise


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, in ascending order. Ties go to the lowest."""
    # As many values reach the count-th largest of the columns' maxima, and few more do.
    maxima = values[: len(values) // CHUNK * CHUNK].reshape(CHUNK, len(values) // CHUNK).max(axis=0)
    floor = np.partition(maxima, -count)[-count] if count <= len(maxima) else -np.inf
    candidates = np.flatnonzero(values >= floor)
    values = values[candidates]
    least = np.partition(values, -count)[-count]
    chosen = values > least
    chosen[np.flatnonzero(values == least)[: count - np.count_nonzero(chosen)]] = True
    return np.asarray(candidates[chosen])


class Distribution:
    def __init__(self, kernels: Any, logits: Floats) -> None:
        self.logits = logits
        self._weights = softmax_weights(kernels, logits)
        self._total = float(chunk_bounds(self._weights)[-1])
        self._log_total = float(logits.max()) + float(Decimal(self._total).ln(_DOUBLE_PRECISION))

    def log_probability(self, token: int) -> float:
        return float(self.logits[token]) - self._log_total

    def likeliest(self, count: int) -> list[int]:
        tokens = largest(self.logits, min(count, len(self.logits))).tolist() if count else []
        return sorted(tokens, key=lambda token: -self.logits[token])

    def divergence_from(self, reference: "Distribution") -> float:
        """KL(reference || self), in nats."""
        terms = reference._weights * (reference.logits - self.logits)
        mean = float(terms.cumsum(dtype=np.float64)[-1]) / reference._total
        return max(0, mean + self._log_total - reference._log_total)
