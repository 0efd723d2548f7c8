"""Each tiny model against llama.cpp, and the promise that its logits never move."""

from pathlib import Path

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.architectures import BUILDERS
from jmodels_cli.engine.native import KERNELS
from random_model import as_type, write_model
from reference import mean_kl
from support import assert_same_bits
from tiny import PROMPT, REFERENCE_ROWS, TINY

REFERENCES = np.load(Path(__file__).parents[1] / "data" / "llama_cpp_logits.npz")


def logits(path, tokens=PROMPT, rows=None, **options):
    with Model.load(path, **options) as model:
        return model.logits(tokens, rows=rows)


def test_every_architecture_has_a_tiny_model():
    assert {shape.architecture for shape in TINY.values()} == set(BUILDERS)


@pytest.mark.parametrize("name", TINY)
def test_logits_match_llama_cpp(tiny, name):
    assert mean_kl(REFERENCES[name], logits(tiny(name, "F32"), rows=REFERENCE_ROWS)) < 1e-4


@pytest.mark.parametrize(
    ("key", "wrong"),
    [
        ("attention.sliding_window", 149),
        ("rope.scaling.factor", 4.0),
        ("rope.freq_base_swa", 1.2e4),
    ],
)
def test_the_reference_would_catch_a_small_mistake(tmp_path, key, wrong):
    path = write_model(
        tmp_path / "m",
        TINY["gemma3"],
        as_type("F32"),
        lambda keys, _: keys.update({f"gemma3.{key}": wrong}),
    )
    assert mean_kl(REFERENCES["gemma3"], logits(path, rows=REFERENCE_ROWS)) > 1e-4


@pytest.mark.parametrize("name", TINY)
def test_logits_never_move(tiny, name):
    path = tiny(name, "mixed")
    expected = logits(path, threads=1)
    for isa in KERNELS:
        assert_same_bits(logits(path, isa=isa, threads=2, batch_size=37), expected)
    for threads, batch_size in (1, 1), (2, 1), (3, 5), (8, 8), (5, 300):
        assert_same_bits(logits(path, threads=threads, batch_size=batch_size), expected)
    rows = [299, 3, -2, 3, 131]
    assert_same_bits(logits(path, rows=rows, batch_size=64), expected[rows])


@pytest.mark.parametrize(
    ("name", "kind"), [("gemma3", "Q5_1"), *((name, "mixed") for name in TINY)]
)
def test_precise_equals_dequantize(tiny, name, kind):
    path, tokens = tiny(name, kind), PROMPT[:160]
    expected = logits(path, tokens, policy="dequantize")
    assert_same_bits(logits(path, tokens, policy="precise"), expected)
    assert_same_bits(logits(path, tokens[:9], policy="precise", batch_size=1), expected[:9])
    assert mean_kl(expected, logits(path, tokens)) < 0.02


@pytest.mark.parametrize("kind", ["Q8_0", "mixed"])
def test_per_channel_is_lossy_but_never_moves(tiny, kind):
    path, options = tiny("gemma3", kind), {"tokens": PROMPT[:40], "policy": "per-channel"}
    expected = logits(path, **options)
    assert 0 < mean_kl(logits(path, PROMPT[:40]), expected) < 0.05
    for isa in KERNELS:
        for batch_size in 1, 13:
            assert_same_bits(logits(path, isa=isa, batch_size=batch_size, **options), expected)


@pytest.mark.parametrize("kind", ["MXFP4", "TQ2_0"])
def test_other_types_fall_back_with_a_notice(tiny, kind, caplog):
    path = tiny("gemma3-capped", kind)
    fallback = logits(path, PROMPT[:9])
    assert kind in caplog.text and "MiB" in caplog.text
    assert_same_bits(fallback, logits(path, PROMPT[:9], policy="dequantize"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda k, t: k.update({"llama.attention.head_count_kv": 3}), "cannot share"),
        (lambda k, t: k.update({"llama.attention.head_count": 0}), "head_count must be"),
        (lambda k, t: k.update({"llama.attention.key_length": 1024}), "limit is 512"),
        (lambda k, t: k.update({"llama.embedding_length": 96}), "metadata implies"),
        (lambda k, t: k.update({"llama.block_count": 1}), "blk.1"),
        (lambda k, t: k.update({"llama.block_count": "two"}), "block_count must be"),
        (lambda k, t: k.update({"llama.rope.scaling.type": "yarn"}), "yarn"),
        (lambda k, t: k.update({"llama.expert_count": 8}), "mixture of experts"),
        (lambda k, t: k.pop("llama.context_length"), "lacks the key llama.context_length"),
        (lambda k, t: t.pop("blk.1.ffn_up.weight"), "lacks the tensor blk.1.ffn_up"),
        (lambda k, t: t.update({"token_embd.weight": t["token_embd.weight"][:300]}), "only 300"),
        (lambda k, t: t["blk.0.attn_k.weight"].put(5, np.nan), "not finite"),
        (lambda k, t: t["blk.1.ffn_gate.weight"].put(5, np.inf), "not finite"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, edit, message):
    path = write_model(tmp_path / "m", TINY["llama"], as_type("F32"), edit)
    with pytest.raises(JModelsError, match=message):
        logits(path, [1, 2, 3])
