"""Keys that jmodels does not know, and `--override-key`."""

import json

import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.files.gguf_file import GGUFFile
from random_model import as_type, write_model
from support import assert_refused, assert_same_bits, invoke
from tiny import PROMPT, TINY, varied

UNKNOWN = {"rope.twist": 2.0, "attention.lean": 1, "expert_mood": True, "ssm.drift": 0.5}
REMOVALS = [word for key in UNKNOWN for word in ("--override-key", f"llama.{key}=")]


def logits(path, **options):
    with Model.load(path, **options) as model:
        return model.logits(PROMPT[:20])


def written(path, name, keys):
    return write_model(path, varied(TINY[name], keys), as_type("Q8_0"))


@pytest.mark.parametrize(
    "command",
    [
        "run hi -n 1",
        "verify --prompt-tokens 2",
        "info",
        "bench -p 2 -n 1 -r 1",
        "perplexity -c 4",
        "pack",
    ],
)
def test_every_unknown_key_is_named_and_can_be_removed(tmp_path, command):
    name, *options = command.split()
    arguments = name, written(tmp_path / "m", "llama", UNKNOWN), *options
    assert_refused(invoke(*arguments, stdin=b"a b c d e"), *UNKNOWN, "--override-key")
    assert invoke(*arguments, *REMOVALS, stdin=b"a b c d e").returncode == 0


@pytest.mark.parametrize(
    ("name", "key", "value", "text"),
    [
        ("llama", "rope.freq_base", 500.0, "500"),
        ("qwen3", "rope.scaling.type", "linear", "linear"),
        ("qwen3", "rope.scaling.yarn_truncate", False, "bool:false"),
        ("smollm3", "attention.rope_pattern", [1, 0, 1, 1], "[1, 0, 1, 1]"),
    ],
)
def test_an_override_gives_the_bits_of_a_file_with_that_key(tiny, tmp_path, name, key, value, text):
    expected, key = logits(written(tmp_path / "m", name, {key: value})), f"{name}.{key}"
    assert (expected != logits(tiny(name))).any()
    for given in {key: value}, f"{key}={text}", [f"{key}={text}"]:
        assert_same_bits(logits(tiny(name), override_key=given), expected)
    out = tmp_path / "out.gguf"
    assert invoke("convert", tiny(name), out, "--override-key", f"{key}={text}").returncode == 0
    assert_same_bits(logits(out), expected)


def test_convert_keeps_a_float_a_float(tmp_path):
    source = written(tmp_path / "m", "llama", UNKNOWN | {"rope.freq_base": 1e4})
    changes = *REMOVALS, "--override-key", "llama.rope.freq_base=500"
    assert invoke("convert", source, tmp_path / "out.gguf", *changes).returncode == 0
    expected = written(tmp_path / "other", "llama", {"rope.freq_base": 500.0})
    assert (
        GGUFFile(tmp_path / "out.gguf").stored_keys().items()
        > GGUFFile(expected).stored_keys().items()
    )


def test_it_is_part_of_the_prompt_caches_key(tiny):
    def cached(base):
        options = "-n", 1, "--json", "--override-key", f"llama.rope.freq_base={base}"
        return (
            json.loads(invoke("run", tiny(), "-p", "keys " * 150, *options).stdout)["cached_tokens"]
            > 0
        )

    assert [cached(500), cached(600), cached(500)] == [False, False, True]


def test_a_missing_pre_tokenizer_is_refused_until_it_is_named(tiny, tmp_path):
    path = write_model(
        tmp_path / "m", TINY["qwen2"], as_type("Q8_0"), lambda k, _: k.pop("tokenizer.ggml.pre")
    )
    assert_refused(invoke("tokenize", path, "the rain"), "tokenizer.ggml.pre=NAME")
    named = invoke("tokenize", path, "the rain", "--override-key", "tokenizer.ggml.pre=llama-bpe")
    assert named.stdout == invoke("tokenize", tiny("qwen2"), "the rain").stdout != ""


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("=1", "names no key"),
        ("llama.block_count=two", "cannot be 'two'"),
        ("llama.block_count=[[1]]", "cannot be"),
        ({"llama.block_count": object()}, "cannot be set"),
        (5, "a key to override"),
    ],
)
def test_a_bad_override_is_refused(tiny, given, message):
    with pytest.raises(JModelsError, match=message):
        logits(tiny(), override_key=given)
