"""Ctrl-C, a kill or a full disk in the middle of a write leaves nothing half-written in use."""

import json
import os
import signal
import subprocess
import sys

import pytest

from jmodels_cli.system.files import replacing
from raw_folder import RawFolder
from support import assert_refused, invoke, jmodels

# The command, with a signal to itself after the fourth call of a method that writes.
STOPPED = """
import gguf, importlib, itertools, os, sys, zipfile
from jmodels_cli.commands import main
owner, name, number = eval(sys.argv.pop(1)), sys.argv.pop(1), int(sys.argv.pop(1))
write, calls = getattr(owner, name), itertools.count()
def write_and_stop(*arguments):
    write(*arguments)
    if next(calls) == 3:
        os.kill(os.getpid(), number)
setattr(owner, name, write_and_stop)
main()
"""
ENDINGS = [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "cache"


def stopped(method, number, *arguments):
    command = [sys.executable, "-c", STOPPED, *method.rsplit(".", 1), int(number), *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, check=False).returncode


def on_a_small_disk(*arguments):
    """Python would cut its own bytecode files short there, and fail on them later."""
    limits = {"RLIMIT_FSIZE": 20_000}
    return jmodels(*arguments, limits=limits, env={"PYTHONDONTWRITEBYTECODE": "1"})


def visible(folder):
    return [path.name for path in folder.iterdir() if not path.name.startswith(".")]


@pytest.mark.parametrize(("number", "status"), ENDINGS)
@pytest.mark.slow
def test_a_conversion_that_is_stopped(tmp_path, cache, number, status):
    source, method = (
        RawFolder.make().write(tmp_path / "source"),
        "gguf.GGUFWriter.write_padding",
    )
    assert stopped(method, number, "pull", source) == status
    assert visible(cache / "models") == [] and json.loads(
        invoke("run", source, "hi", "-n", 1, "--json").stdout
    )
    assert len(list((cache / "models").iterdir())) == 1  # The partial file is gone too.


@pytest.mark.parametrize(("number", "status"), ENDINGS)
@pytest.mark.slow
def test_a_cache_write_that_is_stopped(tiny, cache, number, status):
    arguments = "run", tiny(), "-p", "x " * 300, "-n", 1, "--json"
    assert stopped("zipfile.ZipFile.writestr", number, *arguments) == status
    assert visible(cache / "prompts") == []
    cold, warm = (json.loads(invoke(*arguments).stdout)["cached_tokens"] for _ in range(2))
    assert cold == 0 < warm and len(list((cache / "prompts").iterdir())) == 1


@pytest.mark.parametrize(("number", "status"), ENDINGS)
@pytest.mark.slow
def test_packing_that_is_stopped(tiny, cache, number, status):
    method = "importlib.import_module('jmodels_cli.system.files').write_at"
    assert stopped(method, number, "pack", tiny()) == status
    assert not list(cache.glob("packed/*.weights"))
    names = [row["name"] for row in json.loads(invoke("list", "--json").stdout)]
    assert names == ["unfinished-packing"] * (number == signal.SIGKILL)
    assert invoke("pack", tiny()).returncode == 0
    assert [row["name"] for row in json.loads(invoke("list", "--json").stdout)] == [str(tiny())]


def test_a_full_disk_leaves_no_packed_file(tiny):
    assert_refused(on_a_small_disk("pack", tiny()), "cannot write")
    assert invoke("list", "--json").stdout == "[]\n"


def test_a_full_disk_keeps_the_file_that_was_there(tmp_path):
    source, out = RawFolder.make().write(tmp_path / "source"), tmp_path / "out.gguf"
    out.write_bytes(b"an earlier model")
    assert_refused(on_a_small_disk("convert", source, out, "--force"), "cannot write")
    assert (out.read_bytes(), sorted(tmp_path.iterdir())) == (
        b"an earlier model",
        [out, source],
    )


def test_a_conversion_replaces_neither_a_pipe_nor_a_link(tmp_path):
    source = RawFolder.make().write(tmp_path / "source")
    pipe, link, target = (tmp_path / f"{name}.gguf" for name in ("pipe", "link", "target"))
    os.mkfifo(pipe)
    assert_refused(invoke("convert", source, pipe), "not a regular file")
    link.symlink_to(target)
    assert invoke("convert", source, link).returncode == 0
    assert pipe.is_fifo() and link.is_symlink() and target.read_bytes().startswith(b"GGUF")


def test_a_full_disk_costs_a_prompt_only_its_saving(tiny, cache):
    done = on_a_small_disk("run", tiny(), "-p", "x " * 300, "-n", 1, "-q")
    assert (done.returncode, done.stderr, list((cache / "prompts").iterdir())) == (0, "", [])


def test_a_live_writers_file_is_not_taken_for_a_killed_ones(tmp_path):
    with replacing(tmp_path / "slow") as slow:
        slow.write_text("first")
        with replacing(tmp_path / "quick") as quick:
            quick.write_text("second")
    assert [(tmp_path / name).read_text() for name in ("slow", "quick")] == ["first", "second"]


def test_a_cache_in_the_users_own_folder_counts_and_deletes_none_of_their_files(tiny, cache):
    names = "prompts/notes.md", "prompts/old.zip", "models/my-0123456789abcdef-final.gguf"
    theirs = [cache / name for name in (*names, f"prompts/.jmodels-{'x' * 32}.partial")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(2 << 20))
    assert invoke("list", "--json").stdout == "[]\n"
    assert_refused(invoke("rm", "prompt-cache"), "not in")

    arguments, small = ("run", tiny(), "-p", "x " * 300, "-n", 1), {"JMODELS_PROMPT_CACHE_MIB": "1"}
    assert jmodels(*arguments, env=small).returncode == 0
    [row] = json.loads(invoke("list", "--json").stdout)
    assert len(row["paths"]) == 1 and row["bytes"] < 1 << 20
    assert invoke("rm", "prompt-cache").returncode == 0
    assert sorted(cache.glob("*/*")) == sorted(theirs)
