"""The convolution, DeltaNet and Mamba-2 against their definitions in float64, in any batches."""

import numpy as np
import pytest

from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import KERNELS, pad
from jmodels_cli.engine.parameters import DeltaHeads, ScanHeads
from kernel_rig import Rig
from support import assert_same_bits

BATCHES = [[1, 1, 2, 33], [36, 1]]
LENGTH = 37


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def the_same_everywhere(rig, out):
    def in_batches(isa, sizes):
        sequence = Sequence(rig.graph.cache)
        outcomes = (rig.run(isa, [0] * n, sequence, first_row=sequence.length) for n in sizes)
        return np.vstack([outcome.padded_floats(out) for outcome in outcomes])

    expected = in_batches("scalar", [LENGTH])
    for isa in KERNELS:
        for sizes in BATCHES:
            assert_same_bits(in_batches(isa, sizes), expected)
    assert not expected[:, out.width :].any()
    return expected[:, : out.width]


@pytest.mark.parametrize(("channels", "taps"), [(300, 4), (7, 3), (32, 1)])
def test_convolution(channels, taps):
    random = np.random.default_rng(taps)
    x, kernels = random.normal(size=(LENGTH, channels)), random.normal(size=(channels, taps))
    rig = Rig()
    actual = the_same_everywhere(rig, rig.graph.convolve(rig.input(x), kernels, "silu"))
    sums = np.transpose([np.convolve(x[:, c], kernels[c, ::-1])[:LENGTH] for c in range(channels)])
    np.testing.assert_allclose(actual, sums * sigmoid(sums), atol=1e-5)


@pytest.mark.parametrize("heads", [DeltaHeads(2, 4, 32), DeltaHeads(1, 1, 96)], ids=str)
def test_delta_net(heads):
    random, count, size = np.random.default_rng(0), heads.value_heads, heads.size
    x, gate, steps, rates = (
        random.normal(size=(LENGTH, width))
        for width in (heads.channels, count * size, count, count)
    )
    steps *= 10  # over all of softplus's range
    log_decays, norm = -random.uniform(0.01, 0.2, count), random.normal(size=size)
    rig = Rig()
    inputs = [rig.input(rows) for rows in (x, gate, steps, rates)]
    actual = the_same_everywhere(
        rig, rig.graph.delta(heads, inputs, pad(log_decays), pad(norm), 1e-6)
    )

    by_head, expected = x.reshape(LENGTH, -1, size), np.zeros((LENGTH, count, size))
    units = by_head / np.sqrt((by_head**2).sum(axis=2, keepdims=True) + 1e-6)
    for head in range(count):
        state, key_head = np.zeros((size, size)), head % heads.key_heads
        for t in range(LENGTH):
            query, key = units[t, key_head], units[t, heads.key_heads + key_head]
            state *= np.exp(log_decays[head] * np.logaddexp(0, steps[t, head]))
            error = by_head[t, 2 * heads.key_heads + head] - key @ state
            state += np.outer(key, error * sigmoid(rates[t, head]))
            expected[t, head] = query @ state / np.sqrt(size)
    expected *= norm / np.sqrt((expected**2).mean(axis=2, keepdims=True) + 1e-6)
    expected = expected.reshape(LENGTH, -1) * gate * sigmoid(gate)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [ScanHeads(128, 4, 2, 16), ScanHeads(160, 2, 1, 6)], ids=str)
def test_selective_scan(shape):
    random, width, size = np.random.default_rng(0), shape.width, shape.state_size
    rows = [random.normal(size=(LENGTH, n)) for n in (shape.channels, width, shape.heads)]
    log_decays, skips = -random.uniform(0.01, 2, shape.heads), random.normal(size=shape.heads)
    gains, rig = random.normal(size=width), Rig()
    scanned = rig.graph.scan(shape, list(map(rig.input, rows)), pad(log_decays), pad(skips))
    actual = the_same_everywhere(rig, rig.graph.group_norm(scanned, pad(gains), 1e-6, shape.groups))

    heads, groups = (np.arange(width) * n // width for n in (shape.heads, shape.groups))
    state, expected = np.zeros((width, size)), np.zeros((LENGTH, width))
    for t, (inputs, gate, steps) in enumerate(zip(*rows, strict=True)):
        x, step = inputs[:width], np.logaddexp(0, steps)[heads]
        b, c = inputs[width:].reshape(2, shape.groups, size)[:, groups]
        state = state * np.exp(log_decays[heads] * step)[:, None] + b * (step * x)[:, None]
        expected[t] = ((state * c).sum(axis=1) + skips[heads] * x) * gate * sigmoid(gate)
    by_group = expected.reshape(LENGTH, shape.groups, -1)
    by_group /= np.sqrt((by_group**2).mean(axis=2, keepdims=True) + 1e-6)
    np.testing.assert_allclose(actual, by_group.reshape(LENGTH, -1) * gains, atol=1e-4)
