"""gpt-oss: a sink for each head, a window in every other layer, and experts that have biases."""

from dataclasses import replace

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention, slides
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation


def build(network: Network) -> None:
    whole = Attention(declared_rotation(network), has_sinks=True)
    window = network.keys.integer("attention.sliding_window")
    sliding = replace(whole, rotation=declared_rotation(network, sliding=True), window=window)

    x = network.embed()
    for layer in network.layers:
        attention = sliding if slides(layer, 2) else whole
        attention(layer, layer.norm(x, "attn_norm"), add_to=x)
        y = layer.norm(x, "post_attention_norm")
        feed_forward.experts(layer, y, "clamped_swiglu", add_to=x)
    network.logits(network.top.norm(x, "output_norm"))
