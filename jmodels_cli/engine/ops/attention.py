"""Rotation and attention."""

from dataclasses import dataclass

import numpy as np

from jmodels_cli.engine.graph import Floats, Graph, Op, Value, as_floats
from jmodels_cli.engine.kv_cache import LayerCache
from jmodels_cli.engine.native import padded


@dataclass(frozen=True)
class Rotation:
    angles: Value
    rotated: int
    adjacent: bool


@dataclass(frozen=True)
class Norms:
    """Weights that normalize each head. Values are normalized without any."""

    query: Floats | None = None
    key: Floats | None = None
    values: bool = False
    epsilon: float = 0


def rotation(
    graph: Graph, frequencies: list[int], adjacent: bool, magnitude: float = 1
) -> Rotation:
    """`frequencies` has one for each pair of dimensions, in 2^-64 turns per position."""
    forward = np.array([frequency % (1 << 64) for frequency in frequencies], np.uint64)
    signed = np.stack([-forward, forward], axis=int(adjacent)).ravel()
    table = np.zeros(padded(len(signed)), np.uint64)
    table[: len(signed)] = signed
    angles = Value(2 * len(table), floats=True)
    graph.ops.append(Op("angles", {"frequencies": table, "out": angles, "magnitude": magnitude}))
    return Rotation(angles, len(signed), adjacent)


def attend(
    graph: Graph,
    cache: LayerCache,
    projections: list[Value],
    rotation: Rotation | None,
    scale: float,
    norms: Norms,
) -> Value:
    """`projections` are the queries, and then the keys and values unless the cache has them."""
    widths = {
        "queries": cache.heads * cache.key_size,
        "keys": cache.kv_heads * cache.key_size,
        "values": cache.kv_heads * cache.value_size,
    }
    inputs = dict(zip(widths, map(as_floats, projections), strict=False))
    assert len(inputs) in (1, 3) and all(inputs[name].width == widths[name] for name in inputs)
    assert rotation is None or rotation.rotated <= cache.key_size
    assert all(n is None or len(n) == padded(cache.key_size) for n in (norms.query, norms.key))
    preparation = {
        "query_norm": norms.query,
        "key_norm": norms.key,
        "normalize_values": norms.values,
        "epsilon": norms.epsilon,
        "scale": scale,
        **(vars(rotation) if rotation else {}),
    }
    graph.cache.partial_floats = max(graph.cache.partial_floats, cache.partial_floats)
    out = Value(cache.heads * cache.value_size, floats=True)
    mixing = {"cache": cache, "queries": inputs["queries"], "out": out}
    graph.ops += [
        Op("heads", {"cache": cache, **inputs, **preparation}, remembers="keys" in inputs),
        Op("attend", mixing),
        Op("merge", mixing),
    ]
    return out
