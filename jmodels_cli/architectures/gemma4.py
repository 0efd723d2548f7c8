"""Gemma 4: wider heads in global layers, last layers that reuse a cache, and by model, an
embedding for each layer or experts beside the dense block. EmbeddingGemma 2 has its block, with
attention both ways."""

import math
from dataclasses import replace

import numpy as np

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention, half_window, slides
from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.architectures.layers.network import HIDDEN, JOINED, Join, Network
from jmodels_cli.architectures.layers.rope import declared_rotation, pair_count, sliding_rotation
from jmodels_cli.engine.ops import Attend, Value


def build(network: Network) -> None:
    layers = network.layers
    attentions = _attentions(network)
    owners = len(layers) - network.keys.integer("attention.shared_kv_layers", 0, least=0)
    x = network.embed(scale=math.sqrt(network.width))
    has_embeddings = network.keys.integer("embedding_length_per_layer_input", 0, least=0) > 0
    embeddings = _LayerEmbeddings(network, x) if has_embeddings else None
    # The small models, which have those embeddings, read pictures causally.
    for attention in attentions:
        attention.sees_spans = bool(attention.window) and not has_embeddings
    for layer in layers:
        _block(layer, x, attentions[layer.index], layer.index >= owners, embeddings)
    softcap = network.keys.number("final_logit_softcapping", 30)
    network.logits(network.top.norm(x, "output_norm"), softcap)


def build_encoder(network: Network) -> None:
    keys = network.keys.section("attention")
    keys.skip("causal")
    whole, sliding = _both_kinds(network, keys.integer("key_length_swa", network.head_size()))
    whole.bidirectional = sliding.bidirectional = True
    sliding.window = half_window(sliding.window)

    x = network.embed(scale=math.sqrt(network.width))
    embeddings = _LayerEmbeddings(network, x, has_table=False)
    for layer in network.layers:
        attention = sliding if slides(layer, 6) else whole
        _block(layer, x, attention, reuses_cache=False, embeddings=embeddings)
    network.keys.skip("embedding_length_out")
    network.weights.shape("output.weight")
    network.pool(network.top.norm(x, "output_norm"), dense=("output",))


def build_draft_head(network: Network, target: Network) -> Join:
    """The assistant, whose layers attend to the target's last cache of their kind.

    The token that it goes on from has no keys there yet. So its row stands one position back, with
    a window that is one shorter, and is rotated ahead.
    """
    graph = network.graph
    width = target.width
    graph.cache = target.graph.cache
    caches = {bool(op.cache.window): op.cache for op in target.graph.ops if isinstance(op, Attend)}
    attentions = _attentions(network)
    x = network.top.project(graph.input(JOINED, 2 * width), "nextn.pre_projection")
    for layer in network.layers:
        attention = attentions[layer.index]
        if (cache := caches.get(bool(attention.window))) and cache.window != 1:
            attention.last_cache = replace(cache, window=max(cache.window - 1, 0))
        _block(layer, x, attention, reuses_cache=True)
    x = network.top.norm(x, "output_norm")
    [hidden] = graph.matmul(x, network.top.linear("nextn.post_projection", width, x.width))
    graph.output(HIDDEN, hidden)
    network.logits(x)

    embedding = target.weights.mapped("token_embd.weight", target.vocabulary_size, width)
    scale = np.float32(math.sqrt(width))
    return lambda tokens, rows: np.hstack([embedding.dequantize(np.array(tokens)) * scale, rows])


def _attentions(network: Network) -> list[Attention]:
    """Returns one of the two kinds for each block."""
    keys = network.keys.section("attention")
    network.weights.shape("rope_freqs.weight")  # Without it, pairs that must stay put would turn.
    whole, sliding = _both_kinds(network, keys.integer("key_length_swa"))
    pattern = keys.integers("sliding_window_pattern", network.block_count)
    return [sliding if is_sliding else whole for is_sliding in pattern]


def _both_kinds(network: Network, sliding_size: int) -> tuple[Attention, Attention]:
    whole = Attention(
        declared_rotation(network), scale=1, normalizes_heads=True, normalizes_values=True
    )
    rotation = sliding_rotation(network, pair_count(network, "dimension_count_swa", sliding_size))
    window = network.keys.integer("attention.sliding_window")
    return whole, replace(whole, rotation=rotation, window=window, head_size=sliding_size)


def _block(
    layer: Layer,
    x: Value,
    attention: Attention,
    reuses_cache: bool,
    embeddings: "_LayerEmbeddings | None" = None,
) -> None:
    y = attention(layer, layer.norm(x, "attn_norm"), reuses_cache=reuses_cache)
    layer.norm(y, "post_attention_norm", add_to=x)
    y = _feed_forward(layer, x)
    last_norm = "post_ffw_norm"
    if embeddings:
        layer.norm(y, last_norm, add_to=x)
        y = embeddings.mix(layer, x)
        last_norm = "post_norm"
    scale = layer.optional_vector("layer_output_scale.weight", 1)
    layer.norm(y, last_norm, add_to=x, sum_scale=1 if scale is None else float(scale[0]))


def _feed_forward(layer: Layer, x: Value) -> Value:
    y = feed_forward.dense(layer, layer.norm(x, "ffn_norm"), "gelu")
    if "ffn_gate_inp.weight" not in layer:
        return y
    weight = layer.vector("ffn_gate_inp.scale", x.width) / np.float32(math.sqrt(x.width))
    routed = layer.graph.norm(x, weight, layer.network.epsilon)
    mixed = feed_forward.experts(
        layer, layer.norm(x, "pre_ffw_norm_2"), "gelu", router_input=routed
    )
    return layer.norm(mixed, "post_ffw_norm_2", add_to=layer.norm(y, "post_ffw_norm_1"))


class _LayerEmbeddings:
    """Each layer has a part of a projection of the token, and of a table that stays in the file."""

    def __init__(self, network: Network, x: Value, has_table: bool = True) -> None:
        size = network.keys.integer("embedding_length_per_layer_input")
        count = len(network.layers)
        self._norm = network.top.vector("per_layer_proj_norm.weight", size)
        self._rows: list[Value] = []
        if has_table:
            shape = network.vocabulary_size, count * size
            table = network.weights.mapped("per_layer_token_embd.weight", *shape)
            self._rows = network.graph.look_up(table, math.sqrt(size / 2), parts=count)
            self._norm *= np.float32(math.sqrt(0.5))
        self._projections = network.top.fused_linears(
            "per_layer_model_proj", [size] * count, x.width
        )
        self._token = network.graph.multiply(x)

    def mix(self, layer: Layer, x: Value) -> Value:
        graph = layer.graph
        [y] = graph.matmul(self._token, self._projections[layer.index], label="per_layer_proj")
        # Dividing the projection by sqrt(width) would only change how much epsilon counts.
        from_table = self._rows[layer.index] if self._rows else None
        row = graph.norm(y, self._norm, layer.network.epsilon * x.width, add_to=from_table)
        linear = layer.linear("inp_gate", row.width, x.width)
        [gate] = graph.matmul(graph.multiply(x), linear, label="inp_gate")
        return layer.project(graph.multiply(gate, "gelu", row), "proj")
