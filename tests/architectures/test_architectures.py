"""Each tiny model against llama.cpp, and the promise that its logits never move."""

from pathlib import Path

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.architectures import BUILDERS
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.tensor_types import TYPES, dequantize
from random_model import as_type, random_blocks, write_model
from reference import mean_kl
from support import assert_same_bits
from tiny import PROMPT, REFERENCE_ROWS, TINY, varied
from tiny_encoders import ENCODERS

REFERENCES = np.load(Path(__file__).with_name("llama_cpp_logits.npz"))


def logits(path, tokens=PROMPT, rows=None, **options):
    with Model.load(path, **options) as model:
        return model.logits(tokens, rows=rows)


def slack(name):
    """Rounding can tip a close choice of experts."""
    return 3 if TINY[name].get("expert_count") else 1


def test_every_architecture_has_a_tiny_model():
    assert {shape.architecture for shape in (TINY | ENCODERS).values()} == set(BUILDERS)


@pytest.mark.parametrize("name", TINY)
def test_logits_match_llama_cpp(tiny, name):
    assert mean_kl(REFERENCES[name], logits(tiny(name, "F32"), rows=REFERENCE_ROWS)) < 1e-4


@pytest.mark.parametrize(
    ("name", "key", "wrong"),
    [
        ("gemma2", "attention.sliding_window", 149),
        ("gemma2", "attn_logit_softcapping", 4.0),
        ("gpt-oss", "attention.sliding_window", 127),
        ("granite", "attention.scale", 0.3),
        ("granite", "residual_scale", 0.5),
        ("granitehybrid", "rope.scaling.finetuned", True),
        ("lfm2moe", "expert_used_count", 3),
        ("mistral3", "attention.temperature_scale", 0.1),
        ("mistral3", "rope.scaling.yarn_log_multiplier", 1.0),
        ("nemotron_h_moe", "expert_weights_norm", False),
        ("nemotron_h_moe-latent", "expert_weights_scale", 1.2),
        ("gemma3", "attention.sliding_window", 149),
        ("gemma3", "rope.scaling.factor", 4.0),
        ("gemma3", "rope.freq_base_swa", 1.2e4),
        ("gemma4", "attention.sliding_window", 149),
        ("gemma4", "rope.freq_base", 1e5),
        ("gemma4", "rope.freq_base_swa", 1.2e4),
        ("gemma4-experts", "final_logit_softcapping", 0.0),
        ("gpt2", "attention.layer_norm_epsilon", 1e-5),
        ("lfm2", "rope.freq_base", 1.2e4),
        ("mixtral", "expert_used_count", 3),
        ("phi3", "rope.scaling.attn_factor", 1.1),
        ("phi3", "rope.scaling.original_context_length", 8192),
        ("qwen2", "rope.freq_base", 1.2e4),
        ("qwen3", "rope.scaling.original_context_length", 512),
        ("qwen3", "rope.scaling.type", "linear"),
        ("qwen35", "rope.dimension_count", 18),
        ("qwen35", "attention.layer_norm_rms_epsilon", 1e-5),
        ("qwen35moe", "expert_used_count", 3),
        ("qwen3moe", "rope.freq_base", 1.2e4),
        ("smollm3", "rope.freq_base", 1.2e4),
        ("deepseek2", "expert_weights_scale", 1.5),
        ("deepseek2-old", "rope.scaling.yarn_log_multiplier", 0.1),
        ("glm4", "rope.dimension_count", 18),
        ("inkling2", "attention.log_scale_alpha", 0.2),
        ("inkling2", "activation.situ_beta", 3.0),
        ("inkling2_loop", "loop.count", 2),
        ("lfm3", "attention.sliding_window", 149),
        ("muse-glimmer", "attention.sliding_window", 149),
    ],
)
def test_the_reference_would_catch_a_small_mistake(tmp_path, name, key, wrong):
    path = write_model(tmp_path / "m", varied(TINY[name], {key: wrong}), as_type("F32"))
    assert mean_kl(REFERENCES[name], logits(path, rows=REFERENCE_ROWS)) > 1e-4


def test_longrope_goes_by_the_context_size(tiny):
    short = logits(tiny("phi3-short", "F32"), PROMPT[:9])
    assert_same_bits(logits(tiny("phi3", "F32"), PROMPT[:9], ctx_size=256), short)
    assert not np.array_equal(logits(tiny("phi3", "F32"), PROMPT[:9], ctx_size=257), short)


def test_an_array_may_say_which_layers_are_recurrent(tiny, tmp_path):
    layers = {
        "qwen35.attention.recurrent_layers": [True, True, True, False, True],
        "qwen35.full_attention_interval": 2,
    }
    path = write_model(
        tmp_path / "m", TINY["qwen35"], as_type("Q8_0"), lambda k, _: k.update(layers)
    )
    assert_same_bits(logits(path, PROMPT[:9]), logits(tiny("qwen35"), PROMPT[:9]))


@pytest.mark.parametrize("name", TINY)
def test_only_an_unknown_key_gets_a_notice(tmp_path, caplog, name):
    keys = {"vocab_size": 331, "attention.causal": True, "zeal": 2}
    logits(write_model(tmp_path / "m", varied(TINY[name], keys), as_type("F32")), [1])
    assert caplog.messages == [
        f"jmodels does not use the model file's '{TINY[name].architecture}.zeal'"
    ]


# Between them, the quick ones have a window, recurrent layers and experts.
QUICK = "llama", "gemma3", "qwen35moe"


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TINY]
)
def test_logits_never_move(tiny, name):
    path = tiny(name, "mixed")
    expected = logits(path, threads=1)
    for isa in KERNELS:
        assert_same_bits(logits(path, isa=isa, threads=2, batch_size=37), expected)
    for threads, batch_size in (2, 1), (3, 5), (8, 8), (5, 300):
        assert_same_bits(logits(path, threads=threads, batch_size=batch_size), expected)
    rows = [299, 3, -2, 3, 131]
    assert_same_bits(logits(path, rows=rows, batch_size=64), expected[rows])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("gemma3", "Q5_1"), *((name, "mixed") for name in TINY)]
)
def test_precise_equals_dequantize(tiny, name, kind):
    path, tokens = tiny(name, kind), PROMPT[:160]
    expected = logits(path, tokens, policy="dequantize")
    assert_same_bits(logits(path, tokens, policy="precise"), expected)
    assert_same_bits(logits(path, tokens[:9], policy="precise", batch_size=1), expected[:9])
    # Inkling's random layers amplify rounding, and far more so when they loop.
    bound = {"inkling2": 0.2, "inkling2_loop": 0.5}.get(name, 0.02 * slack(name))
    assert mean_kl(expected, logits(path, tokens)) < bound


@pytest.mark.parametrize(
    ("name", "kind"),
    [("gemma3", "Q8_0"), ("gemma3", "mixed"), ("gemma4", "Q8_0"), ("qwen35moe", "Q8_0")],
)
def test_per_channel_is_lossy_but_never_moves(tiny, name, kind):
    path, options = tiny(name, kind), {"tokens": PROMPT[:40], "policy": "per-channel"}
    expected = logits(path, **options)
    assert 0 < mean_kl(logits(path, PROMPT[:40]), expected) < 0.05 * slack(name)
    for isa in KERNELS:
        for batch_size in 1, 13:
            assert_same_bits(logits(path, isa=isa, batch_size=batch_size, **options), expected)
    assert_same_bits(logits(path, rows=[3, 20], **options), expected[[3, 20]])


def test_a_type_that_no_model_stores_its_matrices_in_is_refused(tmp_path):
    path = write_model(
        tmp_path / "m", TINY["llama"], lambda _, values: (values.astype("i1"), TYPES["I8"])
    )
    with pytest.raises(JModelsError, match="has type I8"):
        logits(path, [1])


def test_what_was_stored_when_a_type_ran_as_float32_is_not_used(tiny):
    def key(kind, **options):
        with Model.load(tiny("gemma3-capped", kind), **options) as model:
            return model._loaded.weights.numerics_key

    assert key("TQ2_0") != key("Q4_0") == ["packed"]
    assert key("TQ2_0", policy="precise") == ["precise"]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("granitehybrid", {"ssm.group_count": 8}, "groups of a multiple of 32"),
        ("nemotron_h", {"ssm.time_step_rank": 7}, "equal heads"),
        ("nemotron_h_moe", {"expert_group_count": 2}, "sets nemotron_h_moe.expert_group_count"),
        ("lfm2moe", {"expert_gating_func": 1}, "only by sigmoid"),
        ("mistral3", {"rope.scaling.original_context_length": 1}, "times its original"),
        ("deepseek2", {"attention.kv_lora_rank": 48}, "multiples of 32"),
        ("deepseek2", {"expert_group_count": 2}, "sets deepseek2.expert_group_count"),
        ("inkling2_loop", {"loop.start": 3}, "not whole blocks"),
        ("glm4-ocr", {"rope.dimension_sections": [2, 2, 2, 2]}, "dimension_sections"),
        ("gpt-oss", {"attention.sliding_window": None}, "lacks the key"),
    ],
)
def test_a_variant_that_would_run_wrongly_is_refused(tmp_path, name, keys, message):
    with pytest.raises(JModelsError, match=message):
        logits(write_model(tmp_path / "m", varied(TINY[name], keys), as_type("F32")), [1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda k, t: k.update({"llama.attention.head_count_kv": 3}), "cannot share"),
        (lambda k, t: k.update({"llama.attention.head_count": 0}), "head_count must be"),
        (lambda k, t: k.update({"llama.attention.key_length": 1024}), "limit is 576"),
        (lambda k, t: k.update({"llama.embedding_length": 96}), "metadata implies"),
        (lambda k, t: k.update({"llama.block_count": 1}), "blk.1"),
        (lambda k, t: k.update({"llama.block_count": "two"}), "block_count must be"),
        (lambda k, t: k.update({"llama.rope.scaling.type": "dynamic"}), "dynamic"),
        (lambda k, t: k.update({"llama.attention.causal": False}), "sets llama.attention.causal"),
        (lambda k, t: k.update({"llama.logit_scale": 0.5}), "sets llama.logit_scale"),
        (lambda k, t: k.update({"llama.swiglu_clamp": [0.0, 7.0]}), "swiglu_clamp"),
        (lambda k, t: k.update({"llama.feed_forward_length": [96]}), "array of 2 numbers"),
        (lambda k, t: t.update({"blk.0.attn_sinks.weight": np.ones(4, "f")}), "attn_sinks"),
        (
            lambda k, t: k.update({"llama.expert_count": 8, "llama.expert_used_count": 9}),
            "from 1 to 8",
        ),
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


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 3, "version must be"),
        ("block_size", 96, "power of two"),
        ("block_size", 256, "not whole blocks"),
        ("transform", "fourier", "fourier"),
        ("sign_widths", [128], "array of 128 numbers"),
        ("weight_names", ["blk.0.attn_norm.weight"], "cannot undo the rotation"),
        ("weight_names", ["blk.0.ffn_up.weight"], "up projection alone"),
        ("twist", 1, "sets prism.hadamard.twist"),
    ],
)
def test_a_rotation_that_would_be_undone_wrongly_is_refused(tiny, key, value, message):
    with pytest.raises(JModelsError, match=message):
        logits(tiny("bonsai"), [1], override_key={f"prism.hadamard.{key}": value})


def test_an_early_bonsai_file_has_pq2_0_under_the_code_of_q2_0(tmp_path):
    path = write_model(tmp_path / "m", TINY["llama3"], random_blocks("PQ2_0"))
    encode = random_blocks("PQ2_0")
    early = write_model(
        tmp_path / "early", TINY["llama3"], lambda *a: (encode(*a)[0], TYPES["Q2_0"])
    )
    assert_same_bits(logits(early, [1, 2]), logits(path, [1, 2]))


def test_q2_0_and_pq2_0_hold_the_weights_that_llama_cpp_reads(tmp_path):
    """The kernels' tests go by our own Python. A block of PQ2_0 is two of Q2_0 with one scale."""
    path = write_model(tmp_path / "m", TINY["llama3"], random_blocks("Q2_0"))
    tensor = GGUFFile(path).tensors["output.weight"]
    assert_same_bits(tensor.dequantize(slice(8)), REFERENCES["Q2_0"])
    pairs = tensor.rows[:8].reshape(-1, 36).copy()
    pairs[:, 18:20] = pairs[:, :2]
    joined = np.delete(pairs, [18, 19], axis=1).copy()
    assert_same_bits(dequantize(joined, TYPES["PQ2_0"]), dequantize(pairs, TYPES["Q2_0"]))
