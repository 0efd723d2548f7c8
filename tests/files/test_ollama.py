"""A file with the quirks of Ollama's library gives the logits of the standard one.

The quirks are those that Ollama itself patches, in llama/compat/llama-ollama-compat.cpp.
"""

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.files.ollama import GEMMA3_TEMPLATE, GEMMA4_TEMPLATE, standardize
from jmodels_cli.system.sandbox import Sandbox
from random_model import as_type, write_model
from support import assert_same_bits
from tiny import PROMPT, TINY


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


@pytest.mark.parametrize(
    ("name", "quirks"),
    [("gemma3", gemma3), ("gemma4-experts", gemma4), ("qwen35", qwen35), ("lfm2", lfm2)],
)
def test_the_same_logits_and_no_notice(tiny, tmp_path, caplog, name, quirks):
    def edit(keys, tensors):
        quirks(keys, tensors)
        keys[f"{TINY[name].architecture}.vision.block_count"] = 1
        for extra in "v.blk.0.attn_q", "a.conv1d.0", "mm.input_projection", "mtp.fc":
            tensors[f"{extra}.weight"] = np.ones((32, 32), "f")

    path = write_model(tmp_path / "sha256-0", TINY[name], as_type("F32"), edit)
    with Model.load(path) as theirs, Model.load(tiny(name, "F32")) as standard:
        assert_same_bits(theirs.logits(PROMPT[:20]), standard.logits(PROMPT[:20]))
    assert not caplog.text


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


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            GEMMA3_TEMPLATE,
            "<bos><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
            "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            GEMMA4_TEMPLATE,
            "<bos><|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\nA<turn|>\n"
            "<|turn>user\nV<turn|>\n<|turn>model\n",
        ),
    ],
    ids=["gemma3", "gemma4"],
)
def test_the_templates_that_the_files_lack(template, expected):
    turns = ("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")
    messages = [{"role": role, "content": content} for role, content in turns]
    variables = {"messages": messages, "bos_token": "<bos>"}
    assert Sandbox("templates").run(template, variables, None) == {"text": expected}
