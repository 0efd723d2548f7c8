"""Other CPUs, under qemu: the kernel tests on each, and one hash from all."""

import json
import os
import platform
import shutil
import subprocess

import pytest

from support import PROJECT, jmodels, require

EMULATE = PROJECT / "scripts" / "emulate"
# Where OpenBLAS is pinned to the host's kernels, importing NumPy kills a CPU that has no AVX.
SCALAR_X86 = "Haswell,-f16c" if "OPENBLAS_CORETYPE" in os.environ else "Nehalem"


@pytest.fixture(scope="module", autouse=True)
def emulators():
    require(
        platform.machine() == "x86_64" and shutil.which("apt-get"),
        "emulation needs Debian on x86-64",
    )
    tools = "qemu-aarch64", "aarch64-linux-gnu-gcc"
    require(
        all(map(shutil.which, tools)), "run `scripts/emulate neoverse-n1 info` once to install qemu"
    )


def emulate(cpu, *arguments, env=None):
    command = [EMULATE, cpu, *map(str, arguments)]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=PROJECT,
        env=os.environ | (env or {}),
        check=False,
    )


def on_arm(*arguments, cpu="max"):
    done = emulate(cpu, "--pytest", "-q", "-p", "no:cacheprovider", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


def test_arm_kernels_equal_scalar():
    # The first two run no kernel. The others add nothing to what test_tiles.py runs.
    left_out = "compilation or partition or grid or (matmul and random_products and not 13-float)"
    on_arm("tests/native", "-k", f"not ({left_out})")


def test_sme_kernels_run_and_equal_scalar():
    """Without SME the first file would not be found, which is an error."""
    on_arm("tests/native/test_sme.py", "tests/native/test_per_channel.py", cpu="sme")


@pytest.mark.parametrize("size", [16, 32, 256])
def test_other_streaming_vector_lengths(size):
    chosen = "vector_length and not F32 and not BF16"
    on_arm("tests/native/test_sme.py", "-k", chosen, cpu=f"sme,sme-default-vector-length={size}")


def test_every_architecture_has_its_hash_on_arm():
    files = "tests/released/test_logits.py", "tests/store/test_calibrating.py"
    on_arm(*files, "-k", "(every_architecture or every_machine) and not deep and not llama3")


def test_every_encoder_of_pictures_has_its_hash_on_arm():
    on_arm("tests/vision/test_same_bits.py", "-k", "has_its_hash")


@pytest.mark.parametrize(
    ("cpu", "flags", "name", "isa"),
    [
        ("neoverse-n1", [], "gemma3-capped", "neon"),
        ("neoverse-n1", ["--disable-neon"], "gemma3", "scalar"),
        ("neoverse-n1", [], "bonsai", "neon"),
        ("max", [], "llama3", "neon-i8mm"),
        ("neoverse-n1", ["--kv-type", "q8"], "nemotron_h_moe", "neon"),
        ("sme", ["--policy", "per-channel"], "llama", "sme"),
        ("cortex-a72", [], "llama", "scalar"),
        (SCALAR_X86, [], "llama-ragged", "scalar"),
    ],
)
def test_one_hash_on_every_cpu(tiny, cpu, flags, name, isa):
    arguments = ["verify", tiny(name, "mixed"), "--json"]
    done = emulate(cpu, *arguments, *flags)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["runs"][0]["isa"] == isa
    ours = json.loads(jmodels(*arguments, *flags).stdout)
    for key in "logits_sha256", "paged_logits_sha256":
        assert report[key] and report[key] == ours[key]


def test_sampled_text_is_the_same_on_arm(tiny):
    arguments = [
        "run",
        tiny("gemma3"),
        "-p",
        "hi",
        "-n",
        "30",
        "--temp",
        "0.9",
        "--top-p",
        "0.9",
        "--seed",
        "5",
        "--json",
    ]
    theirs = json.loads(
        emulate("neoverse-n1", *arguments, env={"JMODELS_KERNELS_DISABLE_NEON": "1"}).stdout
    )
    assert (theirs["isa"], theirs["token_ids"]) == (
        "scalar",
        json.loads(jmodels(*arguments).stdout)["token_ids"],
    )


def test_a_missing_instruction_set_is_an_error_not_a_crash():
    done = emulate("cortex-a72", "info", "--isa", "neon")
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot run neon" in done.stderr
