"""Qwen3.5 and 3.6: three layers of Gated DeltaNet to each one of gated attention."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Layer, Network
from jmodels_cli.architectures.layers.rope import declared_rotation, pair_count
from jmodels_cli.engine.graph import DeltaHeads
from jmodels_cli.engine.ops import Projection, Value
from jmodels_cli.errors import JModelsError


def build(network: Network) -> None:
    _check_axes(network)
    attention = Attention(declared_rotation(network), normalizes_heads=True, gated=True)

    x = network.embed()
    for layer in network.layers:
        mix = _delta_net if _is_recurrent(layer) else attention
        mix(layer, layer.norm(x, "attn_norm"), x)
        y = layer.norm(x, "post_attention_norm")
        if network.architecture == "qwen35moe":
            feed_forward.experts(layer, y, "silu", add_to=x, shared_expert=True)
        else:
            feed_forward.dense(layer, y, "silu", add_to=x)
    network.logits(network.top.norm(x, "output_norm"))


def _is_recurrent(layer: Layer) -> bool:
    interval = layer.network.keys.integer("full_attention_interval", 4)
    return bool(layer.size("attention.recurrent_layers", (layer.index + 1) % interval, least=0))


def _delta_net(layer: Layer, x: Value, add_to: Value) -> Value:
    graph, keys = layer.graph, layer.network.keys.section("ssm")
    heads = DeltaHeads(*map(keys.integer, ("group_count", "time_step_rank", "state_size")))
    count = heads.value_heads
    steps = layer.weights.matrix(f"{layer.prefix}ssm_alpha.weight", count, x.width)
    y, *controls = graph.matmul(
        x,
        layer.linear("attn_qkv", heads.channels, x.width),
        layer.linear("attn_gate", count * heads.size, x.width),
        Projection(steps, layer.vector("ssm_dt.bias", count)),
        layer.linear("ssm_beta", count, x.width),
        label="ssm_in",
    )
    kernels = layer.floats("ssm_conv1d.weight", heads.channels, keys.integer("conv_kernel"))
    y = graph.convolve(y, kernels, "silu")
    log_decays, norm = layer.vector("ssm_a", count), layer.vector("ssm_norm.weight", heads.size)
    y = graph.delta(heads, [y, *controls], log_decays, norm, layer.network.epsilon)
    return layer.project(y, "ssm_out", add_to)


def _check_axes(network: Network) -> None:
    """Pairs are dealt in turn to an image's three axes, on each of which text has its position. Any
    pair that none of them takes would stand still."""
    sections = network.keys.integers("rope.dimension_sections", None).tolist()
    cycle = sum(sections)
    if (
        len(sections) < 3
        or cycle < 1
        or any(
            pair % cycle // 3 >= sections[pair % cycle % 3] for pair in range(pair_count(network))
        )
    ):
        raise JModelsError(f"jmodels cannot apply the rope.dimension_sections {sections[:8]}")
