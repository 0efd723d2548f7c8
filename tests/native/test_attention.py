"""Attention against NumPy, and the same bits however the rows are batched."""

import numpy as np
import pytest

from jmodels_cli.architectures.layers.rope import frequencies
from jmodels_cli.engine.kv_cache import Heads, Sequence
from jmodels_cli.engine.native import KERNELS, pad
from jmodels_cli.engine.parameters import HeadNorms
from kernel_rig import SIMD, Rig
from support import assert_same_bits

LENGTH = 270
CASES = {
    "grouped": (Heads(6, 2, 16, 16), 16, True),
    "ragged": (Heads(2, 2, 20, 36), 12, False),
    "window": (Heads(4, 1, 32, 32, window=131), 32, False),
    "narrow window": (Heads(1, 1, 8, 8, window=3), 8, True),
    "bidirectional": (Heads(4, 2, 16, 16, bidirectional=True), 16, True),
    "bidirectional window": (Heads(2, 1, 32, 32, window=70, bidirectional=True), 32, False),
}


def build(heads, rotated, adjacent, q, k, v, norms=None, q8=False):
    rig = Rig(int8_cache=q8)
    turning = rig.graph.rotation(frequencies(100, [1] * (rotated // 2)), adjacent)
    norms = HeadNorms(*map(pad, norms or ()), epsilon=1e-3)
    projections = [rig.input(rows) for rows in (q, k, v)]
    return rig, rig.graph.attend(rig.graph.cache.add(heads), projections, turning, 0.4, norms)


def in_batches(rig, out, isa, sizes):
    sequence = Sequence(rig.graph.cache)
    sequence.reserve(sum(sizes))
    for page in sequence.pages.values():
        page[:] = 0xFF  # NaN, which spreads if a masked slot is ever multiplied
    outcomes = [rig.run(isa, [0] * size, sequence, first_row=sequence.length) for size in sizes]
    return np.vstack([outcome.floats(out) for outcome in outcomes])


def hadamard(size):
    """Mixes each run of dimensions, and keeps lengths and angles."""
    matrix = np.ones((1, 1))
    while len(matrix) < min(64, size & -size):
        matrix = np.kron([[1, 1], [1, -1]], matrix) / np.sqrt(2)
    return np.kron(np.eye(size // len(matrix)), matrix)


def reference(heads, rotated, adjacent, q, k, v, norms, q8):
    def prepared(x, weight):
        x = x.reshape(LENGTH, -1, heads.key_size)
        x = x / np.sqrt((x * x).mean(axis=2, keepdims=True) + 1e-3) * weight
        half = rotated // 2
        first, second = (
            (np.s_[..., :rotated:2], np.s_[..., 1:rotated:2])
            if adjacent
            else (np.s_[..., :half], np.s_[..., half:rotated])
        )
        turn = np.exp(1j * np.outer(np.arange(LENGTH), 100 ** -(np.arange(half) / half)))
        turned = (x[first] + 1j * x[second]) * turn[:, None]
        x[first], x[second] = turned.real, turned.imag
        return x @ hadamard(heads.key_size) if q8 else x

    def cached(x):
        step = abs(x).max(axis=2, keepdims=True) / 127
        x = np.rint(x / step) * step if q8 else x.astype(np.float16)
        return np.repeat(x, heads.heads // heads.kv_heads, axis=1).astype(float)

    scores = 0.4 * np.einsum("qhd,khd->hqk", prepared(q, norms[0]), cached(prepared(k, norms[1])))
    distance = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
    distance = abs(distance) if heads.bidirectional else distance
    weights = np.exp(scores) * ((distance >= 0) & (distance < (heads.window or LENGTH)))
    weights /= weights.sum(axis=2, keepdims=True)
    values = cached(v.reshape(LENGTH, heads.kv_heads, -1))
    return np.einsum("hqk,khd->qhd", weights, values).reshape(LENGTH, -1)


@pytest.mark.parametrize("q8", [False, True], ids=["f16", "q8"])
@pytest.mark.parametrize("case", CASES)
def test_attention(case, q8):
    heads = CASES[case][0]
    random = np.random.default_rng(0)
    widths = (
        heads.heads * heads.key_size,
        heads.kv_heads * heads.key_size,
        heads.kv_heads * heads.value_size,
    )
    inputs = [random.normal(size=(LENGTH, width)).astype("f").astype(float) for width in widths]
    norms = [random.uniform(0.5, 2, heads.key_size) for _ in range(2)]
    rig, out = build(*CASES[case], *inputs, norms, q8)

    expected = in_batches(rig, out, "scalar", [LENGTH])
    # A key that rounds the other way accounts for the looser tolerance.
    errors = abs(expected - reference(*CASES[case], *inputs, norms, q8))
    assert errors.max() < (3e-2 if q8 else 3e-3) and np.median(errors) < 1e-5
    ragged = [LENGTH] if heads.bidirectional else [1, 3, 120, 1, 8, 9, 113, 1, 1, 13]
    assert_same_bits(in_batches(rig, out, "scalar", ragged), expected)
    for isa in SIMD:
        assert_same_bits(in_batches(rig, out, isa, [LENGTH]), expected)
        assert_same_bits(in_batches(rig, out, isa, ragged), expected)


@pytest.mark.parametrize("isa", KERNELS)
@pytest.mark.parametrize("count", [3, 20])
def test_a_bidirectional_query_sees_its_whole_text(isa, count):
    values, zeros = np.arange(count * 32.0).reshape(count, 32), np.zeros((count, 2))
    rig, out = build(Heads(1, 1, 2, 32, bidirectional=True), 2, True, zeros, zeros, values)
    means = np.tile(values.mean(axis=0), (count, 1))
    np.testing.assert_allclose(in_batches(rig, out, isa, [count]), means, rtol=1e-6)


@pytest.mark.parametrize("isa", KERNELS)
def test_values_are_clamped_and_rounded_to_even(isa):
    halves = np.arange(0, 0x7BFF, 61, dtype=np.uint16)
    ties = (halves.view(np.float16).astype("f") + (halves + 1).view(np.float16).astype("f")) / 2
    values = np.resize(
        np.concatenate([[1e9, -1e9, 65520], ties, -ties, np.nextafter(ties, np.inf)]), (4, 512)
    ).astype("f")
    zeros = np.zeros((4, 2))
    rig, out = build(Heads(1, 1, 2, 512, window=1), 2, True, zeros, zeros, values)
    np.testing.assert_array_equal(
        in_batches(rig, out, isa, [4]), values.clip(-65504, 65504).astype(np.float16)
    )
