"""Muse Glimmer: RoPE in the windowed layers alone, gated attention, and a norm after each block."""

from dataclasses import replace

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention, slides
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation

POST_NORM_EPSILON = 1e-8  # No key gives it.


def build(network: Network) -> None:
    keys = network.keys
    rotation = declared_rotation(network, adjacent=True, sliding=True)
    window = keys.integer("attention.sliding_window")
    sliding = Attention(rotation, window, normalizes_heads=True, gate="by_channel")
    whole = replace(sliding, window=0, rotates=False)

    x = network.top.bare_norm(network.embed())
    for layer in network.layers:
        attention = sliding if slides(layer, 4) else whole
        y = attention(layer, layer.norm(x, "attn_norm"))
        layer.norm(y, "post_attention_norm", add_to=x, epsilon=POST_NORM_EPSILON)
        y = feed_forward.dense(layer, layer.norm(x, "ffn_norm"), "silu")
        layer.norm(y, "post_ffw_norm", add_to=x, epsilon=POST_NORM_EPSILON)
    softcap = keys.number("final_logit_softcapping", 30)
    network.logits(network.top.norm(x, "output_norm"), softcap, scale=keys.number("logit_scale"))
