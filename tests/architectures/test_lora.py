"""LoRA adapters against llama.cpp, and what is refused. test_against_transformers.py has PEFT."""

import json
from pathlib import Path

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.files.adapters import open_adapter
from jmodels_cli.files.gguf_file import GGUFFile
from raw_folder import RawFolder, peft_adapter
from reference import mean_kl
from support import assert_refused, assert_same_bits, invoke
from tiny import PROMPT, REFERENCE_ROWS
from tiny_adapters import ADAPTED, SCALE, write_adapter

REFERENCES = np.load(Path(__file__).with_name("llama_cpp_logits.npz"))
QUERIES = "blk.0.attn_q.weight"


def logits(path, tokens=PROMPT[:40], rows=None, **options):
    with Model.load(path, **options) as model:
        return model.logits(tokens, rows=rows)


@pytest.mark.parametrize("name", ADAPTED)
def test_logits_match_llama_cpp(tiny, tmp_path, name):
    adapter, expected = write_adapter(tmp_path / "a", name), REFERENCES[f"{name} with LoRA"]
    found = logits(tiny(name, "F32"), PROMPT, REFERENCE_ROWS, lora=adapter, lora_scale=SCALE)
    assert mean_kl(expected, found) < 1e-4 and mean_kl(expected, REFERENCES[name]) > 1e-2


@pytest.mark.parametrize("name", ["llama3", "gpt-oss"])
def test_logits_never_move(tiny, tmp_path, name):
    path, adapter = tiny(name, "mixed"), write_adapter(tmp_path / "a", name)
    expected = logits(path, lora=adapter, threads=1)
    for isa, batch_size in zip(KERNELS, [7, 1, 13, 2, 3], strict=False):
        assert_same_bits(logits(path, lora=adapter, isa=isa, batch_size=batch_size), expected)
    assert np.array_equal(logits(path, lora=adapter, lora_scale=0), logits(path))


def test_an_adapter_and_its_scale_join_the_prompt_caches_key(tiny, tmp_path):
    def cached(*options):
        done = invoke("run", tiny(), "-p", "lora " * 150, "-n", 1, "--json", *options)
        return json.loads(done.stdout)["cached_tokens"] > 0

    adapter = write_adapter(tmp_path / "a", "llama")
    assert [cached(), cached("--lora", adapter), cached("--lora", adapter)] == [False, False, True]
    assert not cached("--lora", adapter, "--lora-scale", 0.5)
    write_adapter(adapter, "llama", lambda _, tensors: tensors[f"{QUERIES}.lora_a"].put(0, 1))
    assert not cached("--lora", adapter) and cached()


@pytest.mark.parametrize("command", ["verify", "info", "bench -p 2 -n 1 -r 1", "perplexity -c 8"])
def test_every_command_that_computes_applies_it(tiny, tmp_path, command):
    name, *options = command.split()
    done = invoke(
        name,
        tiny(),
        *options,
        "--lora",
        write_adapter(tmp_path / "a", "llama3"),
        stdin=b"a b c d e f g h i",
    )
    assert_refused(done, "the adapter is for another model")


@pytest.mark.parametrize("trunk", ["model", "backbone"])
def test_either_name_for_nemotrons_trunk_is_known(tiny, tmp_path, trunk):
    adapter = peft_adapter()
    header = adapter.files["adapter_model.safetensors"]
    renamed(header, "model.layers.0.self_attn", f"{trunk}.layers.1.mixer")
    found = open_adapter(adapter.write(tmp_path / "a"), None, GGUFFile(tiny("nemotron_h")))
    assert found.scales == {"blk.1.attn_q.weight": 2, "blk.1.attn_v.weight": 1}


def renamed(tensors, old, new):
    for name in [name for name in tensors if old in name]:
        tensors[name.replace(old, new)] = tensors.pop(name)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda k, t: k.update({"general.architecture": "qwen3"}), "for a qwen3 model"),
        (lambda k, t: k.update({"adapter.type": "control_vector"}), "not a LoRA adapter"),
        (lambda k, t: k.update({"adapter.alora.invocation_tokens": "1"}), "activated LoRA"),
        (lambda k, t: k.update({"adapter.lora.alpha": np.nan}), "alpha must be"),
        (lambda k, t: t.pop(f"{QUERIES}.lora_b"), "not one of a pair"),
        (lambda k, t: t.update({"output_norm.weight": np.ones(64, "f")}), "not one of a pair"),
        (lambda k, t: t.update({f"{QUERIES}.lora_a": np.ones((5, 64), "f")}), "another model"),
        (lambda k, t: t[f"{QUERIES}.lora_b"].put(3, np.inf), "not finite"),
        (lambda k, t: renamed(t, "blk.1.", "blk.2."), "not a matrix of this model"),
        (lambda k, t: t.clear(), "changes nothing"),
    ],
)
def test_a_bad_gguf_adapter_is_refused(tiny, tmp_path, edit, message):
    with pytest.raises(JModelsError, match=message):
        logits(tiny(), lora=write_adapter(tmp_path / "a", "llama", edit))


@pytest.mark.parametrize(
    ("config", "module", "message"),
    [
        ({"use_dora": True}, None, "use_dora; merge it"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "init_lora_weights"),
        ({"peft_type": "IA3"}, None, "not LoRA"),
        ({"lora_alpha": "8"}, None, "lora_alpha must be"),
        ({"alpha_pattern": {"(": 1}}, None, "alpha_pattern"),
        ({"alpha_pattern": [1]}, None, "malformed"),
        ({"alpha_pattern": {".{200000}": 1}}, None, "too complex"),
        ({"alpha_pattern": {"((.{60}){60}){60}": 1}}, None, "too complex"),
        ({"alpha_pattern": {"(" * 15 + "a" + ")+" * 15: 1}}, None, "too complex"),
        ({"alpha_pattern": {"(?x).{200 000}": 1}}, None, "too complex"),
        ({"alpha_pattern": {f"{n}.{{9000}}": 1 for n in range(20)}}, None, "too complex"),
        ({}, "lm_head.weight", "replaces all of"),
        ({}, "model.layers.0.mlp.up_proj.lora_A.weight", "only one of the two"),
    ],
)
def test_a_bad_peft_folder_is_refused(tmp_path, config, module, message):
    base, adapter = RawFolder.make().write(tmp_path / "base"), peft_adapter(module)
    adapter.files["adapter_config.json"] |= config
    with pytest.raises(JModelsError, match=message):
        logits(base, [1], lora=adapter.write(tmp_path / "adapter"))


def test_a_pattern_may_have_ordinary_repeats(tmp_path):
    base = RawFolder.make().write(tmp_path / "base")
    found = []
    for at, pattern in enumerate(["v_proj", r"layers\.\d{1,2}\.(\w+\.)+(v|w){1}_[a-z]{4}", "none"]):
        adapter = peft_adapter()
        adapter.files["adapter_config.json"]["alpha_pattern"] = {pattern: 2}
        found.append(logits(base, [1], lora=adapter.write(tmp_path / str(at))).tobytes())
    assert found[0] == found[1] != found[2]


def test_mistakes_on_the_command_line(tiny, tmp_path):
    adapter, folder = write_adapter(tmp_path / "a", "llama"), peft_adapter().write(tmp_path / "f")
    for given in adapter, folder:
        assert_refused(invoke("run", given, "hi"), "give it as --lora")
    assert_refused(invoke("run", tiny(), "hi", "--lora", tiny()), "not a LoRA adapter")
    assert_refused(invoke("run", tiny(), "hi", "--lora", tmp_path), "no adapter_config.json")
    assert_refused(invoke("run", tiny(), "hi", "--lora", tmp_path / "b"), "does not exist")
    assert_refused(invoke("run", tiny(), "hi", "--lora-scale", 2), "no adapter")
    done = invoke("run", tiny(), "hi", "--lora", adapter, "--lora", adapter)
    assert done.returncode == 2 and "one adapter" in done.stderr
