"""Nemotron-H, Nano 2 and Nemotron 3: a layer is Mamba-2, attention with no rotation, or a
feed-forward block with a squared ReLU, and never two of them."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.architectures.layers.mamba import mamba2
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.engine.ops import Value


def build(network: Network) -> None:
    keys = network.keys
    attention = Attention(None)
    if "attention.layer_norm_rms_epsilon" not in keys:
        network.epsilon = keys.number("attention.layer_norm_epsilon")
    keys.skip("rope.", "attention.layer_norm_epsilon", "expert_gating_func")
    has_experts = keys.integer("expert_count", 0, least=0) > 0

    x = network.embed()
    for layer in network.layers:
        y = layer.norm(x, "attn_norm")
        if not layer.size("feed_forward_length", least=0):
            mix = attention if layer.size("attention.head_count_kv", least=0) else mamba2
            mix(layer, y, x)
        elif has_experts:
            _mixture(layer, y, x)
        else:
            feed_forward.dense(layer, y, "squared_relu", add_to=x)
    network.logits(network.top.norm(x, "output_norm"))


def _mixture(layer: Layer, x: Value, add_to: Value) -> None:
    """The larger models' experts work in a latent space, which is narrower than the model."""
    keys = layer.network.keys
    router = feed_forward.Router(
        sigmoid=True,
        normalizes=keys.flag("expert_weights_norm", False),
        scale=keys.number("expert_weights_scale", 0) or 1,
    )
    if size := keys.integer("moe_latent_size", 0, least=0):
        down = layer.linear("ffn_latent_down", size, x.width)
        [latent] = layer.graph.matmul(x, down, label="ffn_latent_down")
        mixed = feed_forward.experts(layer, latent, "squared_relu", router_input=x, router=router)
        layer.project(mixed, "ffn_latent_up", add_to)
    else:
        feed_forward.experts(layer, x, "squared_relu", add_to, router=router)
    feed_forward.shared_expert(layer, x, "squared_relu", add_to)
