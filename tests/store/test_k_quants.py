"""The gguf package reads back what we write, as closely as the type allows."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from gguf.quants import dequantize

from jmodels_cli.store.convert.k_quants import quantize

TYPES = {"Q4_K": 0.075, "Q5_K": 0.038, "Q6_K": 0.019}


def round_trip(values, name):
    kind = GGMLQuantizationType[name]
    return dequantize(quantize(values.astype("f"), kind), kind)


@pytest.mark.parametrize("name", TYPES)
def test_the_error_on_normal_weights(name):
    values = np.random.default_rng(0).normal(0, 0.02, (300, 512))
    assert np.std(round_trip(values, name) - values) < TYPES[name] * 0.02


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("value", [0, 1e-30, 0.5, -0.5])
def test_a_constant_block(name, value):
    np.testing.assert_allclose(round_trip(np.full((1, 256), value), name), value, atol=1e-3)
