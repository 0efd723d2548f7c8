"""Llama 2 and 3, Mistral, Mixtral, SmolLM2 and TinyLlama."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation


def build(network: Network) -> None:
    # Converters permute the rows of Q and K so that RoPE's pairs are neighbours.
    stack(network, Attention(declared_rotation(network, adjacent=True)))


def stack(network: Network, attention: Attention) -> None:
    has_experts = network.keys.integer("expert_count", 0, least=0) > 0

    x = network.embed()
    for layer in network.layers:
        attention(layer, layer.norm(x, "attn_norm"), add_to=x)
        y = layer.norm(x, "ffn_norm")
        if has_experts:
            feed_forward.experts(layer, y, "silu", x, hidden=layer.size("feed_forward_length"))
        else:
            feed_forward.dense(layer, y, "silu", add_to=x)
    network.logits(network.top.norm(x, "output_norm"))
