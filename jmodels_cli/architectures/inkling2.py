"""Inkling 2, and its Mini, whose middle layers run several times.

A layer's input is a blend of the outputs of earlier blocks of layers. There is no RoPE: each query
makes a bias by distance, and its own sink. Short convolutions follow the keys, the values and both
outputs. Each later pass of the loop starts from the same input, and reads the last through gates.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.layer import MAX_LAYERS, Layer
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.engine.kv_cache import Heads
from jmodels_cli.engine.native import MAX_HEAD, STRIP, pad
from jmodels_cli.engine.ops import Value
from jmodels_cli.engine.parameters import NO_GROWTH, DistanceBias, Growth, HeadNorms
from jmodels_cli.errors import JModelsError

BLEND_EPSILON = 1e-6
SMALLEST = 1e-6  # A cap or a limit is no less.
READERS = "q", "k", "v", "ffn"  # Each has its own message from the last pass.


@dataclass(frozen=True)
class _Stream:
    """What a layer takes and gives."""

    blocks: list[Value]  # These are the normalized outputs of the blocks that are complete.
    x: Value  # This is the sum so far of the present block.

    def states(self, layer: Layer) -> list[Value]:
        return [*self.blocks, layer.bare_norm(self.x, BLEND_EPSILON)]


def build(network: Network) -> None:
    top = network.top
    layers = network.layers
    network.keys.skip("vocab_size_unpadded", "attention.key_length_swa")  # The tensors check it.
    network.keys.integer("rope.dimension_count", 0, least=0, most=0)
    start, end, passes = _loop(network)

    stream = _Stream([], top.norm(network.embed(), "token_embd_norm"))
    stream = before = _run(layers[:start], stream, [])
    stream = _run(layers[start:end], before, [])
    for _ in range(1, passes):
        last_pass = stream.states(top)[len(before.blocks) + 1 :]
        stream = _run(layers[start:end], before, last_pass)
    stream = _run(layers[end:], stream, [])
    [x] = _blends(top, "output_res_query", stream.states(top), 1)
    network.logits(top.norm(x, "output_norm"), network.keys.number("final_logit_softcapping"))


def _loop(network: Network) -> tuple[int, int, int]:
    if network.architecture == "inkling2":
        return 0, 0, 1
    keys = network.keys.section("loop")
    block = network.keys.integer("attn_res.block_size")
    keys.flag("varying", False)  # Such a model may also run fewer passes.
    end = keys.integer("end", least=2, most=len(network.layers))
    start = keys.integer("start", most=end - 1)
    if start % block or end % block:
        raise JModelsError(f"the loop from layer {start} to {end} is not whole blocks of {block}")
    passes = keys.integer("count", most=MAX_LAYERS // (end - start))
    if passes == 1:
        keys.skip("gate_rank")
        network.weights.skip(*(f"blk.{index}.loop_" for index in range(start, end)))
    return start, end, passes


def _run(layers: list[Layer], stream: _Stream, last_pass: list[Value]) -> _Stream:
    for layer in layers:
        stream = _layer(layer, stream, last_pass)
    return stream


def _layer(layer: Layer, stream: _Stream, last_pass: list[Value]) -> _Stream:
    graph = layer.graph
    is_sliding = bool(layer.size("attention.sliding_window_pattern", least=0))
    messages = {}
    if last_pass:
        blends = _blends(layer, "loop_msg_query", last_pass, len(READERS))
        messages = dict(zip(READERS, blends, strict=True))

    def received(x: Value, reader: str) -> Value:
        return _receive(layer, reader, x, messages[reader]) if messages else x

    states = stream.states(layer)
    inputs = [stream.x]
    if layer.index > 0:
        inputs = _blends(layer, "attn_res_query", states, 1 if is_sliding else 3)
    if is_sliding and not messages:
        inputs = [layer.norm(inputs[0], "attn_norm")] * 3
    else:
        inputs = [
            layer.norm(received(x, name), "attn_norm" if is_sliding else f"attn_{name}_inp_norm")
            for name, x in zip("qkv", inputs * 3, strict=False)
        ]
    y = _convolve(layer, "attn_post_conv", _attention(layer, inputs, is_sliding))
    if layer.index % layer.size("attn_res.block_size") == 0:
        stream = _Stream(states, y)
    else:
        stream = replace(stream, x=graph.multiply(y, addend=stream.x))

    [y] = _blends(layer, "ffn_res_query", stream.states(layer), 1)
    y = _experts(layer, layer.norm(received(y, "ffn"), "ffn_norm"))
    return replace(stream, x=graph.multiply(_convolve(layer, "ffn_post_conv", y), addend=stream.x))


def _blends(layer: Layer, name: str, states: list[Value], count: int) -> list[Value]:
    width = layer.network.width
    queries = layer.floats(f"{name}.weight", count, width) / np.float32(math.sqrt(width))
    return [layer.graph.blend(states, pad(query)) for query in queries]


def _receive(layer: Layer, reader: str, x: Value, message: Value) -> Value:
    """Returns (1 - forget) * x + gain * message, where both gates depend on both."""
    graph = layer.graph
    name = f"loop_{reader}_ctrl"
    rank = layer.size("loop.gate_rank")
    both = graph.join(layer.bare_norm(x, BLEND_EPSILON), layer.bare_norm(message, BLEND_EPSILON))
    [low] = graph.matmul(both, layer.linear(f"{name}_down", rank, both.width), label="loop_ctrl")
    gates = (layer.linear(f"{name}_{gate}", x.width, rank) for gate in ("gain", "forget"))
    gain, forget = graph.matmul(low, *gates, label="loop_ctrl")
    kept = graph.multiply(forget, "tanh", x, addend=x, scale=-1)
    return graph.multiply(gain, "tanh", message, addend=kept)


def _attention(layer: Layer, inputs: list[Value], is_sliding: bool) -> Value:
    graph = layer.graph
    network = layer.network
    keys = network.keys.section("attention")
    size = network.head_size()
    count = layer.size("attention.head_count")
    features = keys.integer("relative_length", most=MAX_HEAD)
    window = keys.integer("sliding_window")
    extent = keys.integer("relative_extent")
    growth = Growth(keys.number("log_scale_alpha"), keys.integer("log_scale_floor"))
    if is_sliding:
        extent = window
        growth = NO_GROWTH
    kv_count = layer.size("attention.head_count_kv", count)
    cache = graph.cache.add(Heads(count, kv_count, size, size, window if is_sliding else 0))

    rows = {"q": count * size, "gate": count * size, "rel": count * features, "sink_proj": count}
    linears = (layer.linear(f"attn_{name}", total, network.width) for name, total in rows.items())
    queries, gate, relative, sinks = graph.matmul(inputs[0], *linears, label="attn_qkv")
    key = _convolved_heads(layer, "attn_k", inputs[1], cache, is_sliding)
    value = _convolved_heads(layer, "attn_v", inputs[2], cache, is_sliding)

    def clipped(x: Value, name: str, limit: str) -> Value:
        weights = layer.floats(f"{name}.weight", count, x.width // count).ravel()
        return graph.clip(x, x.width // count, keys.number(limit, least=SMALLEST), weights, growth)

    queries = clipped(queries, "attn_q_clip", "qk_clip")
    key = graph.clip(key, size, keys.number("qk_clip"), None)
    table = layer.floats("attn_rel_bias.weight", extent, features)
    bias = DistanceBias(clipped(relative, "attn_rel_clip", "relative_clip"), table)
    norms = HeadNorms(normalize_values=True, epsilon=network.epsilon)
    mixed = graph.attend(
        cache, [queries, key, value], None, 1 / math.sqrt(size), norms, sinks, bias
    )
    return layer.project(graph.multiply(gate, "sigmoid", mixed), "attn_output")


def _convolved_heads(layer: Layer, name: str, x: Value, heads: Heads, is_sliding: bool) -> Value:
    """In a layer that sees everything, each token adds taps of its own for each head."""
    linear = layer.linear(name, heads.kv_heads * heads.key_size, x.width)
    [y] = layer.graph.matmul(x, linear, label="attn_qkv")
    if is_sliding:
        return _convolve(layer, f"{name}_conv", y)
    if heads.key_size % STRIP:
        raise JModelsError(
            f"a head has {heads.key_size} dimensions, and must have a multiple of {STRIP}"
        )
    taps = layer.size("shortconv.l_cache")
    linear = layer.linear(f"{name}_conv_proj", heads.kv_heads * taps, x.width)
    [own] = layer.graph.matmul(x, linear, label="conv_proj", scale=1 / math.sqrt(2 * taps + 1))
    return _convolve(layer, f"{name}_conv", y, own)


def _convolve(layer: Layer, name: str, x: Value, own_taps: Value | None = None) -> Value:
    """Adds `x` itself to the taps, and divides by the root of the number of terms."""
    taps = layer.size("shortconv.l_cache")
    kernels = layer.floats(f"{name}.weight", x.width, taps)
    kernels[:, -1] += 1
    kernels /= np.float32(math.sqrt((2 if own_taps else 1) * taps + 1))
    return layer.graph.convolve(x, kernels, "identity", row_weights=own_taps)


def _experts(layer: Layer, x: Value) -> Value:
    keys = layer.network.keys
    scale = keys.number("expert_weights_scale")
    router = feed_forward.Router(sigmoid=True, scale=scale, least_total=1e-20)
    gate_cap = keys.number("activation.situ_beta", least=SMALLEST)
    up_cap = keys.number("activation.situ_linear_beta", least=SMALLEST)
    if keys.integer("expert_gating_func", 2, least=0) != 2:
        raise JModelsError("jmodels can route this model's experts only by sigmoid")
    return feed_forward.experts(layer, x, "capped_swiglu", router=router, caps=(gate_cap, up_cap))
