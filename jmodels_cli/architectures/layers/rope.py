"""Rotary position embedding: from a file's keys to a frequency for each pair of dimensions.

Decimal arithmetic is done in integers and correctly rounded, where pow and log differ by libm.
"""

import math
from bisect import bisect_right
from dataclasses import replace
from decimal import Context, Decimal, localcontext
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.architectures.layers.network import MAX_CONTEXT, Network
from jmodels_cli.engine.native import MAX_HEAD
from jmodels_cli.engine.parameters import Rotation
from jmodels_cli.errors import JModelsError, check_number
from jmodels_cli.files.metadata import MAX_FLOAT

TURN = Decimal("6.283185307179586476925286766559005768394")
EXACT = Context(prec=36, rounding="ROUND_HALF_EVEN", traps=[])
SMALLEST_FACTOR = 1e-6


def declared_rotation(
    network: Network,
    adjacent: bool = False,
    sliding: bool = False,
    log_multiplier: float = 0,
    axes: list[int] | None = None,
) -> Rotation:
    """Applies the file's base, scaling and divisors. Unless `adjacent`, a head's halves pair.
    `sliding` layers may have a base of their own."""
    keys = network.keys.section("rope")
    scaling = keys.text("scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn", "longrope"):
        raise JModelsError(f"the model scales RoPE by {scaling!r}, which jmodels cannot do")
    factor = _factor(network)
    base = keys.number("freq_base", 10000, least=1)
    base = keys.number("freq_base_swa", base, least=1) if sliding else base
    magnitude = keys.number("scaling.attn_factor", 1)
    pairs = pair_count(network)
    divisors = _stored_divisors(network, pairs)
    if scaling == "yarn":
        kept = _yarn_shares(network, base, pairs)
        divisors /= kept + (1 - kept) / factor
        growth = 0.1 * yarn_logarithm(network)
        usual = (1 + growth) / (1 + log_multiplier * growth)
        magnitude *= keys.number("scaling.yarn_attn_factor", 0) or usual
    elif scaling != "none":
        divisors *= factor
    return network.graph.rotation(frequencies(base, divisors.tolist()), adjacent, magnitude, axes)


def yarn_logarithm(network: Network) -> float:
    """Returns the logarithm of YaRN's factor, or 0 for a model that has none."""
    if network.keys.text("rope.scaling.type", "linear") != "yarn":
        return 0
    return float(Decimal(max(_factor(network), 1)).ln(EXACT))


def has_axes(network: Network) -> bool:
    """Says whether the pairs are dealt out to a picture's axes. Text has its position on the first
    three, so for text that changes nothing, unless a fourth has any."""
    sections = network.keys.integers("rope.dimension_sections", None, default=0)
    if sections[3:].any():
        raise JModelsError(
            f"jmodels cannot apply the rope.dimension_sections {sections[:8].tolist()}"
        )
    return len(sections) > 1 and bool(sections[:2].all())


def picture_axes(network: Network, in_turn: bool) -> list[int] | None:
    """Deals the pairs out to time, a picture's rows and its columns: in turn, or in runs."""
    sections = network.keys.integers("rope.dimension_sections", None, default=0).tolist()
    if len(sections) < 3 or min(sections) < 0 or not any(sections[:3]):
        return None
    pairs = range(pair_count(network))
    if in_turn:
        return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs]
    ends = list(accumulate(sections[:3]))
    return [bisect_right(ends, pair % ends[-1]) for pair in pairs]


def sliding_rotation(network: Network, pairs: int) -> Rotation:
    """Gemma's sliding layers see so few positions that they are never scaled."""
    keys = network.keys.section("rope")
    table = frequencies(keys.number("freq_base_swa", 10000, least=1), [1] * pairs)
    return network.graph.rotation(table, False, keys.number("scaling.attn_factor", 1))


def pair_count(network: Network, key: str = "dimension_count", head_size: int = 0) -> int:
    size = min(head_size or network.head_size(), MAX_HEAD)
    share = network.keys.number("rope.partial_rotary_factor", 1) or 1  # Ollama's converter has it.
    return network.keys.integer(f"rope.{key}", int(share * size), least=2, most=size) // 2


def frequencies(base: float, divisors: list[float]) -> list[int]:
    """Returns base^(-i / pairs) / divisor[i] radians per position, in 2^-64 turns."""
    with localcontext(EXACT):
        ratio = (-Decimal(base).ln() / len(divisors)).exp()
        frequency = (1 << 64) / TURN
        result = []
        for divisor in divisors:
            result.append(int(frequency / Decimal(divisor)))
            frequency *= ratio
    return result


def original_context(network: Network) -> int:
    key = "rope.scaling.original_context_length"
    return network.keys.integer(key, 0, least=0, most=MAX_CONTEXT) or network.context_length


def _factor(network: Network) -> float:
    keys = network.keys.section("rope")
    factor = keys.number("scaling.factor", 0) or keys.number("scale_linear", 0) or 1
    return check_number("the model's RoPE scaling factor", factor, SMALLEST_FACTOR, MAX_FLOAT)


def _stored_divisors(network: Network, pairs: int) -> NDArray[np.float64]:
    name = "rope_freqs.weight"
    if "rope_factors_long.weight" in network.weights:
        # LongRoPE goes by the context that was asked for, so that no stored key ever turns again.
        network.weights.skip("rope_factors_")
        length = "long" if network.ctx_size > original_context(network) else "short"
        name = f"rope_factors_{length}.weight"
        network.numerics = replace(network.numerics, rope_factors=name)
    elif name not in network.weights:
        return np.ones(pairs)
    divisors = network.weights.floats(name, pairs).astype(np.float64)
    if not (divisors > 0).all():
        raise JModelsError(f"the model's {name} must be positive")
    return divisors


def _yarn_shares(network: Network, base: float, pairs: int) -> NDArray[np.float64]:
    """Says how much of its own frequency each pair keeps: all of it if it turns often within the
    original context, and none if it hardly turns."""
    keys = network.keys.section("rope.scaling")
    context = original_context(network)
    if base == 1:
        raise JModelsError("the model's rope.freq_base is 1, which YaRN cannot scale")

    def pair_that_turns(key: str, default: int) -> Decimal:
        with localcontext(EXACT):
            turns = Decimal(keys.number(key, default, least=1e-6))
            return pairs * (context / (turns * TURN)).ln() / Decimal(base).ln()

    first = float(pair_that_turns("yarn_beta_fast", 32))
    last = float(pair_that_turns("yarn_beta_slow", 1))
    if keys.flag("yarn_truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(0, first)
    last = min(2 * pairs - 1, last)
    ramp: NDArray[np.float64] = (np.arange(pairs) - first) / max(last - first, 0.001)
    return 1 - np.clip(ramp, 0, 1)
