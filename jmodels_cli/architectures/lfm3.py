"""LFM3: LFM2 with windowed layers, a gate on each head, and in some a norm after each block."""

from dataclasses import replace

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation, pair_count, sliding_rotation
from jmodels_cli.architectures.lfm2 import convolution


def build(network: Network) -> None:
    keys = network.keys.section("attention")
    network.weights.shape("rope_freqs.weight")  # Without it, pairs that must stay put would turn.
    whole = Attention(declared_rotation(network), normalizes_heads=True, gate="by_head")
    rotation = sliding_rotation(network, pair_count(network))
    sliding = replace(whole, rotation=rotation, window=keys.integer("sliding_window"))
    pattern = keys.integers("sliding_window_pattern", network.block_count)

    x = network.embed()
    for layer in network.layers:
        attention = sliding if pattern[layer.index] else whole
        mix = attention if layer.size("attention.head_count_kv", least=0) else convolution
        if "post_attention_norm.weight" in layer:
            layer.norm(mix(layer, layer.norm(x, "attn_norm")), "post_attention_norm", add_to=x)
            y = feed_forward.dense(layer, layer.norm(x, "ffn_norm"), "silu")
            layer.norm(y, "post_ffw_norm", add_to=x)
        else:
            mix(layer, layer.norm(x, "attn_norm"), x)
            feed_forward.dense(layer, layer.norm(x, "ffn_norm"), "silu", add_to=x)
    network.logits(network.top.norm(x, "output_norm"))
