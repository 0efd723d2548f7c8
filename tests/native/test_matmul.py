"""Every format on every instruction set equals scalar, and scalar equals the gguf package."""

import numpy as np
import pytest

from jmodels_cli.engine.native import FORMATS, KERNELS, PANEL, pad
from jmodels_cli.engine.ops import Projection
from kernel_rig import Rig, identity, packed
from support import assert_same_bits
from tiny import dequantized, random_rows

QUANTIZED = [name for name, format in FORMATS.items() if format.quantized]
GROWTH = {
    "Q3_K": 1.037,
    "PTQ1_0": 1.22,
    "TQ1_0": 1.23,
    "IQ3_S": 1.22,
    "IQ3_XXS": 1.37,
    "IQ1_S": 1.4,
    "IQ1_M": 1.4,
}
GROWTH |= {"IQ2_S": 1.2, "IQ2_XS": 1.33, "IQ2_XXS": 1.37}


def ragged_columns(name):
    """Past one chunk, and ending in part of one if the format allows."""
    return {1: 301, 32: 352, 64: 320, 128: 384, 256: 512}[FORMATS[name].columns]


def check_product(name, stored, x, int8=True):
    columns = x.shape[1]
    rig = Rig(int8)
    normed = rig.graph.norm(rig.input(x), pad(np.ones(columns)), 0)
    [out] = rig.graph.matmul(normed, Projection(packed(name, stored, columns)))
    outcome = rig.run_everywhere([0] * len(x))

    weights = dequantized(stored, name).astype(np.float64)
    inputs = outcome.as_multiplied(normed)
    error = np.abs(outcome.floats(out) - inputs @ weights.T)
    assert (error <= 2e-6 * (np.abs(inputs) @ np.abs(weights).T) + 1e-9).all()
    assert not outcome.padded_floats(out)[:, out.width :].any()
    return outcome, normed, out


@pytest.mark.parametrize("int8", [True, False], ids=["int8", "float"])
@pytest.mark.parametrize(
    ("rows", "batch"), [(1, 1), (97, 1), (33, 2), (47, 3), (16, 10), (81, 13), (40, 23)]
)
@pytest.mark.parametrize("name", FORMATS)
def test_random_products(name, rows, batch, int8):
    random, columns = np.random.default_rng([rows, batch]), ragged_columns(name)
    x = random.normal(size=(batch, columns)) * 10 ** random.uniform(-2, 1, columns)
    check_product(name, random_rows(random, name, rows, columns), x, int8)


# 0x80 is a weight of -128 and a Q6_K scale of -128. The others fill every plane with an extreme.
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("batch", [1, 4, 25])
@pytest.mark.parametrize("name", QUANTIZED)
def test_extreme_codes_do_not_overflow(name, batch, fill):
    patterns = [[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]]
    x = np.tile((patterns * 7)[:batch], 64).astype(float)
    stored = random_rows(np.random.default_rng(fill), name, 20, 256, fill)
    outcome, normed, _ = check_product(name, stored, x)
    assert (np.abs(outcome.blocks(normed)["codes"]) == 127).all()


@pytest.mark.parametrize("scales", [(-128, -128), (-128, 127), (127, -128)])
def test_largest_q6_k_sum(scales):
    """Every code is -32. NEON's tiles multiply by the difference of a block's two scales."""
    stored = random_rows(np.random.default_rng(0), "Q6_K", 16, 256, fill=0)
    stored[:, 192:208] = np.array(scales * 8, np.int8).view(np.uint8)
    for signs in [1, 1], [1, -1]:
        for batch in 1, 4, 25:
            check_product("Q6_K", stored, np.tile(np.repeat(signs, 16), (batch, 8)).astype(float))


def underflowing_activation():
    """The largest of a block whose scale, times 2^-24, rounds down by less than 2^-150."""
    values = np.linspace(1, 2, 100, dtype=np.float32) * np.float32(2.0**-100)
    scales = values / np.float32(127)
    errors = (scales * np.float32(2.0**-24)).astype(float) - scales.astype(float) * 2.0**-24
    return values[(errors < 0) & (errors > -(2.0**-150))][0]


@pytest.mark.parametrize("batch", [1, 2, 25])
def test_a_sum_that_underflows_keeps_its_sign(batch):
    """Block 0 leaves -0. The others have scales and minimums of zero, and each term is -0."""
    stored = np.zeros((16, 144), np.uint8)
    stored[:, [0, 2]] = 1  # d and dmin are 2^-24
    stored[:, [4, 8]] = 1  # block 0's sc and m
    stored[:, 16::32] = 0x11  # the first code of each block
    stored[:, 17] = 1  # and the second of block 0
    values = np.zeros((8, 32), np.float32)
    values[0, :2] = underflowing_activation() * np.array([1, -126 / 127])
    values[1:, :2] = -1, 1
    rig = Rig()
    x = rig.graph.norm(rig.input(np.ones((batch, 256))), pad(values.ravel()), 0)
    [out] = rig.graph.matmul(x, Projection(packed("Q4_K", stored, 256)))
    sums = rig.run_everywhere([0] * batch).floats(out)
    assert_same_bits(sums, np.full((batch, 16), -0.0, np.float32))


@pytest.mark.parametrize("name", FORMATS)
def test_packing_loses_nothing(name):
    columns = ragged_columns(name)
    stored = random_rows(np.random.default_rng(1), name, 37, columns)
    rig = Rig()
    out = rig.graph.embed(packed(name, stored, columns))
    looked_up = rig.run_everywhere(list(range(37))).floats(out)
    # Adding zero makes any zero positive.
    assert_same_bits(looked_up + 0, dequantized(stored, name) + 0)


@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name].grid_entries])
def test_every_entry_of_a_grid_is_packed(name):
    """So many random blocks draw each of the largest grid's entries 32 times, on average."""
    stored = random_rows(np.random.default_rng(2), name, 16, 32768)
    rig = Rig()
    out = rig.graph.embed(packed(name, stored, 32768))
    looked_up = rig.run(list(KERNELS)[-1], list(range(16))).floats(out)
    assert np.array_equal(looked_up, dequantized(stored, name))


def test_the_halves_of_nvfp4_keep_their_own_scales():
    """Each half's sum is as large as it can be, and the scales are as far apart."""
    stored = np.tile(np.array([0x7E, 0x01, 0x01, 0x7E] + [0x77] * 16 + [0xFF] * 16, "B"), (16, 1))
    for signs in [1, 1], [1, -1], [-1, 1], [1, 0], [0, -1]:
        for batch in 1, 16:
            check_product("NVFP4", stored, np.tile(np.repeat(signs, 16), (batch, 2)).astype(float))


@pytest.mark.parametrize("name", FORMATS)
def test_packing_keeps_the_size(name):
    growth = GROWTH.get(name, 1.03)
    assert FORMATS[name].packed_bytes <= growth * PANEL * FORMATS[name].stored_bytes


def test_every_mxfp4_scale_is_read_exactly():
    stored = np.full((256, 17), 0x91, np.uint8)  # 1 and -1
    stored[:, 0] = range(256)
    rig = Rig()
    out = rig.graph.embed(packed("MXFP4", stored, 32))
    looked_up = rig.run_everywhere(list(range(256))).floats(out)
    assert_same_bits(looked_up, dequantized(stored, "MXFP4"))


def test_every_finite_half_is_read_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(31, -1)
    rig = Rig()
    out = rig.graph.embed(packed("F16", halves.view(np.uint8), halves.shape[1]))
    assert_same_bits(rig.run_everywhere(list(range(31))).floats(out), halves.astype(np.float32))


def test_fma_rounds_once():
    """The sum is just past halfway between two floats, by less than a double can hold."""
    weights = np.array([[1, 1 + 2.0**-15]], np.float32)
    x = np.array([[2.0**24 + 2, 1 - 2.0**-15]], np.float32)  # 2^24 + 3 - 2^-30
    rig = Rig()
    [out] = rig.graph.matmul(rig.input(x), Projection(packed("F32", weights.view("B"), 2)))
    assert rig.run_everywhere([0]).floats(out)[0, 0] == 2.0**24 + 2


@pytest.mark.parametrize("batch", [1, 11])
def test_parts_biases_and_residual(batch):
    random = np.random.default_rng(2)
    x, residual, bias = (
        random.normal(size=(batch, 40)),
        random.normal(size=(batch, 40)),
        random.normal(size=40),
    )
    stored = [random_rows(random, "F32", rows, 40) for rows in (70, 5, 33)]
    rig = Rig()
    source = rig.input(x)
    outs = rig.graph.matmul(source, *(Projection(packed("F32", rows, 40)) for rows in stored))
    [total] = rig.graph.matmul(
        source, Projection(identity(40), pad(bias)), add_to=rig.input(residual)
    )
    outcome = rig.run_everywhere([0] * batch)
    for out, rows in zip(outs, stored, strict=True):
        np.testing.assert_allclose(outcome.floats(out), x @ rows.view("f").T, atol=1e-5)
    np.testing.assert_allclose(outcome.floats(total), residual + x + bias, atol=1e-6)
