"""The x86 kernels that this CPU lacks, through SIMDe. Every other test runs those that it has."""

import os
import subprocess
import sys
from pathlib import Path

from jmodels_cli.engine.native import KERNELS
from support import PROJECT, require

FLAGS = "-std=gnu11 -O1 -ffp-contract=off -mavx2 -mfma -mf16c -Wno-psabi -shared -fPIC"
FLAGS += " -D_GNU_SOURCE="


def test_simulated_kernels_equal_scalar(tmp_path):
    require("avx2" in KERNELS, "SIMDe needs AVX2 here, to keep each fma fused")
    require(Path("/usr/include/simde").exists(), "needs SIMDe (libsimde-dev)")
    # One is simulated even on a CPU that has them all, so that the shim cannot rot.
    isas = [isa for isa in ("avx512", "avx-vnni", "avx512-vnni") if isa not in KERNELS] or [
        "avx512"
    ]
    builds = [
        subprocess.Popen(
            [
                "cc",
                *FLAGS.split(),
                "-include",
                "tests/native/simde_shim.h",
                f"native/isa/{isa}/kernels.c",
                "native/runtime/memory.c",  # Every table calls functions of these two.
                "native/runtime/plan.c",
                "-o",
                tmp_path / f"{isa}.so",
            ],
            cwd=PROJECT,
        )
        for isa in (isa.replace("-", "_") for isa in isas)
    ]
    assert [build.wait() for build in builds] == [0] * len(isas)

    tests = [
        "tests/native",
        "tests/architectures",
        "-k",
        "not (architectures or compilation or partition or grid or random_products)"
        " or (test_architectures and never)",
    ]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-v",
            "-p",
            "simulated_kernels",
            "-p",
            "no:cacheprovider",
            *tests,
        ],
        env=os.environ
        | {"JMODELS_TEST_KERNELS": str(tmp_path), "PYTHONPATH": str(PROJECT / "tests/helpers")},
        cwd=PROJECT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"[{isa}] PASSED" in done.stdout for isa in isas)
