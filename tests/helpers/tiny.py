"""Small seeded models that use their architectures' awkward features."""

import itertools
from dataclasses import replace

import numpy as np

from jmodels_cli.engine.native import FORMATS
from jmodels_cli.files.tensor_types import BLOCKS, TYPES, BonsaiType, dequantize
from jmodels_cli.measure import fixed_tokens
from random_model import SCALE_OFFSETS, as_type, random_blocks, set_scales
from shapes import Shape

VOCABULARY = 331
OMITTED = dict.fromkeys(("attention.key_length", "attention.value_length"))
EXPERTS = {"expert_count": 6, "expert_used_count": 2}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 256,
}
QWEN35 = Shape(
    "qwen35",
    5,
    64,
    96,
    4,
    2,
    32,
    VOCABULARY,
    "gpt2",
    keys={
        "rope.dimension_count": 16,
        "rope.dimension_sections": [3, 3, 2, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 32,
        "ssm.group_count": 2,
        "ssm.time_step_rank": 6,
        "ssm.inner_size": 192,
    },
)
GEMMA4 = Shape(
    "gemma4",
    6,
    64,
    96,
    4,
    1,
    64,
    VOCABULARY,
    keys={
        "attention.sliding_window": 150,
        "attention.sliding_window_pattern": [True, True, False] * 2,
        "attention.key_length_swa": 32,
        "attention.value_length_swa": 32,
        "rope.dimension_count_swa": 32,
        "rope.freq_base": 1e6,
        "embedding_length_per_layer_input": 0,
    },
    rope_divisors=("rope_freqs",),
)
PHI3 = Shape(
    "phi3",
    2,
    96,
    80,
    4,
    2,
    24,
    VOCABULARY,
    keys={
        **OMITTED,
        "rope.dimension_count": 18,
        "rope.scaling.original_context_length": 256,
        "rope.scaling.attn_factor": 1.19,
        "attention.sliding_window": 100,
    },
    rope_divisors=("rope_factors_long", "rope_factors_short"),
)
GRANITE = Shape(
    "granite",
    2,
    64,
    96,
    4,
    2,
    16,
    VOCABULARY,
    "gpt2",
    keys={
        "attention.scale": 0.4,
        "embedding_scale": 3.0,
        "residual_scale": 0.6,
        "logit_scale": 1.3,
    },
)
# A head is no multiple of a vector, and two groups share the heads.
MAMBA = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 8,
    "ssm.inner_size": 192,
}
NEMOTRON = Shape(
    "nemotron_h",
    5,
    64,
    0,
    4,
    0,
    32,
    VOCABULARY,
    "gpt2",
    keys={
        **MAMBA,
        "attention.head_count_kv": [0, 0, 2, 0, 0],
        "feed_forward_length": [0, 96, 0, 0, 64],
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": 1e-5,
        "rope.dimension_count": 32,
        "rope.scaling.finetuned": False,
    },
    tied=False,
)
NEMOTRON_EXPERTS = {
    **EXPERTS,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 64,
    "expert_shared_count": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1.5,
}
LFM2 = Shape(
    "lfm2",
    4,
    64,
    96,
    4,
    0,
    16,
    VOCABULARY,
    "gpt2",
    keys={"attention.head_count_kv": [0, 2, 0, 0], "shortconv.l_cache": 3},
)
QWEN3VL = Shape(
    "qwen3vl",
    2,
    64,
    96,
    4,
    2,
    32,
    VOCABULARY,
    "gpt2",
    keys={"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 1},
)


def varied(shape, keys, **changes):
    return replace(shape, keys=shape.keys | keys, **changes)


BONSAI = varied(
    QWEN35,
    {"ssm.state_size": 64, "ssm.inner_size": 384},
    layers=4,
    width=128,
    feed_forward=256,
    rotated_in=64,
)
QWEN3NEXT = varied(
    QWEN35,
    {
        **EXPERTS,
        "expert_feed_forward_length": 32,
        "expert_shared_feed_forward_length": 64,
        "rope.dimension_sections": None,
    },
    architecture="qwen3next",
    layers=4,
    tied=False,
)
GLM4 = Shape(
    "glm4",
    2,
    64,
    96,
    4,
    2,
    32,
    VOCABULARY,
    "gpt2",
    keys={"rope.dimension_count": 16},
    biases=("attn_q", "attn_k", "attn_v"),
)
DEEPSEEK2 = Shape(
    "deepseek2",
    3,
    64,
    96,
    3,
    3,
    48,
    VOCABULARY,
    "gpt2",
    keys={
        **EXPERTS,
        "attention.kv_lora_rank": 64,
        "attention.value_length": 32,
        "rope.dimension_count": 16,
        "leading_dense_block_count": 1,
        "expert_feed_forward_length": 32,
        "expert_shared_count": 2,
        "expert_weights_scale": 1.0,
    },
    tied=False,
)
LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 80,
    "attention.value_length": 64,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 32,
    "attention.q_lora_rank": 96,
}
INKLING2 = Shape(
    "inkling2",
    4,
    64,
    0,
    4,
    2,
    32,
    VOCABULARY,
    "gpt2",
    keys={
        **EXPERTS,
        "feed_forward_length": None,
        "expert_feed_forward_length": 32,
        "expert_weights_scale": 1.5,
        "vocab_size": VOCABULARY,
        "vocab_size_unpadded": VOCABULARY,
        "attention.sliding_window": 100,
        "attention.sliding_window_pattern": [True, False] * 2,
        "attention.relative_length": 8,
        "attention.relative_extent": 200,
        "attention.relative_clip": 3.0,
        "attention.qk_clip": 6.0,
        "attention.log_scale_alpha": 0.3,
        "attention.log_scale_floor": 64,
        "attn_res.block_size": 2,
        "shortconv.l_cache": 4,
        "activation.situ_beta": 2.0,
        "activation.situ_linear_beta": 3.0,
        "final_logit_softcapping": 12.0,
    },
    tied=False,
    fused_experts=True,
    scales=("ffn_gate_up_exps", "ffn_down_exps"),
)
LOOP = {"loop.start": 2, "loop.end": 6, "loop.count": 3, "loop.gate_rank": 32}
# Over 16 random layers, a close choice of experts or sharp attention would amplify any rounding.
LOOP |= {"expert_count": 2, "attention.qk_clip": 3.0}

TINY = {
    "llama": Shape("llama", 2, 64, 96, 4, 2, 16, VOCABULARY),
    "llama3": Shape(
        "llama",
        2,
        256,
        512,
        8,
        2,
        32,
        VOCABULARY,
        "gpt2",
        keys={"rope.freq_base": 5e5},
        tied=False,
        rope_divisors=("rope_freqs",),
    ),
    # No width is a multiple of a vector.
    "llama-ragged": Shape(
        "llama",
        2,
        60,
        172,
        3,
        3,
        20,
        VOCABULARY,
        keys={"rope.scale_linear": 2.0},
        biases=("attn", "ffn"),
    ),
    "gemma3": Shape(
        "gemma3",
        6,
        64,
        96,
        4,
        1,
        32,
        VOCABULARY,
        keys={
            "attention.sliding_window": 150,
            "rope.freq_base": 1e6,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        },
    ),
    "gemma3-capped": Shape(
        "gemma3",
        3,
        256,
        256,
        4,
        2,
        64,
        VOCABULARY,
        keys={
            "attention.sliding_window": 7,
            "attention.sliding_window_pattern": 2,
            "rope.freq_base_swa": 500.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    # 62 layers mark the 27B model, which scales attention differently.
    "gemma3-deep": Shape("gemma3", 62, 32, 32, 4, 2, 32, VOCABULARY),
    "mixtral": Shape("llama", 2, 64, 72, 4, 2, 16, VOCABULARY, keys=EXPERTS, tied=False),
    "qwen2": Shape(
        "qwen2",
        2,
        96,
        64,
        6,
        2,
        16,
        VOCABULARY,
        "gpt2",
        keys=OMITTED,
        tied=False,
        biases=("attn_q", "attn_k", "attn_v", "output"),
    ),
    "qwen3": Shape("qwen3", 2, 64, 96, 4, 2, 32, VOCABULARY, "gpt2", keys=YARN),
    "qwen3moe": Shape("qwen3moe", 2, 256, 512, 4, 2, 32, VOCABULARY, "gpt2", keys=EXPERTS),
    "qwen35": QWEN35,
    "qwen35moe": varied(
        QWEN35,
        {
            **EXPERTS,
            "feed_forward_length": None,
            "expert_feed_forward_length": 32,
            "expert_shared_feed_forward_length": 64,
            "full_attention_interval": 2,
            "nextn_predict_layers": 1,
            "ssm.state_size": 64,
            "ssm.inner_size": 384,
        },
        architecture="qwen35moe",
        fused_experts=True,
    ),
    "gemma4": varied(
        GEMMA4,
        {
            "attention.shared_kv_layers": 3,
            "embedding_length_per_layer_input": 32,
            "feed_forward_length": [64] * 3 + [128] * 3,
            "final_logit_softcapping": 6.0,
        },
    ),
    "gemma4-experts": varied(
        GEMMA4,
        {
            **EXPERTS,
            "expert_feed_forward_length": 40,
            "attention.head_count_kv": [2, 2, 1],
            "attention.sliding_window_pattern": [True, True, False],
        },
        layers=3,
        fused_experts=True,
    ),
    "gpt2": Shape(
        "gpt2",
        2,
        80,
        96,
        4,
        4,
        20,
        VOCABULARY,
        "gpt2",
        2048,
        {
            **OMITTED,
            "attention.head_count_kv": None,
            "attention.layer_norm_rms_epsilon": None,
            "attention.layer_norm_epsilon": 1e-3,
        },
        biases=("attn", "ffn"),
    ),
    "phi3": PHI3,
    "phi3-short": varied(PHI3, {"rope.scaling.original_context_length": 8192}),
    "lfm2": LFM2,
    "smollm3": Shape("smollm3", 4, 64, 96, 4, 2, 16, VOCABULARY, "gpt2"),
    "gemma2": Shape(
        "gemma2",
        3,
        64,
        96,
        4,
        2,
        32,
        VOCABULARY,
        keys={
            "attention.sliding_window": 150,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 9.0,
        },
    ),
    "gpt-oss": Shape(
        "gpt-oss",
        3,
        64,
        96,
        4,
        2,
        32,
        VOCABULARY,
        "gpt2",
        keys={**YARN, **EXPERTS, "expert_feed_forward_length": 72, "attention.sliding_window": 128},
        tied=False,
        biases=("attn", "ffn"),
    ),
    "granite": GRANITE,
    "granitemoe": varied(GRANITE, EXPERTS, architecture="granitemoe"),
    "granitehybrid": varied(
        GRANITE,
        {
            **EXPERTS,
            **MAMBA,
            "ssm.inner_size": 128,
            "ssm.group_count": 1,
            "expert_shared_feed_forward_length": 64,
            "attention.head_count_kv": [0, 2, 0],
            "rope.scaling.finetuned": False,
        },
        architecture="granitehybrid",
        layers=3,
    ),
    "lfm2moe": varied(
        LFM2,
        {
            **EXPERTS,
            "expert_feed_forward_length": 32,
            "expert_gating_func": 2,
            "leading_dense_block_count": 1,
        },
        architecture="lfm2moe",
    ),
    "mistral3": Shape(
        "mistral3",
        2,
        64,
        96,
        4,
        2,
        32,
        VOCABULARY,
        "gpt2",
        keys={
            **YARN,
            "rope.scaling.original_context_length": 128,
            "rope.scaling.yarn_log_multiplier": 0.7,
            "attention.temperature_scale": 0.2,
        },
        scales=("attn", "ffn"),
    ),
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": varied(
        NEMOTRON,
        NEMOTRON_EXPERTS | {"expert_weights_norm": True},
        architecture="nemotron_h_moe",
        scales=("ffn_up_exps", "ffn_down_exps", "ssm_in"),
    ),
    "nemotron_h_moe-latent": varied(
        NEMOTRON, NEMOTRON_EXPERTS | {"moe_latent_size": 32}, architecture="nemotron_h_moe"
    ),
    "qwen3vl": QWEN3VL,
    "qwen3vlmoe": varied(QWEN3VL, EXPERTS, architecture="qwen3vlmoe"),
    "qwen35-merged": varied(QWEN35, {}, layers=4, merged=True),
    "bonsai": varied(BONSAI, {}, tied=False),
    "bonsai-tied": BONSAI,
    "qwen2vl": varied(
        QWEN3VL,
        {"n_deepstack_layers": None},
        architecture="qwen2vl",
        width=128,
        biases=("attn_q", "attn_k", "attn_v"),
    ),
    "qwen3next": QWEN3NEXT,
    "qwen3next-old": varied(QWEN3NEXT, {}, merged=True),
    "glm4": GLM4,
    "glm4-ocr": varied(GLM4, {"rope.dimension_sections": [2, 3, 3, 0]}, biases=()),
    "lfm3": varied(
        LFM2,
        {
            "attention.head_count_kv": [0, 2, 0, 2],
            "attention.sliding_window": 150,
            "attention.sliding_window_pattern": [False, True, False, False],
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 500.0,
        },
        architecture="lfm3",
        rope_divisors=("rope_freqs",),
    ),
    "muse-glimmer": Shape(
        "muse-glimmer",
        4,
        64,
        96,
        4,
        2,
        32,
        VOCABULARY,
        "gpt2",
        keys={"attention.sliding_window": 150, "logit_scale": 0.7, "final_logit_softcapping": 8.0},
        tied=False,
    ),
    "deepseek2": varied(
        DEEPSEEK2,
        LATENT
        | {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.8},
    ),
    "deepseek2-old": varied(
        DEEPSEEK2, YARN | {"rope.scaling.yarn_log_multiplier": 0.0707, "attention.q_lora_rank": 96}
    ),
    "inkling2": INKLING2,
    "inkling2_loop": varied(
        INKLING2,
        LOOP | {"attention.sliding_window_pattern": [True, False] * 4},
        architecture="inkling2_loop",
        layers=8,
    ),
}

# These are not models in their own right, or differ from one only in how they draft.
DRAFTING = {
    "qwen35-mtp": varied(QWEN35, {"nextn_predict_layers": 1}),
    "gemma4-assistant": varied(
        GEMMA4,
        {
            "attention.sliding_window_pattern": [True, True, False],
            "attention.shared_kv_layers": 3,
            "nextn_predict_layers": 3,
            "embedding_length_out": 64,
        },
        architecture="gemma4-assistant",
        layers=3,
        width=32,
        heads=2,
    ),
}

# Past two pages and every window.
PROMPT = fixed_tokens(300, VOCABULARY)
REFERENCE_ROWS = [0, 1, 7, 8, 127, 128, 149, 150, 151, 256, 277, 299]


def merge(tensors, parts, name):
    """Joins the rows of some matrices in every layer, and their biases, as converters do."""
    for first in [key for key in tensors if f".{parts[0]}." in key]:
        keys = [first.replace(parts[0], part) for part in parts]
        if all(key in tensors for key in keys):
            axis = -1 if first.endswith("bias") else -2
            tensors[first.replace(parts[0], name)] = np.concatenate([*map(tensors.pop, keys)], axis)


def dequantized(stored, name):
    """By the gguf package, or for the types that it cannot read, by our own Python."""
    return dequantize(stored, TYPES[name])


def random_rows(random, name, rows, columns, fill=None):
    """Stored rows with random scales. Codes and bit planes are random too, or all `fill`."""
    block, size = BLOCKS[TYPES[name]]
    if block == 1:
        return as_type(name)("", random.normal(0, 0.05, (rows, columns)).astype("f"))[0].view("B")
    blocks = random.integers(256, size=(rows * columns // block, size), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    if name != "NVFP4":  # Any byte is a scale that it may have.
        # From subnormal halves up.
        scales = random.normal(0, 1, len(blocks)) * 10 ** random.uniform(-6, -3, len(blocks))
        set_scales(name, blocks, scales)
    for offset in SCALE_OFFSETS.get(name, ())[1:]:
        blocks[:, offset : offset + 2] = random.permutation(blocks[:, offset : offset + 2])
    assert np.isfinite(dequantized(blocks, name)).all()
    return blocks.reshape(rows, -1)


def mixed_types(skipped=0, bonsai=False):
    """An encoder that gives each matrix the next format that fits its width. Bonsai's are apart."""
    formats = [name for name in FORMATS if (name in BonsaiType.__members__) == bonsai]
    names = itertools.islice(itertools.cycle(reversed(formats)), skipped, None)
    seeds = itertools.count()

    def encode(_, values):
        name = next(name for name in names if values.shape[-1] % FORMATS[name].columns == 0)
        can_write = FORMATS[name].columns <= 32 and name != "IQ4_NL"  # as the gguf package is
        return (as_type(name) if can_write else random_blocks(name, next(seeds)))("", values)

    return encode
