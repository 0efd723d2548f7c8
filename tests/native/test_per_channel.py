"""One scale for each row and each token, against the same arithmetic in NumPy."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from gguf.quants import dequantize

from jmodels_cli.engine.ops import Projection
from jmodels_cli.engine.weights import MAX_PER_CHANNEL_COLUMNS
from kernel_rig import Rig, packed
from tiny import random_rows


def check(stored, x):
    matrix = packed("Q8_0", stored, x.shape[1], per_channel=True)
    lookup = Rig()
    out = lookup.graph.embed(matrix)
    weights = lookup.run_everywhere(list(range(len(stored)))).floats(out)
    original = dequantize(stored, GGMLQuantizationType.Q8_0)
    steps = np.abs(original).max(axis=1, keepdims=True) / 127
    assert (np.abs(weights - original) <= 0.5001 * steps).all()

    rig = Rig()
    [out] = rig.graph.matmul(rig.input(x), Projection(matrix))
    largest = np.abs(x).max(axis=1, keepdims=True)
    dots = np.rint(x * (127 / largest)).astype(int) @ np.rint(weights / steps).astype(int).T
    expected = dots * (largest / 127) * steps.T
    np.testing.assert_allclose(rig.run_everywhere([0] * len(x)).floats(out), expected, rtol=1e-6)


@pytest.mark.parametrize(("rows", "batch"), [(97, 1), (47, 3), (16, 8), (81, 13), (40, 23)])
def test_random_products(rows, batch):
    random = np.random.default_rng(batch)
    check(random_rows(random, "Q8_0", rows, 352), random.normal(size=(batch, 352)).astype("f"))


@pytest.mark.parametrize("batch", [1, 13])
def test_the_longest_row_does_not_overflow(batch):
    blocks = MAX_PER_CHANNEL_COLUMNS // 32
    stored = np.tile(np.array([0, 0x3C] + [0x80] * 32, np.uint8), (1, blocks))  # 1.0 * -128
    check(stored, np.ones((batch, blocks * 32), "f"))
