"""DeepSeek-V2 and GLM-4.7-Flash: latent attention, and after the first few dense blocks, routed
experts beside shared ones."""

import math

from gguf import ExpertGatingFuncType

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.latent_attention import LatentAttention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import declared_rotation, yarn_logarithm

GLM_FLASH_VOCABULARY = 154880


def build(network: Network) -> None:
    attention = _attention(network)
    router = _router(network)
    dense_blocks = network.keys.integer("leading_dense_block_count", 0, least=0)

    x = network.embed()
    for layer in network.layers:
        attention(layer, layer.norm(x, "attn_norm"), add_to=x)
        y = layer.norm(x, "ffn_norm")
        if layer.index < dense_blocks:
            feed_forward.dense(layer, y, "silu", add_to=x)
            continue
        feed_forward.experts(layer, y, "silu", x, router=router)
        if count := layer.size("expert_shared_count", least=0):
            hidden = count * layer.size("expert_feed_forward_length")
            feed_forward.shared_expert(layer, y, "silu", x, hidden)
    network.logits(network.top.norm(x, "output_norm"))


def _attention(network: Network) -> LatentAttention:
    keys = network.keys.section("attention")
    keys.skip("head_count_kv", "q_lora_rank")  # Old files have every head there, and new ones 1.
    # The plain keys of a newer file have the latent's sizes.
    key_size = keys.integer("key_length_mla", network.head_size())
    value_size = keys.integer("value_length_mla", network.head_size("value"))
    # With this key, YaRN's magnitude leaves the rotation, and applies to the whole of each head.
    growth = network.keys.number("rope.scaling.yarn_log_multiplier", 0)
    rotation = declared_rotation(network, adjacent=True, log_multiplier=1 if growth else 0)
    magnitude = 1 + growth * yarn_logarithm(network)
    scale = magnitude * magnitude / math.sqrt(key_size)
    return LatentAttention(rotation, scale, keys.integer("kv_lora_rank"), key_size, value_size)


def _router(network: Network) -> feed_forward.Router:
    keys = network.keys
    function = keys.integer("expert_gating_func", 0, least=0, most=ExpertGatingFuncType.SIGMOID)
    is_early_glm = not function and network.vocabulary_size == GLM_FLASH_VOCABULARY
    return feed_forward.Router(
        sigmoid=function == ExpertGatingFuncType.SIGMOID or is_early_glm,
        normalizes=keys.flag("expert_weights_norm", False),
        scale=keys.number("expert_weights_scale", 0) or 1,
    )
