"""Families that `convert` does not write, against transformers on the same random weights.

Each test lays a checkpoint out as llama.cpp's converter does, under a tiny model's keys.
"""

import re

import numpy as np
import pytest
from gguf import MODEL_ARCH_NAMES, TensorNameMap

from jmodels_cli import Model
from jmodels_cli.files.safetensors import neighbouring_pairs
from jmodels_cli.generation.embedding import Text
from random_model import as_type, write_model
from reference import mean_kl
from tiny import PROMPT, TINY, VOCABULARY, YARN, varied
from tiny_encoders import ENCODERS, write_encoder

TOKENS = PROMPT[:160]
RENAMED = {"e_score_correction_bias": "e_score_correction.bias", "dt_bias": "dt_proj.bias"}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = EXPERTS | {
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 64,
    "q_lora_rank": 96,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
SCALED = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "rope_theta": 1e4,
}
CASES = {
    "glm4": (TINY["glm4"], "glm4", {"head_dim": 32}),
    "deepseek2": (
        varied(TINY["deepseek2-old"], {"expert_gating_func": 2, "expert_weights_norm": True}),
        "deepseek_v3",
        LATENT
        | {
            "routed_scaling_factor": 1.0,
            "rope_parameters": SCALED | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "qwen3next": (
        TINY["qwen3next-old"],
        "qwen3_next",
        EXPERTS
        | {
            "head_dim": 32,
            "partial_rotary_factor": 0.5,
            "num_experts": 6,
            "shared_expert_intermediate_size": 64,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
        },
    ),
    "yarn": (
        varied(
            TINY["qwen3"],
            YARN
            | {
                f"rope.scaling.yarn_{key}": value
                for key, value in (("truncate", False), ("attn_factor", 1.4), ("beta_fast", 8.0))
            },
        ),
        "qwen3",
        {
            "head_dim": 32,
            "rope_parameters": SCALED
            | {"truncate": False, "attention_factor": 1.4, "beta_fast": 8},
        },
    ),
    "rope_pattern": (
        varied(TINY["smollm3"], {"attention.rope_pattern": [True, False, True, True]}),
        "smollm3",
        {
            "no_rope_layers": [1, 0, 1, 1],
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        },
    ),
}


def random_model(transformers, auto, shape, kind, settings):
    import torch

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=shape.width,
        intermediate_size=shape.feed_forward,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=1024,
        rms_norm_eps=1e-6,
        tie_word_embeddings=shape.tied,
        initializer_range=0.12,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        **settings,
    )
    model = auto.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return model, model(torch.tensor([TOKENS]))[0][0].detach().numpy()


def laid_out(model, shape):
    [architecture] = (key for key, name in MODEL_ARCH_NAMES.items() if name == shape.architecture)
    names, tensors = TensorNameMap(architecture, shape.layers), {}
    for name, tensor in model.state_dict().items():
        values = tensor.numpy()
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        if experts := re.search(r"layers\.(\d+)\.mlp\.experts\.(\w+)_proj", name):
            name = f"blk.{experts[1]}.ffn_{experts[2]}_exps.weight"
        else:
            name = names.get_name(name, (".weight", ".bias"))
        if shape.architecture == "qwen3next":
            values = -np.exp(values) if name.endswith("ssm_a") else values.squeeze()
            values = values + 1 if re.search(r"(?<!ssm_)norm\.weight", name) else values
        if shape.architecture == "smollm3" and re.search("attn_[qk]", name):
            values = values[neighbouring_pairs(len(values), shape.head_size)]
        tensors[name] = np.ascontiguousarray(values)
    return tensors


def replacing(tensors):
    return lambda _, found: (found.clear(), found.update(tensors))


@pytest.mark.parametrize("name", CASES)
def test_logits(transformers, tmp_path, name):
    shape = CASES[name][0]
    theirs, expected = random_model(transformers, transformers.AutoModelForCausalLM, *CASES[name])
    path = write_model(tmp_path / "m", shape, as_type("F32"), replacing(laid_out(theirs, shape)))
    with Model.load(path) as model:
        assert mean_kl(expected, model.logits(TOKENS)) < 1e-5 < mean_kl(expected[1:], expected[:-1])


def test_modern_bert(transformers, tmp_path):
    shape, bases = ENCODERS["modern-bert"], {"full_attention": 1.6e5, "sliding_attention": 1e3}
    ropes = {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()}
    settings = {
        "local_attention": 100,
        "norm_eps": 1e-12,
        "rope_parameters": ropes,
        "cls_token_id": 1,
        "sep_token_id": 2,
    }
    theirs, states = random_model(
        transformers, transformers.AutoModel, shape, "modernbert", settings
    )
    path = write_encoder(tmp_path / "m", "modern-bert", edit=replacing(laid_out(theirs, shape)))
    with Model.load(path) as model:
        [found] = model._loaded.embedder.vectors([Text(TOKENS)])
    np.testing.assert_allclose(found, states[0] / np.linalg.norm(states[0]), atol=3e-4)
