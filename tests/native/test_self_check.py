import pytest

from jmodels_cli.engine import device as isa
from jmodels_cli.engine.native import FORMATS, KERNELS, ffi, lib

CHECKED = [
    "EMBED",
    "NORM",
    "QUANTIZE_ROWS",
    "MATMUL",
    "GATED",
    "ANGLES",
    "HEADS",
    "ATTEND",
    "CONVOLVE",
    "DELTA",
]
SLOTS = lib.JM_OP_KINDS + len(FORMATS) + 1  # the operations, and then the strip kernels
DO_NOTHING = ffi.callback("void(void *, void *, int, int, void *)", lambda *_: None)


def scalar_without(kind):
    """A kernel table in which one operation does nothing."""
    table = ffi.new("void *[]", ffi.unpack(ffi.cast("void **", KERNELS["scalar"]), SLOTS))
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
