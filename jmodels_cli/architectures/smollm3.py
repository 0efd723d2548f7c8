"""SmolLM3: Llama, with no rotation in every fourth layer."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation


def build(network: Network) -> None:
    rotation = declared_rotation(network, adjacent=True)

    x = network.embed()
    for layer in network.layers:
        attention = Attention(rotation, rotates=(layer.index + 1) % 4 > 0)
        attention(layer, layer.norm(x, "attn_norm"), add_to=x)
        feed_forward.dense(layer, layer.norm(x, "ffn_norm"), "silu", add_to=x)
    network.logits(network.top.norm(x, "output_norm"))
