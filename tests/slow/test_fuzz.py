"""The first cases of each fuzzing target, with the C under sanitizers."""

import re
import shutil
import subprocess
import sys

import pytest

from jmodels_cli.engine.native import KERNELS
from support import PROJECT, require

# Each instruction set takes minutes to build, so only the one that users get is added to scalar.
ADDRESS = ["--sanitizer", "address", "--isa", "scalar", "--isa", list(KERNELS)[-1]]
THREAD = ["--sanitizer", "thread", "--isa", "scalar"]


@pytest.mark.parametrize(
    ("target", "cases", "options"),
    [
        ("metadata", 200, ADDRESS),
        ("shapes", 25, ADDRESS),
        ("tokenizers", 80, ADDRESS),
        ("safetensors", 150, ADDRESS),
        ("adapters", 40, ADDRESS),
        ("encoders", 80, ADDRESS),
        ("prompt_cache", 30, ADDRESS),
        ("packed", 12, ADDRESS),
        ("requests", 400, ADDRESS),
        ("schedule", 8, ADDRESS),
        ("shapes", 5, THREAD),
        ("schedule", 3, THREAD),
    ],
)
def test_no_fault(target, cases, options):
    require(sys.platform == "linux" and shutil.which("gcc"), "the sanitizers need gcc on Linux")
    command = [
        sys.executable,
        PROJECT / "tests/slow/fuzz.py",
        target,
        "--cases",
        str(cases),
        *options,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) ran", done.stdout)[1]) > cases // 10  # past the checks, into C
