"""Feed-forward blocks: one, or a mixture of experts. The squared ReLU's never has a gate."""

from dataclasses import dataclass, replace

import numpy as np

from jmodels_cli.architectures.layers.network import Layer
from jmodels_cli.engine.graph import Experts
from jmodels_cli.engine.native import MAX_EXPERTS
from jmodels_cli.engine.ops import Activation, Projection, Value
from jmodels_cli.errors import check_integer


@dataclass(frozen=True)
class SigmoidRouter:
    """It weighs experts by the sigmoids of their scores, and chooses by those plus a bias."""

    normalizes: bool = True
    scale: float = 1


def dense(
    layer: Layer,
    x: Value,
    activation: Activation,
    add_to: Value | None = None,
    fused: bool = False,
    gated: bool = True,
) -> Value:
    """A `fused` tensor has the gate in its first half."""
    hidden = layer.size("feed_forward_length")
    if fused:
        gate, up = layer.fused_linears("ffn_up", [hidden, hidden], x.width)
        return layer.project(layer.graph.gated(x, gate, up, activation), "ffn_down", add_to)
    return _block(layer, x, activation, hidden, "", add_to, gated)


def shared_expert(
    layer: Layer, x: Value, activation: Activation, add_to: Value | None = None
) -> Value:
    """The expert that every token goes through."""
    hidden = layer.size("expert_shared_feed_forward_length", 0, least=0)
    hidden = hidden or layer.size("feed_forward_length")
    return _block(layer, x, activation, hidden, "_shexp", add_to)


def experts(
    layer: Layer,
    x: Value,
    activation: Activation,
    add_to: Value | None = None,
    hidden: int | None = None,
    router_input: Value | None = None,
    gated_shared_expert: bool = False,
    sigmoid: SigmoidRouter | None = None,
) -> Value:
    graph, count = layer.graph, layer.network.keys.integer("expert_count", most=MAX_EXPERTS)
    used = check_integer("expert_used_count", layer.size("expert_used_count"), 1, count)
    hidden = hidden or layer.size("expert_feed_forward_length", 0, least=0)
    hidden = hidden or layer.size("feed_forward_length") // used
    gate, up = _first_stacks(layer, count, hidden, x.width, activation)
    down = layer.linear("ffn_down_exps", x.width, hidden, stack=(count,))

    # Every factor that applies to an expert's whole result joins its weight in the mixture.
    factor = (sigmoid.scale if sigmoid else 1) * (layer.network.residual_scale if add_to else 1)
    scales = np.full(count, factor, np.float32)
    if down.scales is not None and down.bias is None and not down.low_rank:
        scales, down = scales * down.scales, replace(down, scales=None)
    chosen = Experts(gate, up, down, activation, used, scales)
    if sigmoid:
        biases = layer.vector("exp_probs_b.bias", count)
        chosen = replace(chosen, biases=biases, unnormalized=not sigmoid.normalizes)

    routed = router_input or x
    router = layer.linear("ffn_gate_inp", count, routed.width)
    [scores] = graph.matmul(routed, router, label="ffn_gate_inp")
    shared = None
    if gated_shared_expert:
        result, share = (
            shared_expert(layer, x, activation),
            layer.linear("ffn_gate_inp_shexp", 1, x.width),
        )
        shared = result, graph.matmul(x, share, label="ffn_gate_inp")[0]
    return graph.mixture(x, scores, chosen, shared, add_to)


def _block(
    layer: Layer,
    x: Value,
    activation: Activation,
    hidden: int,
    suffix: str,
    add_to: Value | None,
    gated: bool = True,
) -> Value:
    if activation == "squared_relu" or not gated:
        up = layer.linear(f"ffn_up{suffix}", hidden, x.width)
        [y] = layer.graph.matmul(x, up, activation=activation, label="ffn_up")
    else:
        gate, up = (layer.linear(f"ffn_{name}{suffix}", hidden, x.width) for name in ("gate", "up"))
        y = layer.graph.gated(x, gate, up, activation)
    return layer.project(y, f"ffn_down{suffix}", add_to)


def _first_stacks(
    layer: Layer, count: int, hidden: int, width: int, activation: Activation
) -> tuple[Projection | None, Projection]:
    """Returns the experts' gates, if they have any, and their up projections."""
    if activation == "squared_relu":
        return None, layer.linear("ffn_up_exps", hidden, width, stack=(count,))
    if "ffn_gate_up_exps.weight" in layer:
        halves = range(hidden), range(hidden, 2 * hidden)
        gate, up = (
            layer.linear("ffn_gate_up_exps", 2 * hidden, width, h, (count,)) for h in halves
        )
    else:
        names = "ffn_gate_exps", "ffn_up_exps"
        gate, up = (layer.linear(name, hidden, width, stack=(count,)) for name in names)
    return gate, up
