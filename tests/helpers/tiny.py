"""Small seeded models that use their architectures' awkward features."""

import itertools
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize

from jmodels_cli.engine.native import FORMATS
from jmodels_cli.measure import fixed_tokens
from random_model import as_type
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


def varied(shape, keys, **changes):
    return replace(shape, keys=shape.keys | keys, **changes)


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
    "lfm2": Shape(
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
    ),
    "smollm3": Shape("smollm3", 4, 64, 96, 4, 2, 16, VOCABULARY, "gpt2"),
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

# Where each stored block keeps its float16 scales.
SCALE_OFFSETS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}


def random_rows(random, name, rows, columns, fill=None, rms=None):
    """Stored rows with random scales, or equal ones that give the weights this `rms`. Codes and
    bit planes are random too, or all `fill`."""
    kind = GGMLQuantizationType[name]
    block, size = GGML_QUANT_SIZES[kind]
    if block == 1:
        return as_type(name)("", random.normal(0, 0.05, (rows, columns)).astype("f"))[0].view("B")
    blocks = random.integers(256, size=(rows * columns // block, size), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    for offset in SCALE_OFFSETS.get(name, (0,)):
        # From subnormal halves up.
        scales = random.normal(0, 1, (len(blocks), 1)) * 10 ** random.uniform(
            -6, -3, (len(blocks), 1)
        )
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    if rms:
        for scale in 1, None:
            scale = scale or rms / dequantize(blocks, kind).std()
            for offset in SCALE_OFFSETS.get(name, (0,)):
                blocks[:, offset : offset + 2] = np.array([scale], np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = random.integers(105, 122, len(blocks))
    assert np.isfinite(dequantize(blocks, kind)).all()
    return blocks.reshape(rows, -1)


def mixed_types(skipped=0):
    """An encoder that gives each matrix the next format that fits its width."""
    random = np.random.default_rng(0)
    names = itertools.islice(itertools.cycle(reversed(FORMATS)), skipped, None)

    def encode(_, values):
        *outer, columns = values.shape
        name = next(name for name in names if columns % FORMATS[name].columns == 0)
        if name.endswith("_K") or name.startswith("IQ"):  # the gguf package cannot write these
            rows = random_rows(random, name, values.size // columns, columns, rms=values.std())
            return rows.reshape(*outer, -1), GGMLQuantizationType[name]
        return as_type(name)("", values)

    return encode
