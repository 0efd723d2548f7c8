"""Qwen2 and 2.5, which have biases on Q, K and V, and Qwen3, which normalizes its heads instead.
For text, Qwen2.5-VL is Qwen2, and Qwen3-VL is Qwen3."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation, has_axes


def build(network: Network) -> None:
    is_qwen3 = network.architecture.startswith("qwen3")
    attention = Attention(declared_rotation(network), normalizes_heads=is_qwen3)
    block = feed_forward.experts if network.architecture.endswith("moe") else feed_forward.dense
    if has_axes(network) or "vl" in network.architecture:
        network.keys.skip("n_deepstack_layers")

    x = network.embed()
    for layer in network.layers:
        attention(layer, layer.norm(x, "attn_norm"), add_to=x)
        block(layer, layer.norm(x, "ffn_norm"), "silu", x)
    network.logits(network.top.norm(x, "output_norm"))
