"""A model's shape, and the keys and tensors that llama.cpp expects of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Sizes = dict[str, tuple[int, ...]]  # by tensor name, outermost first


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tokenizer: str = "llama"
    context: int = 8192
    keys: dict[str, Any] = field(default_factory=dict)  # more or other keys; None leaves one out
    tied: bool = True
    biases: tuple[str, ...] = ()  # the starts of the names of matrices that have one
    rope_divisors: tuple[str, ...] = ()  # names of tensors
    fused_experts: bool = False
    merged: bool = False  # as today's converter writes a dense Qwen3.5
    rotated_in: int = 0  # the size of Ternary Bonsai's Hadamard blocks
    scales: tuple[str, ...] = ()  # as `biases`, for the scale that NVFP4 files give a matrix

    def own_keys(self) -> dict[str, Any]:
        keys = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            **self.keys,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def get(self, key: str, default: int = 0, layer: int = 0) -> int:
        value = self.keys.get(key)
        return default if value is None else int(value[layer] if type(value) is list else value)

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        layers = (
            {f"blk.{index}.{name}": size for name, size in _layer(self, index).items()}
            for index in range(self.layers)
        )
        for sizes in _outside_layers(self), *layers:
            for name, size in sizes.items():
                yield name, size
                stem = name.removesuffix(".weight")
                is_layer_norm = self.architecture == "gpt2" and stem.endswith("norm")
                has_bias = len(size) > 1 and stem.split(".")[-1].startswith(self.biases)
                if is_layer_norm or has_bias:
                    yield f"{stem}.bias", size[:-1] or size
                if len(size) > 1 and stem.split(".")[-1].startswith(self.scales):
                    yield f"{stem}.scale", size[:-2] or (1,)


def _weights(**sizes: tuple[int, ...]) -> Sizes:
    return {f"{name}.weight": size for name, size in sizes.items()}


def _outside_layers(shape: Shape) -> Sizes:
    table = shape.vocabulary, shape.width
    final_norm = "token_embd_norm" if shape.architecture.startswith("lfm2") else "output_norm"
    sizes = _weights(token_embd=table, **{final_norm: (shape.width,)})
    if not shape.tied:
        sizes |= _weights(output=table)
    pairs = shape.get("rope.dimension_count", shape.head_size) // 2
    sizes |= _weights(**dict.fromkeys(shape.rope_divisors, (pairs,)))
    if shape.architecture == "gpt2":
        sizes |= _weights(position_embd=(shape.context, shape.width))
    if size := shape.get("embedding_length_per_layer_input"):
        sizes |= _weights(
            per_layer_token_embd=(shape.vocabulary, shape.layers * size),
            per_layer_model_proj=(shape.layers * size, shape.width),
            per_layer_proj_norm=(size,),
        )
    if shape.architecture.startswith("inkling2"):
        sizes |= _weights(token_embd_norm=(shape.width,), output_res_query=(shape.width,))
    if outer := shape.get("embedding_length_out"):
        sizes["nextn.pre_projection.weight"] = shape.width, 2 * outer
        sizes["nextn.post_projection.weight"] = outer, shape.width
    return sizes


def _layer(shape: Shape, index: int) -> Sizes:
    family, width = shape.architecture.removesuffix("moe").removesuffix("-assistant"), shape.width
    if family.startswith("nemotron_h"):
        return _nemotron_layer(shape, index)
    if family.startswith("inkling2"):
        return _inkling_layer(shape, index)
    family = {"qwen3next": "qwen35", "gemma-embedding2": "gemma4"}.get(family, family)
    norms = ["attn_norm", "post_attention_norm" if family in ("qwen35", "gpt-oss") else "ffn_norm"]
    if family.startswith(("gemma", "glm4", "lfm3", "muse")):
        norms += ["post_attention_norm", "post_ffw_norm"]
    sizes = _weights(**dict.fromkeys(norms, (width,)))

    is_draft = index >= shape.layers - shape.get("nextn_predict_layers")
    if (
        family == "qwen35"
        and not is_draft
        and (index + 1) % shape.get("full_attention_interval", 4)
    ):
        sizes |= _delta_net(shape)
    elif family == "granitehybrid" and not shape.get("attention.head_count_kv", layer=index):
        sizes |= _mamba(shape)
    elif not shape.get("attention.head_count_kv", shape.kv_heads, index):
        sizes |= {
            "shortconv.in_proj.weight": (3 * width, width),
            "shortconv.conv.weight": (width, shape.get("shortconv.l_cache")),
            "shortconv.out_proj.weight": (width, width),
        }
    elif family == "deepseek2":
        sizes |= _latent_attention(shape)
    else:
        sizes |= _attention(shape, family, index)

    has_experts = shape.get("expert_count") and index >= shape.get("leading_dense_block_count")
    if has_experts:
        sizes |= _experts(shape, family)
    if not has_experts or family == "gemma4":
        hidden = shape.get("feed_forward_length", shape.feed_forward, index)
        if family not in ("gpt2", "phi3", "glm4"):
            sizes |= _weights(ffn_gate=(hidden, width))
        up = 2 * hidden if family in ("phi3", "glm4") else hidden
        sizes |= _weights(ffn_up=(up, width), ffn_down=(width, hidden))

    if size := shape.get("embedding_length_per_layer_input"):
        sizes |= _weights(inp_gate=(size, width), proj=(width, size), post_norm=(width,))
    if family == "gemma4":
        sizes |= _weights(layer_output_scale=(1,))
    if is_draft and family == "qwen35":
        sizes["nextn.eh_proj.weight"] = width, 2 * width
        sizes |= {f"nextn.{name}.weight": (width,) for name in ("enorm", "hnorm")}
    return sizes


def _nemotron_layer(shape: Shape, index: int) -> Sizes:
    width, sizes = shape.width, _weights(attn_norm=(shape.width,))
    if not (hidden := shape.get("feed_forward_length", layer=index)):
        attends = shape.get("attention.head_count_kv", layer=index)
        return sizes | (_attention(shape, "nemotron_h", index) if attends else _mamba(shape))
    if not (count := shape.get("expert_count")):
        return sizes | _weights(ffn_up=(hidden, width), ffn_down=(width, hidden))
    shared, latent = shape.get("expert_shared_feed_forward_length"), shape.get("moe_latent_size")
    if latent:
        sizes |= _weights(ffn_latent_down=(latent, width), ffn_latent_up=(width, latent))
    hidden = shape.get("expert_feed_forward_length")
    return (
        sizes
        | {"exp_probs_b.bias": (count,)}
        | _weights(
            ffn_gate_inp=(count, width),
            ffn_up_exps=(count, hidden, latent or width),
            ffn_down_exps=(count, latent or width, hidden),
            ffn_up_shexp=(shared, width),
            ffn_down_shexp=(width, shared),
        )
    )


def _mamba(shape: Shape) -> Sizes:
    inner, heads = shape.get("ssm.inner_size"), shape.get("ssm.time_step_rank")
    groups = shape.get("ssm.group_count")
    channels = inner + 2 * groups * shape.get("ssm.state_size")
    by_head = {"ssm_dt.bias": (heads,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}
    return (
        {"ssm_conv1d.bias": (channels,)}
        | by_head
        | _weights(
            ssm_in=(inner + channels + heads, shape.width),
            ssm_conv1d=(channels, shape.get("ssm.conv_kernel")),
            ssm_norm=(groups, inner // groups),
            ssm_out=(shape.width, inner),
        )
    )


def _attention(shape: Shape, family: str, index: int) -> Sizes:
    slides = family == "gemma4" and shape.get("attention.sliding_window_pattern", layer=index)
    size = shape.get("attention.key_length_swa") if slides else shape.head_size
    value_size = size if slides else shape.get("attention.value_length", size)
    kv_heads = shape.get("attention.head_count_kv", shape.kv_heads, index)
    queries, keys, values = shape.heads * size, kv_heads * size, kv_heads * value_size
    sizes: Sizes = {}
    if family in ("qwen3", "qwen3vl", "qwen35", "gemma3", "gemma4", "lfm2", "lfm3", "muse-glimmer"):
        sizes |= _weights(attn_q_norm=(size,), attn_k_norm=(size,))
    if family in ("lfm3", "muse-glimmer"):
        sizes |= _weights(attn_gate=(shape.heads if family == "lfm3" else queries, shape.width))
    if family == "gpt-oss":
        sizes |= _weights(attn_sinks=(shape.heads,))
    if family in ("gpt2", "phi3"):
        sizes |= _weights(attn_qkv=(queries + keys + values, shape.width))
    else:
        sizes |= _weights(attn_q=(queries * (2 if family == "qwen35" else 1), shape.width))
        sizes |= _weights(attn_k=(keys, shape.width), attn_v=(values, shape.width))
    if index >= shape.layers - shape.get("attention.shared_kv_layers"):
        del sizes["attn_k.weight"], sizes["attn_v.weight"], sizes["attn_k_norm.weight"]
    elif family == "gemma4" and shape.get("expert_count") and not slides:
        del sizes["attn_v.weight"]
    return sizes | _weights(attn_output=(shape.width, shape.heads * value_size))


def _latent_attention(shape: Shape) -> Sizes:
    """A file that lacks the `_mla` keys is an older one, with one matrix for keys and values."""
    width, heads, rank = shape.width, shape.heads, shape.get("attention.kv_lora_rank")
    rotated = shape.get("rope.dimension_count")
    key = shape.get("attention.key_length_mla", shape.head_size)
    value = shape.get("attention.value_length_mla", shape.get("attention.value_length"))
    sizes = _weights(attn_kv_a_mqa=(rank + rotated, width), attn_kv_a_norm=(rank,))
    if low := shape.get("attention.q_lora_rank"):
        sizes |= _weights(attn_q_a=(low, width), attn_q_a_norm=(low,), attn_q_b=(heads * key, low))
    else:
        sizes |= _weights(attn_q=(heads * key, width))
    if shape.get("attention.key_length_mla"):
        sizes |= _weights(attn_k_b=(heads, rank, key - rotated), attn_v_b=(heads, value, rank))
    else:
        sizes |= _weights(attn_kv_b=(heads * (key - rotated + value), rank))
    return sizes | _weights(attn_output=(width, heads * value))


def _inkling_layer(shape: Shape, index: int) -> Sizes:
    width, heads, taps = shape.width, shape.heads, shape.get("shortconv.l_cache")
    kv_heads = shape.get("attention.head_count_kv", shape.kv_heads, index)
    queries, keys = heads * shape.head_size, kv_heads * shape.head_size
    features = shape.get("attention.relative_length")
    slides = shape.get("attention.sliding_window_pattern", layer=index)
    extent = shape.get("attention.sliding_window" if slides else "attention.relative_extent")
    norms = ["attn_norm"] if slides else [f"attn_{name}_inp_norm" for name in "qkv"]
    sizes = _weights(
        **dict.fromkeys([*norms, "ffn_norm", "ffn_res_query"], (width,)),
        **dict.fromkeys(("attn_q", "attn_gate"), (queries, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, width)),
        **dict.fromkeys(("attn_k_conv", "attn_v_conv"), (keys, taps)),
        **dict.fromkeys(("attn_post_conv", "ffn_post_conv"), (width, taps)),
        attn_rel=(heads * features, width),
        attn_rel_bias=(extent, features),
        attn_rel_clip=(heads, features),
        attn_q_clip=(heads, shape.head_size),
        attn_sink_proj=(heads, width),
        attn_output=(width, queries),
    )
    if not slides:
        sizes |= _weights(**{f"attn_{name}_conv_proj": (kv_heads * taps, width) for name in "kv"})
    if index:
        sizes |= _weights(attn_res_query=(width,) if slides else (3, width))
    if shape.get("loop.start") <= index < shape.get("loop.end"):
        rank = shape.get("loop.gate_rank")
        sizes |= _weights(loop_msg_query=(4, width))
        parts = {"down": (rank, 2 * width), "gain": (width, rank), "forget": (width, rank)}
        for reader in "q", "k", "v", "ffn":
            sizes |= _weights(**{f"loop_{reader}_ctrl_{part}": s for part, s in parts.items()})
    return sizes | _experts(shape, "inkling2")


def _delta_net(shape: Shape) -> Sizes:
    heads, size, width = shape.get("ssm.time_step_rank"), shape.get("ssm.state_size"), shape.width
    channels = (2 * shape.get("ssm.group_count") + heads) * size
    inputs = _weights(attn_qkv=(channels, width), attn_gate=(heads * size, width))
    rates = _weights(ssm_alpha=(heads, width), ssm_beta=(heads, width))
    is_next = shape.architecture == "qwen3next"
    if shape.merged:
        inputs = {
            f"{'ssm_in' if is_next else 'attn_qkv_gate'}.weight": (channels + heads * size, width)
        }
    if shape.merged or is_next:
        rates = {f"{'ssm_ba' if is_next else 'ssm_beta_alpha'}.weight": (2 * heads, width)}
    return {
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        **inputs,
        "ssm_conv1d.weight": (channels, shape.get("ssm.conv_kernel")),
        **rates,
        **_weights(ssm_norm=(size,), ssm_out=(width, heads * size)),
    }


def _experts(shape: Shape, family: str) -> Sizes:
    count, width = shape.get("expert_count"), shape.width
    is_whole = family.startswith(("llama", "granite"))
    implied = shape.feed_forward // (1 if is_whole else shape.get("expert_used_count"))
    hidden = shape.get("expert_feed_forward_length", implied)
    sizes = _weights(ffn_gate_inp=(count, width), ffn_down_exps=(count, width, hidden))
    if shape.fused_experts:
        sizes |= _weights(ffn_gate_up_exps=(count, 2 * hidden, width))
    else:
        sizes |= _weights(ffn_gate_exps=(count, hidden, width), ffn_up_exps=(count, hidden, width))
    implied = shape.get("expert_shared_count") * hidden if family == "deepseek2" else 0
    if shared := shape.get("expert_shared_feed_forward_length", implied):
        sizes |= _weights(ffn_gate_inp_shexp=(width,)) if family == "qwen35" else {}
        sizes |= _weights(
            ffn_gate_shexp=(shared, width),
            ffn_up_shexp=(shared, width),
            ffn_down_shexp=(width, shared),
        )
    if family in ("lfm2", "inkling2") or shape.get("expert_gating_func") == 2:
        sizes["exp_probs_b.bias"] = (count,)
    if family == "gemma4":
        norms = "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
        sizes |= _weights(**dict.fromkeys(norms, (width,)))
        sizes |= {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (count,)}
    return sizes
