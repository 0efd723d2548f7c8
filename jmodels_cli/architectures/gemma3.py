"""Gemma 3 and FunctionGemma: sliding windows, normalized heads, and a norm after each block too.
EmbeddingGemma is the same, with attention both ways."""

import math
from dataclasses import replace

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention, half_window, slides
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation, pair_count, sliding_rotation
from jmodels_cli.errors import JModelsError

LAYERS_OF_27B = 62


def build(network: Network) -> None:
    # No key gives the scale, and the largest model alone departs from the usual one.
    is_27b = len(network.layers) == LAYERS_OF_27B
    heads = network.layers[0].size("attention.head_count")
    scale = 1 / math.sqrt(network.width / heads) if is_27b else None
    whole = Attention(declared_rotation(network), scale=scale, normalizes_heads=True)
    whole.sees_spans = True
    window = network.keys.integer("attention.sliding_window", 0, least=0)
    if network.architecture == "gemma-embedding":
        network.keys.skip("attention.causal", "dense_")
        whole.bidirectional = True
        window = half_window(window)
        if "dense_3.weight" not in network.top or "dense_2.weight" not in network.top:
            raise JModelsError(
                "the file lacks EmbeddingGemma's dense layers, so its vectors would not be the "
                "model's; use ggml-org/embeddinggemma-300M-GGUF, or convert it with llama.cpp's "
                "--sentence-transformers-dense-modules"
            )
    sliding = replace(whole, rotation=sliding_rotation(network, pair_count(network)), window=window)

    attentions = [sliding if slides(layer, 6) and window else whole for layer in network.layers]
    stack(network, attentions, network.keys.number("final_logit_softcapping", 0))


def stack(network: Network, attentions: list[Attention], softcap: float) -> None:
    """Everything but the attention is as in Gemma 2."""
    x = network.embed(scale=math.sqrt(network.width))
    for layer, attention in zip(network.layers, attentions, strict=True):
        y = attention(layer, layer.norm(x, "attn_norm"))
        layer.norm(y, "post_attention_norm", add_to=x)
        y = feed_forward.dense(layer, layer.norm(x, "ffn_norm"), "gelu")
        layer.norm(y, "post_ffw_norm", add_to=x)
    if attentions[0].bidirectional:
        network.pool(network.top.norm(x, "output_norm"))
    else:
        network.logits(network.top.norm(x, "output_norm"), softcap)
