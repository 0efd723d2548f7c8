"""From logits to probabilities, with the same bits on every machine."""

from decimal import Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.native import CHUNK, Floats, lib, pointer

_DOUBLE_PRECISION = Context(prec=17, rounding="ROUND_HALF_EVEN", traps=[])
# For each of jm_sum_by_size's bins: its smallest weight, and the worth of a significand's last bit.
_BIN_BITS = np.arange(lib.JM_BINS, dtype=np.uint32) << lib.JM_BIN_SHIFT
_BIN_FLOORS = _BIN_BITS.view(np.float32)
_BIN_UNITS = (_BIN_BITS & 0x7F800000).view(np.float32).astype(np.float64) / (1 << 23)


def softmax_weights(kernels: Any, logits: Floats, temperature: float = 1) -> Floats:
    """Returns weights in proportion to the probabilities. The largest is 1."""
    assert logits.dtype == np.float32 and logits.ndim == 1
    weights = np.empty_like(logits)
    source = pointer(logits, "float")
    target = pointer(weights, "float")
    lib.jm_softmax_weights(kernels, source, len(logits), logits.max(), temperature, target)
    return weights


def chunk_bounds(weights: Floats, floor: float = 0) -> NDArray[np.float64]:
    """Returns the total up to the end of each CHUNK of weights, without those below `floor`."""
    sums = np.empty(-(-len(weights) // CHUNK))
    lib.jm_sum_by_chunk(pointer(weights, "float"), len(weights), floor, pointer(sums, "double"))
    return sums.cumsum()  # A running sum has one order, which NumPy's other sums do not promise.


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """Returns the ascending indices of the `count` largest values. Ties go to the lowest."""
    # As many values reach the count-th largest of the columns' maxima, and few more do.
    maxima = values[: len(values) // CHUNK * CHUNK].reshape(CHUNK, len(values) // CHUNK).max(axis=0)
    floor = np.partition(maxima, -count)[-count] if count <= len(maxima) else -np.inf
    candidates = np.flatnonzero(values >= floor)
    values = values[candidates]
    least = np.partition(values, -count)[-count]
    chosen = values > least
    chosen[np.flatnonzero(values == least)[: count - np.count_nonzero(chosen)]] = True
    return np.asarray(candidates[chosen])


def cut_nucleus(weights: Floats, share: float) -> float:
    """Leaves the fewest weights that reach `share` of the total at or above the floor it returns.
    Bins of nearly equal weights find the edge, so only one bin needs sorting."""
    sums = np.zeros(lib.JM_BINS, np.uint64)
    lib.jm_sum_by_size(pointer(weights, "float"), len(weights), pointer(sums, "uint64_t"))
    bounds = (sums * _BIN_UNITS)[::-1].cumsum()
    wanted = share * bounds[-1]
    above = int(bounds.searchsorted(max(wanted, 1)))
    edge = lib.JM_BINS - 1 - above
    members = np.flatnonzero((weights >= _BIN_FLOORS[edge]) & (weights < _BIN_FLOORS[edge + 1]))
    values = weights[members]
    reached = bounds[above - 1] + np.sort(values)[::-1].cumsum(dtype=np.float64)
    kept = largest(values, int(reached[:-1].searchsorted(wanted)) + 1)
    weights[members] = 0
    weights[members[kept]] = values[kept]
    return float(_BIN_FLOORS[edge])


def draw(weights: Floats, floor: float, uniform: float) -> int:
    """Returns the index at which the running sum of the weights passes that share of all."""
    bounds = chunk_bounds(weights, floor)
    target = uniform * bounds[-1]
    chunk = int(bounds.searchsorted(target, side="right"))
    part = weights[chunk * CHUNK : (chunk + 1) * CHUNK]
    kept = np.flatnonzero((part >= np.float32(floor)) & (part > 0))
    reached = (bounds[chunk - 1] if chunk else 0) + part[kept].cumsum(dtype=np.float64)
    return chunk * CHUNK + int(kept[reached[:-1].searchsorted(target, side="right")])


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
        """Returns KL(reference || self), in nats."""
        terms = reference._weights * (reference.logits - self.logits)
        mean = float(terms.cumsum(dtype=np.float64)[-1]) / reference._total
        return max(0, mean + self._log_total - reference._log_total)
