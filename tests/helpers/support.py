"""What tests need from outside the project, and how they run the command."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from jmodels_cli.commands import main
from jmodels_cli.reporting import log

PROJECT = Path(__file__).parents[2]
SHARED = PROJECT.parent / "shared"
SHARED_VOCABULARIES = ["gpt-2", "llama-spm", "phi-3"]
COMMAND = [sys.executable, "-m", "jmodels_cli"]
LIMITED = """import os, resource, sys
for name, limit in {}.items():
    resource.setrlimit(getattr(resource, name), (limit, limit))
os.execv(sys.argv[1], sys.argv[1:])"""


def require(condition, reason):
    """Skips a test that cannot run here, except where everything is meant to be installed."""
    if not condition:
        (pytest.fail if os.environ.get("JMODELS_TEST_NO_SKIPS") else pytest.skip)(reason)


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip("needs other makers' templates and llama.cpp's vocabularies, from ../shared")
    return SHARED / name


def llama_cpp(program, *arguments):
    require(shutil.which(program), f"llama.cpp's {program} is not on the PATH")
    command = [program, *map(str, arguments)]
    return subprocess.run(
        command, check=True, capture_output=True, stdin=subprocess.DEVNULL
    ).stdout.decode(errors="replace")


def jmodels(*arguments, stdin=b"", env=None, limits=None):
    """Runs the command in a process of its own. `limits` are by their names in `resource`."""
    command = [sys.executable, "-c", LIMITED.format(limits), *COMMAND] if limits else COMMAND
    if limits:  # A limit on the size of files would cut compiled modules short.
        env = {"PYTHONDONTWRITEBYTECODE": "1", **(env or {})}
    done = subprocess.run(
        [*command, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        check=False,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def invoke(*arguments, stdin=b""):
    """Runs the command within this process, which is far quicker, and returns as `jmodels` does."""
    handlers, level = log.handlers, log.level
    try:
        done = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    finally:
        log.handlers = handlers
        log.setLevel(level)
    return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)


def python_examples():
    page = (PROJECT / "docs" / "python.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def assert_refused(done, *words):
    """Asserts one line that names the cause, nothing on stdout, and exit status 1."""
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert done.stderr.count("\n") == 1, done.stderr
    for word in words:
        assert word in done.stderr


def eventually(condition, seconds=60):
    """Waits for what another thread or process is about to do."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def vocabulary_file(name):
    return shared_file(f"vocab/ggml-vocab-{name}.gguf")


def vocabulary_cases(name):
    """Returns llama.cpp's test texts for a vocabulary, each with its ids."""
    texts = vocabulary_file(name).with_suffix(".gguf.inp").read_bytes().decode()
    lines = vocabulary_file(name).with_suffix(".gguf.out").read_text().splitlines()
    ids = [list(map(int, line.split())) for line in lines]
    assert len(ids) > 40
    separator = "\n__ggml_vocab_test__\n"
    return list(zip(texts.removesuffix(separator).split(separator), ids, strict=True))


def force_sketch(patch, length=6, panels=32):
    """Makes a tiny model decode in runs of that length, whatever the clock says. A shortlist of 32
    panels holds its whole vocabulary, and one of 2 often misses."""
    from jmodels_cli.engine import sketch
    from jmodels_cli.generation import drafters, sketching

    def best_run(records, record, share, most, crowd):
        return sketching.Run(min(length, most), 0.8)

    patch.setattr(sketch, "LEAST_HEAD_BYTES", 0)
    patch.setattr(sketching, "LONGEST_HOLD_SECONDS", 1000)
    patch.setattr(sketching.SketchRecords, "best_run", best_run)
    for module in drafters, sketching:
        patch.setattr(module, "shortlist_panels", lambda *_: panels)
