"""The VNNI kernels through SIMDe. A CPU that has them also runs them natively, in every test."""

import os
import subprocess
import sys
from pathlib import Path

from jmodels_cli.engine.native import KERNELS
from support import PROJECT, require

FLAGS = "-std=gnu11 -O1 -ffp-contract=off -mavx2 -mfma -mf16c -Wno-psabi -shared -fPIC"


def test_vnni_kernels_equal_scalar(tmp_path):
    require("avx2" in KERNELS, "SIMDe needs AVX2 here, to keep each fma fused")
    require(Path("/usr/include/simde").exists(), "needs SIMDe (libsimde-dev)")
    builds = [
        subprocess.Popen(
            [
                "cc",
                *FLAGS.split(),
                "-include",
                "tests/native/simde_shim.h",
                f"native/isa/{isa}/kernels.c",
                "-o",
                tmp_path / f"{isa}.so",
            ],
            cwd=PROJECT,
        )
        for isa in ("avx_vnni", "avx512_vnni")
    ]
    assert [build.wait() for build in builds] == [0, 0]

    tests = [
        "tests/native",
        "tests/architectures",
        "-k",
        "not architectures or (never and not deep)",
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
    assert "[avx-vnni] PASSED" in done.stdout and "[avx512-vnni] PASSED" in done.stdout
