"""Feed-forward blocks: one, or a mixture of experts. The squared ReLU's never has a gate."""

from dataclasses import dataclass, replace

import numpy as np

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.engine.native import MAX_EXPERTS, padded
from jmodels_cli.engine.ops import Activation, Projection, Value
from jmodels_cli.engine.parameters import Experts
from jmodels_cli.errors import check_integer


@dataclass(frozen=True)
class Router:
    """It weighs experts by the softmax of their scores, or by their sigmoids, and then chooses by
    those plus a bias."""

    sigmoid: bool = False
    normalizes: bool = True  # The chosen weights add up to 1, before the scale.
    scale: float = 1
    least_total: float = Experts.least_total


SOFTMAX = Router()


def dense(
    layer: Layer, x: Value, activation: Activation, add_to: Value | None = None, gated: bool = True
) -> Value:
    return _block(layer, x, activation, layer.size("feed_forward_length"), "", add_to, gated)


def shared_expert(
    layer: Layer, x: Value, activation: Activation, add_to: Value | None = None, hidden: int = 0
) -> Value:
    """The expert that every token goes through."""
    hidden = hidden or layer.size("expert_shared_feed_forward_length", 0, least=0)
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
    router: Router = SOFTMAX,
    gated: bool = True,
    caps: tuple[float, float] = (0, 0),
) -> Value:
    graph = layer.graph
    count = layer.network.keys.integer("expert_count", most=MAX_EXPERTS)
    used = check_integer("expert_used_count", layer.size("expert_used_count"), 1, count)
    hidden = hidden or layer.size("expert_feed_forward_length", 0, least=0)
    hidden = hidden or layer.size("feed_forward_length") // used
    gate, up = _first_linears(layer, activation, hidden, x.width, "_exps", gated, (count,))
    down = layer.linear("ffn_down_exps", x.width, hidden, stack=(count,))

    # Every factor that applies to an expert's whole result joins its weight in the mixture.
    factor = router.scale * (layer.network.residual_scale if add_to else 1)
    scales = np.full(count, factor, np.float32)
    if down.scales is not None and down.bias is None and not down.low_rank:
        scales = scales * down.scales
        down = replace(down, scales=None)
    biases = None
    if router.sigmoid:
        biases = layer.optional_vector("exp_probs_b.bias", count)
        biases = np.zeros(padded(count), np.float32) if biases is None else biases
    routing = biases, not router.normalizes, router.least_total
    chosen = Experts(gate, up, down, activation, used, scales, *routing, caps)

    routed = router_input or x
    scoring = layer.linear("ffn_gate_inp", count, routed.width)
    [scores] = graph.matmul(routed, scoring, label="ffn_gate_inp")
    shared = None
    if gated_shared_expert:
        result = shared_expert(layer, x, activation)
        share = layer.linear("ffn_gate_inp_shexp", 1, x.width)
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
    gate, up = _first_linears(layer, activation, hidden, x.width, suffix, gated)
    if gate:
        y = layer.graph.gated(x, gate, up, activation)
    else:
        [y] = layer.graph.matmul(x, up, activation=activation, label="ffn_up")
    return layer.project(y, f"ffn_down{suffix}", add_to)


def _first_linears(
    layer: Layer,
    activation: Activation,
    hidden: int,
    width: int,
    suffix: str,
    gated: bool,
    stack: tuple[int, ...] = (),
) -> tuple[Projection | None, Projection]:
    """Returns a block's gate, if it has one, and its up projection."""
    if activation == "squared_relu" or not gated:
        return None, layer.linear(f"ffn_up{suffix}", hidden, width, stack=stack)
    gate, up = layer.linears({f"ffn_gate{suffix}": hidden, f"ffn_up{suffix}": hidden}, width, stack)
    return gate, up
