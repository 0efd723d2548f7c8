"""From logits to probabilities, with the same bits on every machine."""

from decimal import Context, Decimal
from typing import Any

import numpy as np

from jmodels_cli.engine.graph import Floats
from jmodels_cli.engine.native import lib, pointer

_DOUBLE_PRECISION = Context(prec=17, rounding="ROUND_HALF_EVEN", traps=[])


def softmax_weights(kernels: Any, logits: Floats, temperature: float = 1) -> Floats:
    """In proportion to the probabilities. The largest is 1."""
    assert logits.dtype == np.float32 and logits.ndim == 1
    weights = np.empty_like(logits)
    source, target = pointer(logits, "float"), pointer(weights, "float")
    lib.jm_softmax_weights(kernels, source, len(logits), logits.max(), temperature, target)
    return weights


class Distribution:
    def __init__(self, kernels: Any, logits: Floats) -> None:
        self.logits = logits
        self._weights = softmax_weights(kernels, logits)
        # A running sum has one order, which NumPy's other sums do not promise.
        self._total = float(self._weights.cumsum(dtype=np.float64)[-1])
        self._log_total = float(logits.max()) + float(Decimal(self._total).ln(_DOUBLE_PRECISION))

    def log_probability(self, token: int) -> float:
        return float(self.logits[token]) - self._log_total

    def divergence_from(self, reference: "Distribution") -> float:
        """KL(reference || self), in nats."""
        terms = reference._weights * (reference.logits - self.logits)
        mean = float(terms.cumsum(dtype=np.float64)[-1]) / reference._total
        return max(0, mean + self._log_total - reference._log_total)
