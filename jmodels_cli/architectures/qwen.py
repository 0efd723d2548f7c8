"""Qwen2 and 2.5, which have biases on Q, K and V, and Qwen3, which normalizes its heads instead.
Qwen2.5-VL and Qwen3-VL rotate by three axes, and the latter's first layers each add a further
vector to a picture's rows, which is called DeepStack."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation, has_axes, picture_axes


def build(network: Network) -> None:
    is_qwen3 = network.architecture.startswith("qwen3")
    sees = has_axes(network) or "vl" in network.architecture
    axes = picture_axes(network, in_turn=is_qwen3) if sees else None
    attention = Attention(declared_rotation(network, axes=axes), normalizes_heads=is_qwen3)
    block = feed_forward.experts if network.architecture.endswith("moe") else feed_forward.dense
    deep_layers = network.keys.integer("n_deepstack_layers", 0, least=0) if sees else 0

    x = network.embed()
    for layer in network.layers:
        attention(layer, layer.norm(x, "attn_norm"), add_to=x)
        block(layer, layer.norm(x, "ffn_norm"), "silu", x)
        if layer.index < deep_layers:
            network.graph.insert(x)
    network.logits(network.top.norm(x, "output_norm"))
