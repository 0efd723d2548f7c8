"""What the C compiler must refuse, and C outside the library that must keep up with it."""

import os
import subprocess
import sys

import pytest

from support import PROJECT

FORMAT = """
#include "native/internal.h"
#include "native/isa/scalar/vector.h"
#include "native/formats/format.h"

static const int8_t LOWEST[16] = {-128}, HIGH[16] = {[15] = 32};
static const quant_format NEW = {.blocks = 1, %s};
void pack(void) { require_legal(&NEW); }
"""


def compile_c(source, *options):
    command = ["cc", "-std=gnu11", "-O2", *options, "-xc", "-"]
    return subprocess.run(command, input=source, cwd=PROJECT, capture_output=True, text=True)


def compile_format(fields):
    return compile_c(FORMAT % fields, "-S", "-o-")


def test_a_legal_format_compiles():
    done = compile_format(".bits = 4, .levels = HIGH, .level_bits = 8")
    assert done.returncode == 0, done.stderr
    assert "jm_illegal_format" not in done.stdout


@pytest.mark.parametrize(
    "fields",
    [
        ".bits = 7",
        ".bits = 2",
        ".bits = 4, .levels = HIGH, .level_bits = 7",
        ".bits = 4, .zero_point = 7",
        ".bits = 3, .zero_point = 4",
        ".bits = 6, .zero_point = 32",
        ".bits = 6, .has_minimum = true, .has_half_scales = true",
        ".bits = 5, .zero_point = 16, .has_half_scales = true",
        ".bits = 8, .has_half_scales = true",
        ".bits = 4, .levels = LOWEST, .level_bits = 8",
        ".bits = 4, .levels = HIGH, .level_bits = 5, .zero_point = 16",
        ".bits = 5, .levels = HIGH, .level_bits = 8",
    ],
)
def test_an_illegal_format_does_not(fields):
    done = compile_format(fields)
    # A compiler without the `error` attribute leaves the call for the linker to refuse.
    assert "would get this format wrong" in done.stderr or "jm_illegal_format" in done.stdout


def test_the_timing_harness_compiles():
    source = '#include "scripts/benchmarks/time_kernels.c"'
    done = compile_c(source, "-Wall", "-Werror", "-fsyntax-only")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_build_with_no_compiler_says_what_to_install(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    environment = os.environ | {"CC": "absent-cc"}
    done = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
    assert done.returncode and "apt install build-essential" in done.stderr.splitlines()[-1]
