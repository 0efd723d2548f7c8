"""Gemma 2: a window in every other layer, and soft caps on attention's scores and on the logits."""

import math
from dataclasses import replace

from jmodels_cli.architectures.gemma3 import stack
from jmodels_cli.architectures.layers.attention import Attention, slides
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation

LAYERS_OF_27B = 46


def build(network: Network) -> None:
    keys = network.keys
    layers = network.layers
    # No key gives the scale, and the largest model alone departs from the usual one.
    implied_size = max(1, network.width // layers[0].size("attention.head_count"))
    scale = 1 / math.sqrt(implied_size) if len(layers) == LAYERS_OF_27B else None
    softcap = keys.number("attn_logit_softcapping", 50)
    whole = Attention(declared_rotation(network), scale=scale, softcap=softcap)
    window = keys.integer("attention.sliding_window", 4096)
    sliding = replace(whole, rotation=declared_rotation(network, sliding=True), window=window)

    attentions = [sliding if slides(layer, 2) else whole for layer in layers]
    stack(network, attentions, keys.number("final_logit_softcapping", 30))
