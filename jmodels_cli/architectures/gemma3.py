"""Gemma 3 and FunctionGemma: sliding windows, normalized heads, and a norm after each block too."""

import math

from jmodels_cli.architectures.layers import Network
from jmodels_cli.architectures.rope import declared_rotation, plain_rotation

LAYERS_OF_27B = 62


def build(network: Network) -> None:
    keys = network.keys
    global_rotation = declared_rotation(network, adjacent=False)
    sliding_base = keys.number("rope.freq_base_swa", 10000, least=1)
    sliding_rotation = plain_rotation(network, sliding_base, adjacent=False)
    # No key gives the scale, and the largest model alone departs from the usual one.
    is_27b = network.layer_count == LAYERS_OF_27B
    scale = 1 / math.sqrt(network.width / network.heads.heads) if is_27b else None

    x = network.embed(scale=math.sqrt(network.width))
    for layer, window in zip(network.layers(), _windows(network), strict=True):
        rotation = sliding_rotation if window else global_rotation
        y = layer.attention(
            layer.norm(x, "attn_norm"), rotation, window, scale, normalize_heads=True
        )
        layer.norm(y, "post_attention_norm", add_to=x)
        y = layer.feed_forward(layer.norm(x, "ffn_norm"), "gelu")
        layer.norm(y, "post_ffw_norm", add_to=x)
    network.logits(x, softcap=keys.number("final_logit_softcapping", 0))


def _windows(network: Network) -> list[int]:
    """The pattern says which layers slide, or that every nth does not."""
    keys = network.keys.section("attention")
    window = keys.integer("sliding_window", 0, least=0)
    if keys.is_array("sliding_window_pattern"):
        slides = keys.numbers("sliding_window_pattern", network.layer_count).tolist()
    else:
        period = keys.integer("sliding_window_pattern", 6, least=0)
        slides = [not period or (index + 1) % period for index in range(network.layer_count)]
    return [window if sliding else 0 for sliding in slides]
