"""A mixture of experts: choosing some for each row, running those, and adding them up."""

from dataclasses import dataclass

from jmodels_cli.engine.graph import (
    Activation,
    Floats,
    Graph,
    Linear,
    Op,
    Routes,
    Value,
    as_floats,
    target,
)
from jmodels_cli.engine.matrix import Matrix
from jmodels_cli.engine.native import lib


@dataclass(frozen=True)
class Experts:
    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation
    used: int  # for each row
    scales: Floats | None = None  # of each expert's result


def mixture(
    graph: Graph,
    x: Value,
    scores: Value,
    experts: Experts,
    shared: tuple[Value, Value] | None = None,
    add_to: Value | None = None,
) -> Value:
    """`shared` is the result of an expert that every row uses, and its gate before the sigmoid."""
    assert 0 < experts.used <= scores.width <= lib.JM_MAX_EXPERTS
    assert {matrix.stack for matrix in (experts.gate, experts.up, experts.down)} == {scores.width}
    assert experts.scales is None or len(experts.scales) >= scores.width
    routes, slots = Routes(experts.used), Value(x.width, copies=experts.used)
    choice = {"scores": as_floats(scores), "scales": experts.scales, "used": experts.used}
    graph.ops += [
        Op("route", {**choice, "routes": routes}),
        Op("scatter", {"in": x, "out": slots, "routes": routes}),
    ]
    gate, up, down = map(Linear, (experts.gate, experts.up, experts.down))
    hidden = graph.gated(slots, gate, up, experts.activation, "ffn_gate_up_exps", routes)
    [results] = graph.matmul(hidden, down, label="ffn_down_exps", routes=routes)
    x.floats |= slots.floats
    x.blocks |= slots.blocks

    out = as_floats(target(results.width, add_to))
    fields = {"in": as_floats(results), "out": out, "accumulate": add_to is not None}
    if shared:
        assert shared[0].width == out.width
        fields |= {"shared": as_floats(shared[0]), "shared_gate": as_floats(shared[1])}
    graph.ops.append(Op("mix", {**fields, "routes": routes}))
    return out
