"""A mixture of experts against its definition in float64."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from gguf.quants import dequantize

from jmodels_cli.engine.native import FORMATS, allocate, pad
from jmodels_cli.engine.ops import Projection
from jmodels_cli.engine.parameters import Experts
from jmodels_cli.engine.weights import Matrix
from kernel_rig import STORE, Rig
from random_model import as_type
from support import assert_same_bits

COUNT, USED, WIDTH, HIDDEN = 5, 3, 288, 64
SCALES = np.linspace(0.5, 1.5, COUNT)


def stack(name, weights):
    """The packed matrices, and their values. An expert that is all NaN must never be read."""
    matrix = Matrix(*weights.shape[1:], FORMATS[name], stack=COUNT)
    STORE[matrix] = allocate(matrix.size)
    stored = as_type(name)("", weights.astype("f"))[0].view("B")
    for expert, rows in enumerate(stored):
        matrix.pack(STORE[matrix], rows, expert=expert)
    STORE[matrix].reshape(COUNT, -1)[-1] = 0xFF
    return Projection(matrix), dequantize(stored, GGMLQuantizationType[name]).astype(np.float64)


def build(name, x, scores, biases=None):
    random = np.random.default_rng(0)
    shapes = (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    matrices, values = zip(
        *(stack(name, random.normal(0, 0.06, (COUNT, *shape))) for shape in shapes), strict=True
    )
    rig = Rig()
    source, experts = rig.input(x), Experts(*matrices, "silu", USED, pad(SCALES), biases)
    shared = source, rig.input(scores[:, :1])
    out = rig.graph.mixture(rig.graph.multiply(source), rig.input(scores), experts, shared)
    return rig, out, values


@pytest.mark.parametrize(("name", "tolerance"), [("F32", 1e-5), ("Q8_0", 0.03)])
def test_a_mixture(name, tolerance):
    random = np.random.default_rng(1)
    x, scores = random.normal(size=(19, WIDTH)), random.normal(size=(19, COUNT))
    scores[:, -1] = -9
    scores[:2] = [[0, 0, 0, 0, 0], [1, 2, 1, 1, 1]]  # ties go to the lowest index
    rig, out, (gate, up, down) = build(name, x, scores)
    actual = rig.run_everywhere([0] * len(x)).floats(out)

    for row in range(len(x)):
        chosen = np.argsort(-scores[row], kind="stable")[:USED]
        weights = np.exp(scores[row, chosen]) / np.exp(scores[row, chosen]).sum() * SCALES[chosen]
        gates = gate[chosen] @ x[row]
        hidden = gates / (1 + np.exp(-gates)) * (up[chosen] @ x[row])
        expected = np.einsum("e,ewh,eh->w", weights, down[chosen], hidden)
        expected += x[row] / (1 + np.exp(-scores[row, 0]))
        np.testing.assert_allclose(actual[row], expected, atol=tolerance)
    assert_same_bits(rig.run_everywhere([0], first_row=7).floats(out)[0], actual[7])


@pytest.mark.parametrize("biases", [None, pad(np.zeros(COUNT))], ids=["softmax", "sigmoid"])
def test_a_score_that_is_not_finite_is_not_passed_over(biases):
    rig, out, _ = build("F32", np.ones((1, WIDTH)), np.array([[3, 2, 1, np.nan, 0]]), biases)
    assert np.isnan(rig.run("scalar", [0]).floats(out)).all()
