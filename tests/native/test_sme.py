"""What the other kernel tests cannot tell of SME: that it ran, and how it is chosen.

They need a CPU that has it, so tests/slow/test_emulated.py runs them under qemu.
"""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.engine import device, program
from jmodels_cli.engine.native import FORMATS, KERNELS, ffi
from jmodels_cli.engine.ops import Projection
from kernel_rig import STRIP_KERNEL, Rig, copy_of_table, packed, strip_slot
from support import assert_same_bits
from tiny import random_rows

# Entering or leaving streaming mode raises every floating-point flag. No kernel divides by zero.
DIVIDED_BY_ZERO = 2


def product(name, columns, tokens):
    random, rig = np.random.default_rng(tokens), Rig()
    stored_as = name if name in FORMATS else "Q8_0"
    stored = random_rows(random, stored_as, 72, columns)
    matrix = packed(stored_as, stored, columns, per_channel=name not in FORMATS)
    [out] = rig.graph.matmul(rig.input(random.normal(size=(tokens, columns))), Projection(matrix))
    return lambda isa: rig.run(isa, [0] * tokens).floats(out)


@pytest.mark.parametrize(
    ("isa", "name", "tokens", "streams"),
    [
        *(("sme", name, 5, True) for name in ("per channel", "F32", "F16", "BF16")),
        ("sme", "per channel", 1, True),
        ("sme", "F16", 1, False),
        ("sme", "Q8_0", 5, False),
        ("neon-i8mm", "per channel", 5, False),
    ],
)
def test_streaming_mode_is_entered(isa, name, tokens, streams, monkeypatch):
    libm, table, flags = ctypes.CDLL("libm.so.6"), copy_of_table(isa), set()
    real = STRIP_KERNEL(int(ffi.cast("uintptr_t", table[strip_slot(name)])))

    @STRIP_KERNEL
    def watched(pointer):
        libm.feclearexcept(DIVIDED_BY_ZERO)
        real(pointer)
        flags.add(bool(libm.fetestexcept(DIVIDED_BY_ZERO)))

    table[strip_slot(name)] = ffi.cast("void *", ctypes.cast(watched, ctypes.c_void_p).value)
    monkeypatch.setitem(KERNELS, "watched", ffi.cast("jm_kernels *", table))
    product(name, 64, tokens)("watched")
    assert flags == {streams}


@pytest.mark.parametrize(
    ("name", "columns", "tokens"),
    [
        *itertools.product(["per channel", "F32", "F16", "BF16"], [288], [3, 4, 35]),
        ("per channel", 8192 + 288, 5),  # These two rows are longer than the stage.
        ("F16", 2048 + 36, 5),
    ],
)
def test_every_vector_length_gives_scalars_bits(name, columns, tokens):
    run = product(name, columns, tokens)
    assert_same_bits(run("sme"), run("scalar"))


@pytest.mark.parametrize("faster", ["sme", "neon-i8mm"])
def test_auto_keeps_the_faster_kernels(tiny, monkeypatch, faster):
    ran, real = [], device.Device.run

    def run(self, isa, *arguments):
        ran.append(isa)
        real(self, isa, *arguments)

    clock = SimpleNamespace(perf_counter=lambda: len(ran) + sum(isa != faster for isa in ran))
    monkeypatch.setattr(device.Device, "run", run)
    monkeypatch.setattr(program, "time", clock)
    for isa, expected in ("auto", faster), ("sme", "sme"):
        with Model.load(tiny(), policy="per-channel", isa=isa) as model:
            ran.clear()
            model.logits([1]), model.logits([1] * 40)
        assert ran == [expected] * 2


def test_disabling_neon_disables_it():
    assert (device.choose_isa(None), device.choose_isa(None, disable_neon=True)) == (
        "sme",
        "scalar",
    )
