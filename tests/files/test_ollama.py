"""A file with the quirks of Ollama's library gives the logits of the standard one.

The quirks are those that Ollama itself patches, in llama/compat/llama-ollama-compat.cpp.
"""

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.files.ollama import standardize
from random_model import as_type, write_model
from support import assert_same_bits
from tiny import PROMPT, TINY
from tiny_encoders import TEXTS, write_encoder


def rename(tensors, old, new):
    for name in [name for name in tensors if old in name]:
        tensors[name.replace(old, new)] = tensors.pop(name)


def gemma3(keys, tensors):
    for key in "attention.layer_norm_rms_epsilon", "rope.scaling.type", "rope.scaling.factor":
        del keys[f"gemma3.{key}"]
    keys["gemma3.rope.global.freq_base"] = keys.pop("gemma3.rope.freq_base")
    keys.update({"gemma3.context_length": 131072, "gemma3.rope.local.freq_base": 1e4})
    for name, extra in ("tokens", "<image_soft_token>"), ("scores", 0.0), ("token_type", 3):
        keys[f"tokenizer.ggml.{name}"].append(extra)


def gemma4(keys, tensors):
    rename(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    for name in [name for name in tensors if "gate_up" in name]:
        gate, up = np.split(tensors.pop(name), 2, axis=1)
        tensors[name.replace("gate_up", "gate")] = gate.copy()
        tensors[name.replace("gate_up", "up")] = up.copy()


def qwen35(keys, tensors):
    rename(tensors, "ssm_dt.bias", "ssm_dt")
    keys["qwen35.attention.head_count_kv"] = [0, 0, 0, 2, 0]
    keys["qwen35.rope.dimension_sections"] = [3, 3, 2]
    keys.update({"qwen35.ssm.v_head_reordered": True, "qwen35.rope.mrope_interleaved": True})


def lfm2(keys, tensors):
    rename(tensors, "token_embd_norm", "output_norm")
    keys["lfm2.feed_forward_length"] = 144


def mistral3(keys, _):
    del keys["tokenizer.ggml.pre"]
    rename(keys, "yarn_log_multiplier", "mscale_all_dim")
    rename(keys, "attention.temperature_scale", "rope.scaling_beta")
    keys.update(
        {
            f"mistral3.rope.scaling.{k}": v
            for k, v in {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0}.items()
        }
    )


def called(name, keys):
    rename(keys, f"{keys['general.architecture']}.", f"{name}.")
    keys["general.architecture"] = name


def gptoss(keys, tensors):
    called("gptoss", keys)
    for key in "rope.scaling.type", "expert_feed_forward_length":
        del keys[f"gptoss.{key}"]
    rename(tensors, "attn_output", "attn_out")
    rename(tensors, "attn_sinks.weight", "attn_sinks")
    rename(tensors, "post_attention_norm", "ffn_norm")


def nemotron(keys, tensors):
    del keys["nemotron_h_moe.moe_latent_size"]
    rename(tensors, "latent_down", "latent_in")
    rename(tensors, "latent_up", "latent_out")


def glm4moelite(keys, _):
    called("glm4moelite", keys)
    for kind in "key", "value":
        plain = f"glm4moelite.attention.{kind}_length"
        keys[plain], keys[f"{plain}_mla"] = keys[f"{plain}_mla"], keys[plain]


def glmocr(keys, tensors):
    called("glmocr", keys)
    rename(keys, "dimension_sections", "mrope_section")
    rename(tensors, "post_attention_norm", "post_attn_norm")
    rename(tensors, "post_ffw_norm", "post_ffn_norm")


QUIRKS = {
    "gemma3": gemma3,
    "gemma4-experts": gemma4,
    "qwen35": qwen35,
    "lfm2": lfm2,
    "mistral3": mistral3,
    "gpt-oss": gptoss,
    "nemotron_h_moe-latent": nemotron,
    "deepseek2": glm4moelite,
    "glm4-ocr": glmocr,
    "qwen2vl": lambda keys, _: called("qwen25vl", keys),
}


@pytest.mark.parametrize(("name", "quirks"), QUIRKS.items())
def test_the_same_logits_and_no_notice(tiny, tmp_path, caplog, name, quirks):
    def edit(keys, tensors):
        quirks(keys, tensors)
        keys[f"{keys['general.architecture']}.vision.block_count"] = 1
        for extra in "v.blk.0.attn_q", "a.conv1d.0", "mm.input_projection", "mtp.fc":
            tensors[f"{extra}.weight"] = np.ones((32, 32), "f")

    path = write_model(tmp_path / "sha256-0", TINY[name], as_type("F32"), edit)
    with Model.load(path) as theirs, Model.load(tiny(name, "F32")) as standard:
        assert_same_bits(theirs.logits(PROMPT[:150]), standard.logits(PROMPT[:150]))
    assert not caplog.text


def test_embedding_gemma(tiny, tmp_path):
    def edit(keys, tensors):
        called("gemma3", keys)
        for key in [key for key in keys if "dense_" in key or "causal" in key]:
            del keys[key]
        keys["gemma3.rope.freq_base"] = 1e4
        for old, new in ("dense_2", "dense.0"), ("dense_3", "dense.1"), ("output_norm", "norm"):
            rename(tensors, old, new)

    path = write_encoder(tmp_path / "m", "gemma-embedding", edit=edit)
    with Model.load(path) as theirs, Model.load(tiny("gemma-embedding", "F32")) as standard:
        assert_same_bits(theirs.embed(TEXTS), standard.embed(TEXTS))
    write_encoder(path, "gemma-embedding", edit=lambda _, tensors: tensors.pop("dense_2.weight"))
    with pytest.raises(JModelsError, match="lacks EmbeddingGemma's dense layers"):
        Model.load(path)


def test_value_heads_in_another_order_are_refused(tmp_path):
    order = {"qwen35.ssm.v_head_reordered": False}
    path = write_model(tmp_path / "m", TINY["qwen35"], as_type("F32"), lambda k, _: k.update(order))
    with pytest.raises(JModelsError, match="v_head_reordered"):
        Model.load(path)


def test_mislabelled_tokenizers():
    gemma = {"general.architecture": "gemma4", "tokenizer.ggml.model": "llama"}
    standardize(keys := gemma | {"tokenizer.ggml.merges": []}, {})
    assert keys["tokenizer.ggml.model"] == "gemma4"
    tokens = [b""] * 128009 + [b"<|eot_id|>"]
    standardize(keys := {"general.architecture": "llama", "tokenizer.ggml.tokens": tokens}, {})
    assert keys["tokenizer.ggml.pre"] == "llama-bpe"
    standardize(keys := {"general.architecture": "mistral3"}, {})
    assert keys["tokenizer.ggml.pre"] == "tekken"
    standardize(keys := {"general.architecture": "gemma3"}, {})
    assert keys["tokenizer.ggml.add_space_prefix"] is False
    table = "tokenizer.ggml.precompiled_charsmap"
    standardize(keys := {"general.architecture": "bert", table: [b"A", b"Q", b"I", b"="]}, {})
    assert keys[table].tolist() == [1, 2]
