"""Granite 3 and 4: Llama with four scales. Some have experts, and the hybrids mostly Mamba-2."""

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.mamba import mamba2
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation


def build(network: Network) -> None:
    keys = network.keys
    is_hybrid = network.architecture == "granitehybrid"
    # Converters use this key to say whether there is any rotation.
    rotates = keys.flag("rope.scaling.finetuned", True)
    rotation = declared_rotation(network, adjacent=True) if rotates else None
    attention = Attention(rotation, scale=keys.number("attention.scale", 0))
    network.residual_scale = keys.number("residual_scale", 0) or 1
    has_experts = keys.integer("expert_count", 0, least=0) > 0
    keys.skip("ssm.", "deepstack_mapping")
    if not rotates:
        keys.skip("rope.")

    x = network.embed(scale=keys.number("embedding_scale", 0) or 1)
    for layer in network.layers:
        is_recurrent = is_hybrid and not layer.size("attention.head_count_kv", least=0)
        mix = mamba2 if is_recurrent else attention
        mix(layer, layer.norm(x, "attn_norm"), x)
        y = layer.norm(x, "ffn_norm")
        if not has_experts:
            feed_forward.dense(layer, y, "silu", add_to=x)
            continue
        feed_forward.experts(layer, y, "silu", x, hidden=layer.size("feed_forward_length"))
        if layer.size("expert_shared_feed_forward_length", 0, least=0):
            feed_forward.shared_expert(layer, y, "silu", add_to=x)
    divisor = keys.number("logit_scale", 0) or 1
    network.logits(network.top.norm(x, "output_norm"), scale=1 / divisor)
