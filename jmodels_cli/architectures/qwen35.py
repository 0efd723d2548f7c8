"""Qwen3-Next, and Qwen3.5 to 3.8: three layers of Gated DeltaNet to each one of gated attention."""

from collections.abc import Callable

import numpy as np

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.bases import unrotated
from jmodels_cli.architectures.layers.layer import Layer, with_bias
from jmodels_cli.architectures.layers.merged import Source, by_group, in_turn
from jmodels_cli.architectures.layers.network import JOINED, Join, Network
from jmodels_cli.architectures.layers.rope import declared_rotation, pair_count, picture_axes
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Value
from jmodels_cli.engine.parameters import DeltaHeads
from jmodels_cli.errors import JModelsError


def build(network: Network) -> None:
    if network.architecture != "qwen3next":
        _check_axes(network)
    attention = _attention(network)
    x = network.embed()
    for layer in network.layers:
        _block(layer, x, _delta_net if _is_recurrent(layer) else attention)
    network.logits(network.top.norm(x, "output_norm"))


def build_draft_head(network: Network, target: Network) -> Join:
    """The block for multi-token prediction. It is a layer of attention with a cache of its own, and
    what it lacks of an embedding, a last norm and a head is the target's."""
    layer = network.layers[0]
    width = target.width
    epsilon = network.epsilon
    table = target.vocabulary_size, width
    x = layer.project(network.graph.input(JOINED, 2 * width), "nextn.eh_proj")
    _block(layer, x, _attention(network))
    has_norm = "nextn.shared_head_norm.weight" in layer
    owner, name = (layer, "nextn.shared_head_norm") if has_norm else (target.top, "output_norm")
    x = network.graph.norm(x, owner.vector(f"{name}.weight", width), epsilon)
    has_head = "nextn.shared_head_head.weight" in layer
    network.shows_hidden = "wanted"
    head = layer.linear("nextn.shared_head_head", *table) if has_head else target.head()
    network.logits(x, head=head)

    if "nextn.embed_tokens.weight" in layer:
        embedding = layer.weights.mapped(f"{layer.prefix}nextn.embed_tokens.weight", *table)
        basis = None
    else:
        embedding = target.weights.mapped("token_embd.weight", *table)
        basis = target.bases.of("token_embd.weight", width)
    gains = np.stack([layer.floats(f"nextn.{name}.weight", width) for name in ("enorm", "hnorm")])

    def join(tokens: list[int], hidden: Floats) -> Floats:
        rows = unrotated(embedding.dequantize(np.array(tokens)), basis)
        pairs = np.stack([rows, hidden], axis=1)
        pairs *= gains / np.sqrt(np.square(pairs).mean(axis=2, keepdims=True) + epsilon)
        return pairs.reshape(len(tokens), -1)

    return join


def _attention(network: Network) -> Attention:
    axes = None if network.architecture == "qwen3next" else picture_axes(network, in_turn=True)
    rotation = declared_rotation(network, axes=axes)
    return Attention(rotation, normalizes_heads=True, gate="after_queries")


def _block(layer: Layer, x: Value, mix: Callable[[Layer, Value, Value], Value]) -> None:
    mix(layer, layer.norm(x, "attn_norm"), x)
    y = layer.norm(x, "post_attention_norm")
    if layer.network.architecture != "qwen35":
        feed_forward.experts(layer, y, "silu", add_to=x, gated_shared_expert=True)
    else:
        feed_forward.dense(layer, y, "silu", add_to=x)


def _is_recurrent(layer: Layer) -> bool:
    interval = layer.network.keys.integer("full_attention_interval", 4)
    return bool(layer.size("attention.recurrent_layers", (layer.index + 1) % interval, least=0))


def _delta_net(layer: Layer, x: Value, add_to: Value) -> Value:
    graph = layer.graph
    keys = layer.network.keys.section("ssm")
    heads = DeltaHeads(
        key_heads=keys.integer("group_count"),
        value_heads=keys.integer("time_step_rank"),
        size=keys.integer("state_size"),
        grouped=layer.network.architecture == "qwen3next",
    )
    count = heads.value_heads
    kernels = layer.floats("ssm_conv1d.weight", heads.channels, keys.integer("conv_kernel"))
    for sources in _merged_forms(heads):
        layer.may_merge(sources)
    y, *controls = graph.matmul(
        x,
        layer.linear("attn_qkv", heads.channels, x.width),
        layer.linear("attn_gate", count * heads.size, x.width),
        with_bias(layer.linear("ssm_alpha", count, x.width), layer.vector("ssm_dt.bias", count)),
        layer.linear("ssm_beta", count, x.width),
        label="ssm_in",
    )
    y = graph.convolve(y, kernels, "silu")
    log_decays = layer.vector("ssm_a", count)
    norm = layer.vector("ssm_norm.weight", heads.size)
    y = graph.delta(heads, [y, *controls], log_decays, norm, layer.network.epsilon)
    return layer.project(y, "ssm_out", add_to)


def _merged_forms(heads: DeltaHeads) -> list[dict[str, Source]]:
    """Qwen3-Next keeps all that belongs to one key head together."""
    count = heads.value_heads
    size = heads.size
    if not heads.grouped:
        inputs = in_turn({"attn_qkv": heads.channels, "attn_gate": count * size})
        return [inputs, in_turn({"ssm_beta": count, "ssm_alpha": count})]
    each = count // heads.key_heads
    runs = {"attn_qkv": [size, size, each * size], "attn_gate": [each * size]}
    rates = by_group("ssm_ba", heads.key_heads, {"ssm_beta": [each], "ssm_alpha": [each]})
    return [by_group("ssm_in", heads.key_heads, runs), rates]


def _check_axes(network: Network) -> None:
    """Pairs are dealt in turn to an image's three axes, on each of which text has its position. Any
    pair that none of them takes would stand still."""
    sections = network.keys.integers("rope.dimension_sections", None).tolist()
    cycle = sum(sections)

    def has_axis(pair: int) -> bool:
        turn, axis = divmod(pair % cycle, 3)
        return bool(turn < sections[axis])

    if len(sections) < 3 or cycle < 1 or not all(map(has_axis, range(pair_count(network)))):
        raise JModelsError(f"jmodels cannot apply the rope.dimension_sections {sections[:8]}")
