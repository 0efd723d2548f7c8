"""A short run of the fuzzing that coverage guides."""

import importlib.util
import re
import subprocess
import sys

import pytest

from support import PROJECT, require

SCRIPT = PROJECT / "tests/slow/guided.py"
# The reader then warns of a type that no example has, so only mutation can find the fault.
WITH_A_FAULT = """
import warnings
import guided
from jmodels_cli.files.safetensors import SourceTensor

def check(tensor, usual=SourceTensor.check):
    if tensor.dtype not in ("F32", "F16", "BF16"):
        warnings.warn("planted")
    usual(tensor)

SourceTensor.check = check
guided.main()
"""


@pytest.fixture(autouse=True)
def _tools():
    require(all(map(importlib.util.find_spec, ["atheris", "coverage"])), "needs the fuzz extra")


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=SCRIPT.parent)


def test_no_fault_in_cases_that_reach_most_of_each_parser(tmp_path):
    done = python(SCRIPT, "--cases", 15_000, "--folder", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"in all: (\d+) cases", done.stdout)[1]) >= 15_000
    percentages = re.findall(r"lines, (\d+)%", done.stdout)
    assert min(map(int, percentages)) >= 75, done.stdout


def test_a_planted_fault_is_found_and_can_be_replayed(tmp_path):
    done = python("-c", WITH_A_FAULT, "safetensors", "--cases", 2000, "--folder", tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    [kept] = (tmp_path / "safetensors/faults").iterdir()
    assert str(kept) in done.stdout
    replayed = python("-c", WITH_A_FAULT, "safetensors", "--replay", kept)
    assert "UserWarning: planted" in replayed.stderr
