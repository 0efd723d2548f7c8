"""Files from strangers, through the command and under a cap on memory and time."""

import os
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pexpect
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine.native import FORMATS
from jmodels_cli.files.tensor_types import BLOCKS, TYPES
from jmodels_cli.options import POLICIES
from random_model import as_type, write_model
from raw_folder import CONFIGS, WEIGHTS, RawFolder
from raw_gguf import RawGGUF
from support import COMMAND, assert_refused, invoke, jmodels
from tiny import SCALE_OFFSETS, TINY, random_rows, varied

CAPS = {"RLIMIT_CPU": 60} | ({"RLIMIT_AS": 1 << 30} if sys.platform == "linux" else {})
UP, TOKENS, HUGE = "blk.0.ffn_up.weight", "tokenizer.ggml.tokens", (1 << 24) - 1
SOURCE_UP = "model.layers.0.mlp.up_proj.weight"
ESCAPE = "\x1b]0;owned\x07\x9b2J\r"


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["here", "capped"])
def command(request):
    """Runs the command here, and among the slow tests also in a process that has the caps."""
    return partial(jmodels, limits=CAPS) if request.param else invoke


@pytest.fixture
def run(command):
    return lambda path: command("run", path, "-p", "hi", "-n", 2, "-t", 2, "-q")


def keyed(name, value):
    return lambda model: model.keys.update({name: value})


def entry(field, value):
    return lambda model: model.tensors[UP].__setitem__(field, value)


def with_token(text, at):
    return lambda model: model.keys[TOKENS].__setitem__(at, text)


def test_sound_models_run(run, tiny, tmp_path):
    sources = [RawFolder.make(kind).write(tmp_path / kind) for kind in CONFIGS]
    assert [run(path).stderr for path in (tiny(), *sources)] == [""] * 4


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (keyed("llama.block_count", np.uint64(1 << 40)), "from 1 to 1024"),
        (keyed("llama.embedding_length", np.uint32(0)), "embedding_length"),
        (keyed("llama.feed_forward_length", np.uint32(HUGE)), "metadata implies"),
        (keyed("llama.rope.scaling.factor", np.float64(5e-324)), "scaling factor"),
        (keyed("general.alignment", np.uint32(1 << 31)), "cut off"),
        (keyed(TOKENS, []), "no tokens"),
        (with_token("a" * 5000, 300), "4096 bytes"),
        (with_token("a" * 300, 3), "256 characters"),
        (entry(0, [64, 0]), "shape"),
        (entry(0, [1 << 32, 1 << 32]), "cut off"),
        (entry(2, (1 << 64) - 32), "cut off"),
        (entry(2, 0), "overlap"),
    ],
)
def test_a_gguf_file_that_lies(run, tiny, tmp_path, edit, words):
    edit(model := RawGGUF.read(tiny()))
    assert_refused(run(model.write(tmp_path / "m")), words)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("qwen35", "qwen35.rope.dimension_sections"),
        ("gemma4", "gemma4.attention.sliding_window_pattern"),
        ("llama", "tokenizer.ggml.token_type"),
    ],
)
def test_floats_where_whole_numbers_belong(tiny, tmp_path, name, key):
    model = RawGGUF.read(tiny(name))
    model.keys[key] = np.full(len(model.keys[key]), np.nan, np.float32)
    with pytest.raises(JModelsError, match=f"{key} must be an array of whole numbers"):
        Model.load(model.write(tmp_path / "m"))


@pytest.mark.parametrize(("key", "item"), [("suppress_tokens", True), ("scores", 1e300)])
@pytest.mark.filterwarnings("error")
def test_an_array_of_an_odd_type(tiny, tmp_path, key, item):
    model = RawGGUF.read(tiny())
    count = len(model.keys[TOKENS]) if key == "scores" else 4
    model.keys[f"tokenizer.ggml.{key}"] = np.full(count, item)
    with Model.load(model.write(tmp_path / "m")) as loaded:
        assert len(loaded.generate("hi", max_tokens=2, ignore_eos=True).result().token_ids) == 2


def test_a_context_that_is_only_claimed_costs_nothing(run, tiny, tmp_path):
    keyed("llama.context_length", np.uint32(1 << 30))(model := RawGGUF.read(tiny()))
    assert run(model.write(tmp_path / "m")).stdout == run(tiny()).stdout != ""


@pytest.mark.parametrize(
    "shape",
    [
        replace(TINY["llama"], width=1, heads=400, kv_heads=400, head_size=512),
        replace(TINY["llama"], width=1, feed_forward=1 << 19),
        varied(TINY["qwen35"], {"ssm.state_size": 512, "ssm.time_step_rank": 64}, width=1),
    ],
    ids=["keys and values", "buffers", "state"],
)
def test_few_weights_that_call_for_much_memory(run, tmp_path, shape):
    assert_refused(run(write_model(tmp_path / "m", shape, as_type("F16"))), "working memory")


# Every scale of these two types is finite.
@pytest.mark.parametrize("kind", sorted(FORMATS.keys() - {"MXFP4", "NVFP4"}))
def test_a_weight_that_is_not_finite_is_refused_at_load(tmp_path, kind):
    """In the values, where the clamp to float16 would hide an infinity."""
    name, stored_type = "blk.1.attn_v.weight", TYPES[kind]
    bad = {"F32": b"\0\0\x80\xff", "BF16": b"\x80\x7f"}.get(kind, b"\0\x7c")
    bad = b"\0\0\0\0\0\xc0\0\x70" if kind == "IQ1_M" else bad  # It spreads its scale out.
    for offset in (48,) if kind == "IQ1_M" else SCALE_OFFSETS.get(kind, (0,)):
        rows = random_rows(np.random.default_rng(0), kind, 64, 256).copy()
        at = rows.shape[1] - BLOCKS[stored_type][1] + offset
        rows[37, at : at + len(bad)] = list(bad)

        def encode(tensor, values, rows=rows):
            return (rows, stored_type) if tensor == name else as_type("F16")(tensor, values)

        path = write_model(tmp_path / f"m{offset}", TINY["llama3"], encode)
        for policy in POLICIES:
            with pytest.raises(JModelsError, match=f"{name} holds weights that are not finite"):
                Model.load(path, policy=policy)


def configured(**changes):
    return lambda model: model.files["config.json"].update(changes)


def described(**changes):
    return lambda model: model.files[WEIGHTS][SOURCE_UP].update(changes)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (configured(num_hidden_layers=HUGE), "from 1 to 1024"),
        (configured(num_hidden_layers=2), "lacks the tensor blk.1"),
        (configured(vocab_size=HUGE), "vocab_size"),
        (configured(head_dim=HUGE), "head_dim"),
        (configured(intermediate_size=96), "metadata implies"),
        (configured(rms_norm_eps=1e300), "malformed"),
        (described(shape=[1 << 40, 32]), "does not match its shape"),
        (described(shape=[-64, -32]), "does not match its shape"),
        (described(data_offsets=[-4096, 0]), "overlaps"),
        (described(data_offsets=[0, 4096]), "overlaps"),
        (described(data_offsets=[1 << 40, 1 << 41]), "cut off"),
        (lambda model: setattr(model, "data", b"\0\x7e" + model.data[2:]), "not finite"),
    ],
)
def test_a_safetensors_model_that_lies(command, tmp_path, edit, words):
    edit(model := RawFolder.make())
    source = model.write(tmp_path / "source")
    assert_refused(command("convert", source, tmp_path / "out.gguf"), words)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", WEIGHTS])
def test_a_file_that_would_never_end(run, tmp_path, name):
    source = RawFolder.make().write(tmp_path / "source")
    (source / name).unlink()
    os.mkfifo(source / name)
    for path in source, source / name:
        assert_refused(run(path), "not a regular file")


@pytest.mark.parametrize(
    "edit",
    [
        keyed("general.architecture", ESCAPE * 9999),
        keyed(f"llama.{ESCAPE}", "a key that gets a notice"),
        keyed("tokenizer.chat_template", f"{{{{ raise_exception('{ESCAPE}') }}}}"),
        lambda model: model.tensors.update({ESCAPE: model.tensors.pop(UP)}),
        lambda model: model.keys[TOKENS].__setitem__(slice(261, None), [ESCAPE] * 70),
    ],
    ids=["error", "notice", "template", "tensor", "tokens"],
)
@pytest.mark.slow
def test_control_characters_do_not_reach_the_terminal(tiny, tmp_path, edit):
    edit(model := RawGGUF.read(tiny()))
    options = "-p", "hi", "-n", "60", "--temp", "9", "--seed", "1", "--ignore-eos"
    command = [*COMMAND[1:], "run", str(model.write(tmp_path / "m")), *options]
    with pexpect.spawn(COMMAND[0], command, timeout=120) as child:
        shown = child.read().decode()
    assert not any(raw in shown for raw in ("\x1b]", "\x07", "\x9b")) and len(shown) < 3000
    assert "owned" in shown or "lacks the tensor" in shown
