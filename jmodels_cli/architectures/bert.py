"""BERT, XLM-RoBERTa and Nomic's BERT: attention both ways, and a layer norm after each residual.
Nomic's has RoPE in place of learned positions, and a gate in its feed-forward block."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import TOKEN_TYPES, Network
from jmodels_cli.architectures.layers.rope import declared_rotation


def build(network: Network) -> None:
    graph, weights, width = network.graph, network.weights, network.width
    is_nomic = network.architecture == "nomic-bert"
    attention = Attention(declared_rotation(network) if is_nomic else None, bidirectional=True)
    network.keys.skip("attention.causal")

    types = None
    if (name := "token_types.weight") in weights:
        *_, count, _ = 1, *weights.shape(name)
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
        y = feed_forward.dense(layer, x, "silu" if is_nomic else "gelu", x, gated=is_nomic)
        x = layer.layer_norm(y, "layer_output_norm")
    network.pool(x)
