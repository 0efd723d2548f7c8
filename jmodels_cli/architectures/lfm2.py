"""LFM2: most layers mix tokens by a short, gated convolution, and the rest by attention. In
the mixtures, experts take over after the first few dense blocks."""

from gguf import ExpertGatingFuncType

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation
from jmodels_cli.engine.ops import Value
from jmodels_cli.errors import JModelsError


def build(network: Network) -> None:
    window = network.keys.integer("attention.sliding_window", 0, least=0)
    attention = Attention(declared_rotation(network), window, normalizes_heads=True)
    is_mixture = network.architecture == "lfm2moe"
    dense_blocks = network.keys.integer("leading_dense_block_count", 0, least=0)
    if is_mixture and network.keys.integer("expert_gating_func") != ExpertGatingFuncType.SIGMOID:
        raise JModelsError("jmodels can route this model's experts only by sigmoid")
    scale = network.keys.number("expert_weights_scale", 0) or 1
    router = feed_forward.Router(sigmoid=True, scale=scale)

    x = network.embed()
    for layer in network.layers:
        mix = attention if layer.size("attention.head_count_kv", least=0) else convolution
        mix(layer, layer.norm(x, "attn_norm"), x)
        y = layer.norm(x, "ffn_norm")
        if is_mixture and layer.index >= dense_blocks:
            feed_forward.experts(layer, y, "silu", x, router=router)
        else:
            feed_forward.dense(layer, y, "silu", add_to=x)
    network.logits(network.top.norm(x, "token_embd_norm"))  # Despite its name, it comes last.


def convolution(layer: Layer, x: Value, add_to: Value | None = None) -> Value:
    graph = layer.graph
    width = x.width
    linears = layer.fused_linears("shortconv.in_proj", [width] * 3, width)
    gate_in, gate_out, y = graph.matmul(x, *linears, label="shortconv.in_proj")
    kernels = layer.floats("shortconv.conv.weight", width, layer.size("shortconv.l_cache"))
    y = graph.convolve(graph.multiply(gate_in, factor=y), kernels, "identity")
    return layer.project(graph.multiply(gate_out, factor=y), "shortconv.out_proj", add_to)
