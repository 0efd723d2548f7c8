"""GLM-4 and the text of GLM-OCR: partial RoPE, and a norm after each block too."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation, has_axes, picture_axes


def build(network: Network) -> None:
    # For a model that sees, converters permute Q and K so that a head's halves pair.
    sees = has_axes(network)
    axes = picture_axes(network, in_turn=False) if sees else None
    attention = Attention(declared_rotation(network, adjacent=not sees, axes=axes))

    x = network.embed()
    for layer in network.layers:
        y = attention(layer, layer.norm(x, "attn_norm"))
        layer.norm(y, "post_attention_norm", add_to=x)
        y = feed_forward.dense(layer, layer.norm(x, "ffn_norm"), "silu")
        layer.norm(y, "post_ffw_norm", add_to=x)
    network.logits(network.top.norm(x, "output_norm"))
