"""The start-up check must pass real kernels, and notice one wrong float anywhere in a tile."""

import ctypes

import pytest

from jmodels_cli.engine import device as isa
from jmodels_cli.engine.native import KERNELS, ffi, lib
from kernel_rig import STRIP_KERNEL, copy_of_table, strip_slot

CHECKED = [
    "EMBED",
    "NORM",
    "QUANTIZE_ROWS",
    "MATMUL",
    "GATED",
    "ANGLES",
    "HEADS",
    "ATTEND",
    "MERGE",
    "MULTIPLY",
    "CONVOLVE",
    "DELTA",
]
DO_NOTHING = ffi.callback("void(void *, void *, int, int, void *, void *)", lambda *_: None)


def scalar_without(kind):
    """A kernel table in which one operation does nothing."""
    table = copy_of_table("scalar")
    table[getattr(lib, f"JM_{kind}")] = DO_NOTHING
    return table


@pytest.mark.parametrize("name", KERNELS)
def test_real_kernels_pass(name):
    assert isa.matches_scalar(KERNELS[name])


@pytest.mark.parametrize("kind", CHECKED)
def test_broken_kernels_fall_back_with_a_warning(kind, monkeypatch, caplog):
    table = scalar_without(kind)
    monkeypatch.setattr(
        isa, "KERNELS", {"scalar": KERNELS["scalar"], "neon": ffi.cast("jm_kernels *", table)}
    )
    assert isa.choose_isa("auto") == "scalar"
    assert "neon kernels give wrong results" in caplog.text


# A direct tile of one token and of eight, the end of a staged or held one, and of a wide one.
@pytest.mark.parametrize(("tokens", "row"), [(1, 0), (8, 7), (13, 11), (13, 12), (65, 62)])
@pytest.mark.parametrize("format_name", ["F16", "Q4_K", "per channel"])
def test_one_wrong_bit_in_the_last_row_and_vector_of_a_tile(format_name, tokens, row):
    table = copy_of_table(list(KERNELS)[-1])
    slot = strip_slot(format_name)
    real = STRIP_KERNEL(int(ffi.cast("uintptr_t", table[slot])))

    @STRIP_KERNEL
    def wrong(pointer):
        real(pointer)
        product = pointer.contents
        if product.tokens == tokens and product.strip_count == 2:
            product.strips[1].out[row][31] ^= 1

    assert isa.matches_scalar(ffi.cast("jm_kernels *", table))
    table[slot] = ffi.cast("void *", ctypes.cast(wrong, ctypes.c_void_p).value)
    assert not isa.matches_scalar(ffi.cast("jm_kernels *", table))
