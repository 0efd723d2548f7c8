"""HeadNorms, quantization and the project's own functions, against NumPy in float64."""

import numpy as np
import pytest

from jmodels_cli.architectures.layers.rope import frequencies
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import KERNELS, lib, pad, pointer
from jmodels_cli.engine.ops import Projection, Select
from kernel_rig import SIMD, Rig, identity
from support import assert_same_bits

SWEEP = (
    np.concatenate(
        [np.linspace(-12, 12, 2001), np.geomspace(1e-30, 1e4, 39), -np.geomspace(1e-30, 1e4, 40)]
    )
    .astype("f")
    .reshape(-1, 32)
)


@pytest.mark.parametrize("width", [1, 20, 64, 1153])
def test_norm(width):
    random = np.random.default_rng(width)
    x, weight, residual = (
        random.normal(size=(5, width)),
        random.normal(size=width),
        random.normal(size=(5, width)),
    )
    rig = Rig()
    source = rig.input(x)
    out = rig.graph.norm(source, pad(weight), 0.01)
    total = rig.graph.norm(source, pad(weight), 0.01, add_to=rig.input(residual))
    outcome = rig.run_everywhere([0] * 5)
    expected = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 0.01) * weight
    np.testing.assert_allclose(outcome.floats(out), expected, rtol=1e-5)
    np.testing.assert_allclose(outcome.floats(total), residual + expected, atol=1e-5)


def quantizing(x):
    rig = Rig()
    [out] = rig.graph.matmul(rig.input(x), Projection(identity(x.shape[1])))
    rig.graph.read(out, "blocks")
    return rig, out


def test_quantization():
    random = np.random.default_rng(0)
    x = (random.normal(size=(9, 320)) * 10 ** random.uniform(-25, 25, (9, 1))).astype("f")
    x[0, :32] = [127, *np.arange(-15, 16) + 0.5]  # ties go to even
    x[1, :32] = 2.0**-101
    x[2, :32] = 0
    rig, out = quantizing(x)
    blocks = rig.run_everywhere([0] * 9).blocks(out)

    grouped = x.reshape(9, -1, 32)
    largest = np.abs(grouped).max(axis=2)
    largest[largest < 2.0**-100] = 0
    inverse = np.divide(np.float32(127), largest, out=np.zeros_like(largest), where=largest > 0)
    np.testing.assert_array_equal(blocks["codes"], np.rint(grouped * inverse[..., None]))
    np.testing.assert_array_equal(blocks["scale"], largest / np.float32(127))
    for field, first in ("scaled_sum", 0), ("scaled_second_sum", 16):
        sums = blocks["codes"][..., first:].sum(axis=2).astype("f")
        np.testing.assert_array_equal(blocks[field], blocks["scale"] * sums)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("isa", KERNELS)
def test_quantization_does_not_hide_non_finite_values(isa, bad):
    rig, out = quantizing(np.array([[1.0] * 31 + [bad]]))
    assert np.isnan(rig.run(isa, [0]).blocks(out)["scale"]).all()


@pytest.mark.parametrize("isa", KERNELS)
def test_norm_does_not_hide_an_overflow(isa):
    rig = Rig()
    out = rig.graph.norm(rig.input(np.full((1, 32), 1e30)), pad(np.ones(32)), 0)
    assert np.isnan(rig.run(isa, [0]).floats(out)).all()


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_activation(activation):
    rig = Rig()
    out = rig.graph.gated(
        rig.input(SWEEP),
        Projection(identity(32)),
        Projection(identity(32), pad([1] * 32)),
        activation,
    )
    x = SWEEP.astype(np.float64)
    inner = x / 2 if activation == "silu" else np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    expected = x * (1 + np.tanh(inner)) / 2 * (SWEEP + 1)
    np.testing.assert_allclose(
        rig.run_everywhere([0] * len(x)).floats(out), expected, rtol=5e-6, atol=1e-9
    )


def test_softcap():
    rig = Rig()
    [out] = rig.graph.matmul(rig.input(SWEEP), Projection(identity(32)), softcap=3)
    np.testing.assert_allclose(
        rig.run_everywhere([0] * len(SWEEP)).floats(out), 3 * np.tanh(SWEEP / 3.0), atol=2e-6
    )


def test_exp():
    logits = np.linspace(-100, 0, 10007, dtype=np.float32)

    def weights(isa):
        out = np.full(len(logits) + 1, -1, np.float32)
        lib.jm_softmax_weights(
            KERNELS[isa], pointer(logits, "float"), len(logits), 0, 1, pointer(out, "float")
        )
        assert out[-1] == -1
        return out[:-1]

    expected = np.where(logits < -87, 0, np.exp(logits.astype(np.float64)))
    np.testing.assert_allclose(weights("scalar"), expected, rtol=3e-7)
    for isa in SIMD:
        assert_same_bits(weights(isa), weights("scalar"))


@pytest.mark.parametrize("start", [0, 130_000])
def test_angles_stay_accurate_far_out(start):
    rig = Rig()
    angles = rig.graph.rotation(frequencies(5e5, [1] * 16), adjacent=False).angles
    radians = np.outer(np.arange(start, start + 50), 5e5 ** -(np.arange(16) / 16))
    radians = np.hstack([-radians, radians])
    outcomes = {}
    for isa in KERNELS:
        sequence = Sequence(rig.graph.cache, start)
        outcomes[isa] = rig.run(isa, [0] * 50, sequence)
        outcomes[isa].assert_same_as(outcomes["scalar"], isa)
    np.testing.assert_allclose(
        outcomes["scalar"].floats(angles), np.hstack([np.cos(radians), np.sin(radians)]), atol=5e-7
    )


def test_layer_norm():
    random = np.random.default_rng(0)
    x, (weight, bias) = random.normal(3, 1, (3, 70)), random.normal(size=(2, 70))
    rig = Rig()
    out = rig.graph.layer_norm(rig.input(x), pad(weight), pad(bias), 0.1)
    outcome = rig.run_everywhere([0] * 3)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1)
    np.testing.assert_allclose(outcome.floats(out), expected * weight + bias, atol=1e-5)
    assert not outcome.padded_floats(out)[:, 70:].any()


def test_a_sigmoid_gate():
    x, factor = np.linspace(-100, 100, 201)[None], np.linspace(1, 2, 201)[None]
    rig = Rig()
    out = rig.graph.multiply(rig.input(x), "sigmoid", rig.input(factor))
    actual = rig.run_everywhere([0]).floats(out)
    np.testing.assert_allclose(actual, factor / (1 + np.exp(-x)), rtol=1e-6, atol=1e-37)


def test_select():
    x = np.random.default_rng(0).normal(size=(7, 40)).astype("f")
    rig = Rig()
    value = rig.input(x)
    rig.graph.add(Select(value, last=True))
    assert_same_bits(rig.run_everywhere([0] * 7, wanted=[0, 2, 6]).floats(value)[:3], x[[0, 2, 6]])


def test_an_average():
    rig, rows = Rig(), np.random.default_rng(0).normal(size=(37, 70))
    out = rig.graph.average(rig.input(rows))
    expected = rows.cumsum(0) / np.arange(1, 38)[:, None]
    np.testing.assert_allclose(rig.run_everywhere([0] * 37).floats(out), expected, atol=1e-6)
