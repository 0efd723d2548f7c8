"""Phi-3, 3.5 and 4: fused projections, LongRoPE, and in some a part of each head left unrotated."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation


def build(network: Network) -> None:
    attention = Attention(declared_rotation(network))

    x = network.embed()
    for layer in network.layers:
        attention(layer, layer.norm(x, "attn_norm"), add_to=x)
        feed_forward.dense(layer, layer.norm(x, "ffn_norm"), "silu", add_to=x)
    network.logits(network.top.norm(x, "output_norm"))
