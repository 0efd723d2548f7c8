"""GPT-2: learned positions, layer norms, and a feed-forward block with no gate."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network


def build(network: Network) -> None:
    graph = network.graph
    attention = Attention(None)
    positions = network.weights.matrix(
        "position_embd.weight", network.context_length, network.width
    )

    x = network.embed()
    graph.add_positions(positions, x)
    for layer in network.layers:
        attention(layer, layer.layer_norm(x, "attn_norm"), add_to=x)
        feed_forward.dense(layer, layer.layer_norm(x, "ffn_norm"), "gelu", x, gated=False)
    network.logits(network.top.layer_norm(x, "output_norm"))
