"""Packed files: the same bits as a plain load, and never in use unless they are sound."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine import memory, weights
from jmodels_cli.engine.weights import MappedStore
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.store import loading, packed
from random_model import write_model
from support import assert_refused, assert_same_bits, invoke, llama_cpp
from tiny import PROMPT, TINY, mixed_types
from tiny_adapters import write_adapter
from tiny_encoders import TEXTS


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "cache"


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copy(tiny("qwen35moe", "mixed"), tmp_path / "módel.gguf")


def pack(*arguments):
    done = invoke("pack", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stderr


def logits(path, is_mapped, **options):
    with Model.load(path, **options) as model:
        assert isinstance(model._loaded.weights.store, MappedStore) == is_mapped
        return model.logits(PROMPT[:20])


def listed():
    return [(row["name"], row["kind"]) for row in json.loads(invoke("list", "--json").stdout)]


@pytest.mark.parametrize(
    ("name", "kind", "policy"),
    [
        *((name, "mixed", "packed") for name in ("llama-ragged", "phi3", "gpt-oss", "qwen35moe")),
        ("gemma4-experts", "mixed", "dequantize"),
        ("qwen35moe", "Q8_0", "per-channel"),
        ("llama3", "Q8_0", "per-channel"),
    ],
)
def test_mapped_weights_give_the_same_bits(tiny, name, kind, policy, monkeypatch):
    path = tiny(name, kind)
    expected = logits(path, False, policy=policy)
    monkeypatch.setattr(weights, "PIECE_BYTES", 1)  # Each strip is then a piece.
    pack(path, "--policy", policy)
    assert_same_bits(logits(path, True, policy=policy), expected)
    assert_same_bits(logits(path, True, policy=policy, isa="scalar", threads=3), expected)


def test_one_file_serves_adapters_kv_types_and_the_precise_policy(tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf", "gpt-oss")
    variants = [{"lora": adapter}, {"kv_type": "q8"}, {"policy": "precise"}]
    expected = [logits(tiny("gpt-oss", "mixed"), False, **variant) for variant in variants]
    pack(tiny("gpt-oss", "mixed"))
    for variant, bits in zip(variants, expected, strict=True):
        assert_same_bits(logits(tiny("gpt-oss", "mixed"), True, **variant), bits)


def test_an_encoder_is_mapped_too(tiny):
    with Model.load(tiny("bert")) as model:
        expected = model.embed(TEXTS)
    pack(tiny("bert"))
    with Model.load(tiny("bert")) as model:
        assert isinstance(model._loaded.weights.store, MappedStore)
        assert_same_bits(model.embed(TEXTS), expected)


@pytest.mark.slow
def test_any_shard_names_the_packed_file(tiny, tmp_path):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, tiny(), tmp_path / "m")
    first, *_, last = sorted(tmp_path.glob("m-*.gguf"))
    pack(last)
    assert_same_bits(logits(first, True), logits(tiny(), False))
    assert invoke("rm", last).returncode == 0 and last.exists() and listed() == []


@pytest.mark.parametrize(
    ("kind", "policy", "expected"),
    [
        ("mixed", "packed", "d8d01c06e8cb580e"),
        ("mixed", "dequantize", "0065814d9cdb766f"),
        ("Q8_0", "per-channel", "69bcf8993beba771"),
    ],
)
def test_the_bytes_are_those_of_this_version(tiny, cache, kind, policy, expected):
    """If they are meant to change, raise the version with these hashes."""
    pack(tiny("qwen35moe", kind), "--policy", policy)
    [path] = cache.glob("packed/*.weights")
    digest = hashlib.sha256(path.read_bytes()[packed.PACKED_HEADER_BYTES :]).hexdigest()[:16]
    assert (packed.VERSION, digest) == (1, expected)


def test_a_new_release_with_new_numerics_keeps_it(source):
    pack(source)
    program = (
        "import jmodels_cli, jmodels_cli.engine.weights as weights\n"
        "jmodels_cli.__version__ = '9.0.0'\n"
        "weights.NUMERICS_VERSION += 1\n"
        "from jmodels_cli.commands import main\n"
        "main()"
    )
    command = [sys.executable, "-c", program, "pack", source]
    assert subprocess.run(command, capture_output=True, check=True).stderr.startswith(b"checked")


def overwrite(path, offset, content):
    """Changes a file as a restored backup would, with its old time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def inside_a_matrix(source):
    return GGUFFile(source).tensors["blk.0.ffn_down_exps.weight"].rows.offset + 5


HARMS = {
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size - 64),
    "emptied": lambda path, _: os.truncate(path, 0),
    "a weight": lambda path, _: overwrite(path, packed.PACKED_HEADER_BYTES + 99, b"\x55\xaa"),
    "an expert": lambda path, _: overwrite(path, -99, b"\x55\xaa"),
    "the header": lambda path, _: overwrite(path, 0, b"[[["),
    "its version": lambda path, _: overwrite(path, len('{"version": '), b"7"),
    "other weights": lambda _, source: write_model(source, TINY["qwen35moe"], mixed_types(5)),
    "one weight of the model": lambda _, source: overwrite(source, inside_a_matrix(source), b"U"),
    "another model": lambda _, source: write_model(source, TINY["llama"], mixed_types()),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_file_that_is_stale_or_damaged_is_not_used(source, cache, harm, caplog):
    pack(source)
    [path] = cache.glob("packed/*.weights")
    HARMS[harm](path, source)
    found = logits(source, False)
    assert "damaged or out of date" in caplog.text and listed() == []
    assert_same_bits(found, logits(source, False))
    assert pack(source).startswith("wrote") and pack(source).startswith("checked")


def test_a_sound_file_is_read_whole_only_when_its_stamp_differs(source, monkeypatch):
    pack(source)
    reads, read = [], packed._read_from
    monkeypatch.setattr(packed, "_read_from", lambda *given: reads.append(1) or read(*given))
    counts = []
    for touches in False, True, False:
        if touches:
            os.utime(source, (1, 1))
        reads.clear()
        logits(source, True)
        counts.append(bool(reads))
    assert counts == [False, True, False]


def test_a_file_in_use_may_be_deleted_but_not_cut_short(source, cache):
    for is_cut in False, True:
        pack(source)
        [path] = cache.glob("packed/*.weights")
        with Model.load(source) as model:
            expected = model.logits([1, 2])
            if is_cut:
                os.truncate(path, 100)
                with pytest.raises(JModelsError, match="changed while in use"):
                    model.logits([1, 2])
            else:
                assert invoke("rm", source).returncode == 0
                assert_same_bits(model.logits([1, 2]), expected)


def test_list_and_rm_know_it_and_spare_the_model(source, cache):
    assert_refused(invoke("rm", "--packed", source), "no packed weights")
    pack(source)
    pack(source, "--policy", "dequantize")
    assert listed() == [(str(source), "packed")]
    assert invoke("rm", source).returncode == 0
    assert source.exists() and not list(cache.glob("packed/*"))
    pack(source)
    source.unlink()
    assert invoke("rm", source).returncode == 0 and listed() == []


def test_a_model_that_does_not_fit_is_packed_by_itself(source, monkeypatch, caplog):
    expected = logits(source, False)
    assert listed() == []
    monkeypatch.setattr(memory, "free_memory", lambda: memory.RESERVE + (8 << 20))
    assert_same_bits(logits(source, True), expected)
    assert "will run from a packed file, which takes" in caplog.text
    assert listed() == [(str(source), "packed")]


def test_with_neither_memory_nor_disk_it_is_refused_with_the_figures(source, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 << 20))
    assert_refused(invoke("run", source, "hi"), "MiB of memory", "of disk space", "has 5.0 MiB")
    assert listed() == []


@pytest.mark.parametrize("room", [100_000, memory.HEADROOM])
def test_past_the_page_cache_dense_weights_are_held(source, monkeypatch, caplog, room):
    expected = logits(source, False)
    pack(source)
    monkeypatch.setattr(loading, "page_cache_room", lambda: room)
    assert_same_bits(logits(source, True), expected)
    with Model.load(source) as model:
        store = model._loaded.weights.store
        held = {matrix for matrix in store if store[matrix].flags.writeable}
    dense = {matrix for matrix in store if matrix.stack == 1}
    assert held == dense if room == memory.HEADROOM else set() < held < dense
    assert ("each token reads" in caplog.text) == (held < dense)


def test_a_slow_load_mentions_pack_once(source, monkeypatch):
    assert "jmodels pack" not in invoke("run", source, "hi", "-n", 1).stderr
    monkeypatch.setattr(loading, "SLOW_SECONDS", 0)
    monkeypatch.setattr(loading, "LEAST_WORTH_PACKING", 0)
    runs = [invoke("run", source, "hi", "-n", 1, *flags) for flags in (["-q"], [], [])]
    assert ["jmodels pack" in run.stderr for run in runs] == [False, True, False]
    assert listed() == []
