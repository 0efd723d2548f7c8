"""Llama 2 and 3, Mistral, SmolLM2 and TinyLlama."""

from jmodels_cli.architectures.layers import Network
from jmodels_cli.architectures.rope import declared_rotation


def build(network: Network) -> None:
    # Converters permute the rows of Q and K so that RoPE's pairs are neighbours.
    rotation = declared_rotation(network, adjacent=True)

    x = network.embed()
    for layer in network.layers():
        layer.attention(layer.norm(x, "attn_norm"), rotation, add_to=x)
        layer.feed_forward(layer.norm(x, "ffn_norm"), "silu", add_to=x)
    network.logits(x)
