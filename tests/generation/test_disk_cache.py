"""The prompt cache that `run` keeps on disk."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.generation import disk_cache
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from support import jmodels
from tiny import PROMPT

DOCUMENT = PROMPT + PROMPT[::-1]
QUICK = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "prompts"


def cached_tokens(path, prompt=DOCUMENT, **options):
    """As a new process would find them. The answer must be the one with no cache."""
    with Model(LoadedModel.load(path, LoadOptions(caches_on_disk="prompts", **options))) as model:
        result = model.generate(prompt, **QUICK).result()
        assert (
            result.logprobs == model.generate(prompt, **QUICK, prompt_cache=False).result().logprobs
        )
    return result.cached_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35"])
def test_a_second_question_in_another_process(tiny, folder, name):
    def run(question, *flags):
        text = "".join(random.Random(0).choices("etao ", k=1200)).encode()
        options = "-n", 8, "--ignore-eos", "--temp", 1, "--seed", 1, "--json"
        return json.loads(jmodels("run", tiny(name), question, *options, *flags, stdin=text).stdout)

    off = run("why", "--no-prompt-cache", "--no-speculate")
    assert not folder.exists()
    cold, warm = run("how"), run("why", "--isa", "scalar", "-b", 7)
    assert (cold["cached_tokens"], warm["token_ids"]) == (0, off["token_ids"])
    assert warm["cached_tokens"] > warm["prompt_tokens"] - 40
    [entry] = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_a_long_question_falls_back_to_an_earlier_snapshot(tiny, name):
    cached_tokens(tiny(name), DOCUMENT + [5] * 200)
    assert cached_tokens(tiny(name), [*DOCUMENT, 6]) >= len(DOCUMENT) - 56


def test_an_entry_serves_one_file_policy_and_numerics(tiny, tmp_path, monkeypatch):
    path = shutil.copy(tiny(), tmp_path / "m")
    assert (cached_tokens(path), cached_tokens(path)) == (0, len(DOCUMENT) - 1)
    assert cached_tokens(path, policy="precise") == 0
    monkeypatch.setattr(disk_cache, "NUMERICS_VERSION", 0)
    assert cached_tokens(path) == 0
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-500, os.SEEK_END)
        file.write(b"\x01")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_tokens(path) == 0


def test_longropes_choice_is_part_of_the_key(tiny):
    cached_tokens(tiny("phi3", "F32"), PROMPT)
    assert cached_tokens(tiny("phi3", "F32"), PROMPT[:256], ctx_size=300) > 0
    with (
        closing(
            LoadedModel.load(
                tiny("phi3", "F32"), LoadOptions(ctx_size=256, caches_on_disk="prompts")
            )
        ) as short,
        closing(
            LoadedModel.load(tiny("phi3", "F32"), LoadOptions(caches_on_disk="prompts"))
        ) as long,
    ):
        prompt = np.array(PROMPT, np.int32)
        assert short.generator.prompt_cache.find(prompt)[1] == 0
        assert long.generator.prompt_cache.find(prompt)[1] > 0


@pytest.mark.slow
def test_a_damaged_entry_is_dropped_and_computed_again(tiny, folder):
    cached_tokens(tiny("qwen35"))
    [entry], generator = folder.iterdir(), random.Random(0)
    sound = entry.read_bytes()
    for damaged in (
        b"",
        sound[:-30],
        sound[: len(sound) // 2] + b"?" * 999 + sound[len(sound) // 2 + 999 :],
    ):
        entry.write_bytes(damaged)
        assert (cached_tokens(tiny("qwen35")), cached_tokens(tiny("qwen35")) > 0) == (0, True)
    for _ in range(25):  # in the headers, where some bytes mean nothing
        damaged = bytearray(sound)
        damaged[generator.choice([generator.randrange(200), -generator.randrange(900)])] ^= 0x48
        entry.write_bytes(damaged)
        cached_tokens(tiny("qwen35"))


@pytest.mark.parametrize("number", [errno.EMFILE, errno.EIO, errno.ENOMEM, errno.EACCES])
@pytest.mark.parametrize("call", ["__init__", "read"])
def test_an_entry_that_cannot_be_read_just_now_stays(tiny, folder, monkeypatch, call, number):
    def refused(*_):
        raise OSError(number, os.strerror(number))

    cached_tokens(tiny())
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, call, refused)
        patch.setattr(disk_cache.DiskCache, "keep", lambda *_: None)
        assert cached_tokens(tiny()) == 0
    assert cached_tokens(tiny()) == len(DOCUMENT) - 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_run_that_is_stopped_in_its_prompt_leaves_what_it_computed(tiny, number):
    stopped = f"""import os, time
from jmodels_cli.commands import main
from jmodels_cli.engine.program import Program
def run(program, segments, *rest, run=Program.run):
    if segments[0].sequence.length >= 512:
        os.kill(os.getpid(), {int(number)})
        time.sleep(60)
    return run(program, segments, *rest)
Program.run = run
main()"""
    arguments = ["run", str(tiny("qwen35")), "-p", "x " * 600, "-n", "1", "--json"]
    done = subprocess.run([sys.executable, "-c", stopped, *arguments], capture_output=True)
    assert done.returncode == (130 if number == signal.SIGINT else -number), done.stderr
    assert json.loads(jmodels(*arguments).stdout)["cached_tokens"] == 512


def test_what_was_used_longest_ago_goes_first(tiny, folder, monkeypatch):
    monkeypatch.setenv("JMODELS_PROMPT_CACHE_MIB", "1")
    first, second, third = ([token, *DOCUMENT, *PROMPT] for token in (5, 6, 7))
    found = [
        cached_tokens(tiny(), prompt) for prompt in (first, second, first, third, first, second)
    ]
    assert [count > 0 for count in found] == [False, False, True, False, True, False]
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 1 << 20
    assert jmodels("rm", "prompt-cache").returncode == 0 and not list(folder.iterdir())


def test_a_disk_that_cannot_be_written_costs_only_the_saving(tiny, folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "writestr", full)
        assert (cached_tokens(tiny()), list(folder.iterdir())) == (0, [])
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tiny() / "within-a-file"))
    assert (cached_tokens(tiny()), cached_tokens(tiny())) == (0, 0)


def test_writers_and_readers_at_once(tiny, monkeypatch):
    monkeypatch.setenv("JMODELS_PROMPT_CACHE_MIB", "1")
    path, prompts = tiny(), [[5 + n % 4, *DOCUMENT] for n in range(16)]
    with ThreadPoolExecutor(4) as threads:
        assert any(threads.map(lambda prompt: cached_tokens(path, prompt, threads=1), prompts))


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_a_q8_cache_has_entries_of_its_own(tiny, name):
    counts = [cached_tokens(tiny(name), kv_type=kind) for kind in ("f16", "q8", "q8", "f16")]
    assert counts[:2] == [0, 0] and counts[2] == counts[3] > len(DOCUMENT) - 40
