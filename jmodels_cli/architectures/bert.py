"""BERT, XLM-RoBERTa and Nomic's BERT: attention both ways, and a layer norm after each residual.
Nomic's has RoPE in place of learned positions, and a gate in its feed-forward block. Its second
version has no gate, and experts in every other layer."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.architectures.layers.network import TOKEN_TYPES, Network
from jmodels_cli.architectures.layers.rope import declared_rotation
from jmodels_cli.engine.ops import Value


def build(network: Network) -> None:
    graph = network.graph
    weights = network.weights
    width = network.width
    is_nomic = network.architecture != "bert"
    attention = Attention(declared_rotation(network) if is_nomic else None, bidirectional=True)
    network.keys.skip("attention.causal")

    types = None
    if (name := "token_types.weight") in weights:
        count = weights.rows_of(name)
        network.token_types = weights.floats(name, count, width)
        types = graph.input(TOKEN_TYPES, width)
    x = graph.embed(weights.matrix("token_embd.weight", network.vocabulary_size, width), 1, types)
    if not is_nomic:
        graph.add_positions(
            weights.matrix("position_embd.weight", network.context_length, width), x
        )
    x = network.top.layer_norm(x, "token_embd_norm")
    for layer in network.layers:
        x = layer.layer_norm(attention(layer, x, add_to=x), "attn_output_norm")
        x = layer.layer_norm(_feed_forward(layer, x), "layer_output_norm")
    network.pool(x)


def _feed_forward(layer: Layer, x: Value) -> Value:
    architecture = layer.network.architecture
    if architecture == "bert":
        return feed_forward.dense(layer, x, "gelu", x, gated=False)
    if architecture == "nomic-bert":
        return feed_forward.dense(layer, x, "silu", x)
    if layer.index % layer.size("moe_every_n_layers") != 1:
        return feed_forward.dense(layer, x, "exact_gelu", x, gated=False)
    hidden = layer.size("feed_forward_length")
    router = feed_forward.Router(normalizes=False)
    return feed_forward.experts(layer, x, "exact_gelu", x, hidden, router=router, gated=False)
