"""Each number of rows takes its own way through the tiles, and all must give scalar's bits."""

import numpy as np
import pytest

from jmodels_cli.engine.kv_cache import Heads, Sequence
from jmodels_cli.engine.native import FORMATS, KERNELS, allocate, pad
from jmodels_cli.engine.ops import Projection
from jmodels_cli.engine.parameters import Experts, HeadNorms
from jmodels_cli.engine.weights import Matrix
from kernel_rig import SIMD, STORE, Rig, packed
from support import assert_same_bits
from tiny import random_rows

# Every small batch, and then both sides of each size at which a kernel changes its plan.
BATCHES = [*range(1, 19), 20, 21, 24, 25, 38]
if any(isa.startswith("avx512") for isa in KERNELS):
    BATCHES = [*range(1, 41), 48, 49, 50, 51, 64, 65, 99]


def columns_of(name):
    """More than the two chunks that NEON stages, ending in part of one if the format allows."""
    return {1: 262, 32: 544, 64: 576, 128: 640, 256: 768}[FORMATS[name].columns]


def assert_every_batch_equals_scalar(rig, out, batches=BATCHES):
    expected = rig.run("scalar", [0] * max(batches)).floats(out)
    for isa in SIMD:
        for rows in batches:
            assert_same_bits(rig.run(isa, [0] * rows).floats(out), expected[:rows])


def random_input(rig, random, columns):
    x = rig.input(random.normal(size=(max(BATCHES), columns)))
    return rig.graph.norm(x, pad(np.ones(columns)), 0)


@pytest.mark.parametrize("name", [*FORMATS, "per channel"])
def test_every_batch_size(name):
    """The rig cuts these seven strips into pairs and single ones."""
    stored_as = name if name in FORMATS else "Q8_0"
    random, rig, columns = np.random.default_rng(0), Rig(), columns_of(stored_as)
    stored = random_rows(random, stored_as, 200, columns)
    matrix = packed(stored_as, stored, columns, per_channel=name not in FORMATS)
    [out] = rig.graph.matmul(random_input(rig, random, columns), Projection(matrix))
    assert_every_batch_equals_scalar(rig, out)


@pytest.mark.parametrize("names", [("Q4_K", "Q4_K"), ("Q4_K", "Q5_K"), ("F16", "Q8_0")])
def test_a_gate_pairs_with_its_own_format_only(names):
    random, rig = np.random.default_rng(1), Rig()
    gate, up = (Projection(packed(name, random_rows(random, name, 70, 512), 512)) for name in names)
    out = rig.graph.gated(random_input(rig, random, 512), gate, up, "silu")
    assert_every_batch_equals_scalar(rig, out, [1, 5, 11, max(BATCHES)])


def test_pairs_of_strips_stay_within_their_expert():
    random, rig, count = np.random.default_rng(2), Rig(), 4

    def stack():
        matrix = Matrix(96, 96, FORMATS["Q4_0"], stack=count)
        STORE[matrix] = allocate(matrix.size)
        for expert in range(count):
            matrix.pack(STORE[matrix], random_rows(random, "Q4_0", 96, 96), expert=expert)
        return Projection(matrix)

    # The first expert gets nearly every row, and the last very few.
    scores = rig.input(random.normal([2, 1, 0, -1], size=(max(BATCHES), count)))
    experts = Experts(stack(), stack(), stack(), "silu", 2)
    assert_every_batch_equals_scalar(
        rig, rig.graph.mixture(random_input(rig, random, 96), scores, experts)
    )


@pytest.mark.parametrize(
    "heads",
    [
        pytest.param(Heads(32, 32, 8, 32), id="merged by head"),
        pytest.param(Heads(3, 1, 64, 96), id="six panels of values"),
        pytest.param(Heads(48, 2, 8, 32, window=5), id="large groups behind a window"),
    ],
)
@pytest.mark.parametrize("isa", KERNELS)
def test_drafts_across_the_end_of_a_page(heads, isa):
    random, rig, start, length = np.random.default_rng(3), Rig(), 124, 136
    widths = (
        heads.heads * heads.key_size,
        heads.kv_heads * heads.key_size,
        heads.kv_heads * heads.value_size,
    )
    inputs = [rig.input(random.normal(size=(length, width))) for width in widths]
    out = rig.graph.attend(rig.graph.cache.add(heads), inputs, None, 0.4, HeadNorms())
    rig.graph.matmul(
        out, Projection(packed("Q8_0", random_rows(random, "Q8_0", 1, out.width), out.width))
    )
    expected = rig.run("scalar", [0] * length)

    prefix = Sequence(rig.graph.cache)
    rig.run(isa, [0] * start, prefix)
    for rows in range(1, length - start + 1):
        actual = rig.run(isa, [0] * rows, prefix.fork(start), first_row=start)
        assert_same_bits(actual.floats(out), expected.floats(out)[start:][:rows])
        assert (actual.as_multiplied(out) == expected.as_multiplied(out)[start:][:rows]).all()
