"""Operations that carry a state of fixed size from token to token."""

from dataclasses import dataclass

import numpy as np

from jmodels_cli.engine.graph import Activation, Floats, Graph, Op, Value, as_floats
from jmodels_cli.engine.native import STRIP, lib, padded
from jmodels_cli.errors import JModelsError


@dataclass(frozen=True)
class DeltaHeads:
    key_heads: int
    value_heads: int
    size: int

    def __post_init__(self) -> None:
        if self.size % STRIP or self.size > lib.JM_MAX_HEAD:
            raise JModelsError(
                f"a DeltaNet head has {self.size} dimensions, "
                f"and jmodels needs a multiple of {STRIP} up to {lib.JM_MAX_HEAD}"
            )

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return (2 * self.key_heads + self.value_heads) * self.size


def convolve(graph: Graph, x: Value, kernels: Floats, activation: Activation) -> Value:
    """`kernels` has a row for each channel, which ends with the weight of the present token."""
    channels, taps = kernels.shape
    assert channels == x.width
    weights = np.zeros((taps, padded(channels)), np.float32)
    weights[:, :channels] = kernels.T
    out = Value(channels)
    state = graph.cache.add_state(weights[1:].size)
    fields = {"in": as_floats(x), "out": out, "weights": weights, "taps": taps, "state": state}
    graph.ops.append(Op("convolve", {**fields, "activation": activation}, remembers=True))
    return out


def delta(
    graph: Graph,
    heads: DeltaHeads,
    projections: list[Value],
    log_decays: Floats,
    norm: Floats,
    epsilon: float,
) -> Value:
    """`projections` are jm_delta's `in`, `gate`, `steps` and `rates`."""
    count, size = heads.value_heads, heads.size
    assert [x.width for x in projections] == [heads.channels, count * size, count, count]
    assert len(log_decays) >= count and len(norm) == size
    out = Value(count * size)
    fields = {
        **dict(zip(("in", "gate", "steps", "rates"), map(as_floats, projections), strict=True)),
        **vars(heads),
        "out": out,
        "log_decays": log_decays,
        "norm": norm,
        "epsilon": epsilon,
        "state": graph.cache.add_state(count * size * size),
    }
    graph.ops.append(Op("delta", fields, remembers=True))
    return out
