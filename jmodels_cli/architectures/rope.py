"""Rotary position embedding: from a file's keys to a frequency for each pair of dimensions."""

from decimal import Context, Decimal, localcontext

import numpy as np

from jmodels_cli.architectures.layers import Network
from jmodels_cli.engine.graph import Rotation
from jmodels_cli.errors import JModelsError

TURN = Decimal("6.283185307179586476925286766559005768394")


def declared_rotation(network: Network, adjacent: bool) -> Rotation:
    """With the file's base, linear scaling and `rope_freqs`."""
    keys = network.keys.section("rope")
    scaling = keys.text("scaling.type", "linear")
    if scaling not in ("linear", "none"):
        raise JModelsError(f"the model scales RoPE by {scaling!r}, which jmodels cannot do")
    if keys.number("scaling.attn_factor", 1) != 1:
        raise JModelsError("the model sets rope.scaling.attn_factor, which jmodels cannot apply")
    factor = keys.number("scaling.factor", 0) or keys.number("scale_linear", 0) or 1
    pairs = _pair_count(network)
    divisors = np.full(pairs, factor if scaling == "linear" else 1, np.float64)
    if "rope_freqs.weight" in network.weights:
        divisors *= network.weights.vector("rope_freqs.weight", pairs)[:pairs]
    if not (np.isfinite(divisors) & (divisors > 0)).all():
        raise JModelsError("the model's rope_freqs.weight must be positive and finite")
    base = keys.number("freq_base", 10000, least=1)
    return network.graph.rotation(frequencies(base, divisors.tolist()), adjacent)


def plain_rotation(network: Network, base: float, adjacent: bool) -> Rotation:
    return network.graph.rotation(frequencies(base, [1] * _pair_count(network)), adjacent)


def frequencies(base: float, divisors: list[float]) -> list[int]:
    """base^(-i / pairs) / divisor[i] radians per position, in 2^-64 turns.

    Decimal arithmetic is done in integers and correctly rounded, where pow differs by libm.
    """
    with localcontext(Context(prec=36, rounding="ROUND_HALF_EVEN", traps=[])):
        ratio = (-Decimal(base).ln() / len(divisors)).exp()
        frequency, result = (1 << 64) / TURN, []
        for divisor in divisors:
            result.append(int(frequency / Decimal(divisor)))
            frequency *= ratio
    return result


def _pair_count(network: Network) -> int:
    size = network.heads.key_size
    return network.keys.integer("rope.dimension_count", size, least=2, most=size) // 2
