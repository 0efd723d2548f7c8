"""Gated feed-forward blocks: one, or a mixture of experts."""

from jmodels_cli.architectures.layers.network import Layer
from jmodels_cli.engine.graph import Experts
from jmodels_cli.engine.native import MAX_EXPERTS
from jmodels_cli.engine.ops import Activation, Value
from jmodels_cli.errors import check_integer


def dense(
    layer: Layer,
    x: Value,
    activation: Activation,
    add_to: Value | None = None,
    fused: bool = False,
) -> Value:
    """A `fused` tensor has the gate in its first half."""
    hidden = layer.size("feed_forward_length")
    if fused:
        gate, up = layer.fused_linears("ffn_up", [hidden, hidden], x.width)
    else:
        gate, up = (layer.linear(name, hidden, x.width) for name in ("ffn_gate", "ffn_up"))
    return layer.project(layer.graph.gated(x, gate, up, activation), "ffn_down", add_to)


def experts(
    layer: Layer,
    x: Value,
    activation: Activation,
    add_to: Value | None = None,
    hidden: int | None = None,
    router_input: Value | None = None,
    shared_expert: bool = False,
) -> Value:
    count = layer.network.keys.integer("expert_count", most=MAX_EXPERTS)
    used = check_integer("expert_used_count", layer.size("expert_used_count"), 1, count)
    hidden = hidden or layer.size("expert_feed_forward_length", 0, least=0)
    hidden = hidden or layer.size("feed_forward_length") // used
    weights, prefix = layer.weights, f"{layer.prefix}ffn_"

    if "ffn_gate_up_exps.weight" in layer:
        gate, up = (
            weights.matrix(f"{prefix}gate_up_exps.weight", count, 2 * hidden, x.width, part=half)
            for half in (range(hidden), range(hidden, 2 * hidden))
        )
    else:
        gate, up = (
            weights.matrix(f"{prefix}{name}_exps.weight", count, hidden, x.width)
            for name in ("gate", "up")
        )
    down = weights.matrix(f"{prefix}down_exps.weight", count, x.width, hidden)
    scales = layer.optional_vector("ffn_down_exps.scale", count)

    router = layer.linear("ffn_gate_inp", count, x.width)
    [scores] = layer.graph.matmul(router_input or x, router, label="ffn_gate_inp")
    shared = _shared_expert(layer, x, activation) if shared_expert else None
    chosen = Experts(gate, up, down, activation, used, scales)
    return layer.graph.mixture(x, scores, chosen, shared, add_to)


def _shared_expert(layer: Layer, x: Value, activation: Activation) -> tuple[Value, Value]:
    hidden = layer.size("expert_shared_feed_forward_length", 0, least=0)
    hidden = hidden or layer.size("feed_forward_length")
    gate, up = (layer.linear(f"ffn_{name}_shexp", hidden, x.width) for name in ("gate", "up"))
    result = layer.project(layer.graph.gated(x, gate, up, activation), "ffn_down_shexp")
    share = layer.linear("ffn_gate_inp_shexp", 1, x.width)
    return result, layer.graph.matmul(x, share, label="ffn_gate_inp")[0]
