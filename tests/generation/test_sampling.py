import numpy as np
import pytest

from jmodels_cli.engine.native import KERNELS
from jmodels_cli.engine.softmax import softmax_weights
from jmodels_cli.generation.sampling import Sampler

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32) + 5
SCALAR = KERNELS["scalar"]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temp": 1}, PROBABILITIES),
        ({"temp": 0.5}, PROBABILITIES**2),
        ({"temp": 1, "top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"temp": 1, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temp": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temp": 1, "min_p": 0.2}, [0, 0.4, 0.1, 0.3, 0.15]),
        ({"temp": 1e-30}, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    picks = [Sampler(**options, seed=seed).pick(SCALAR, LOGITS, []) for seed in range(2000)]
    shares = np.bincount(picks, minlength=5) / len(picks)
    np.testing.assert_allclose(shares, np.divide(weights, np.sum(weights)), atol=0.035)
    assert not shares[np.equal(weights, 0)].any()


def test_ties_go_to_the_lowest_id():
    logits = np.array([0, 2, 2, 2], np.float32)
    assert Sampler().pick(SCALAR, logits, []) == 1
    assert {Sampler(temp=1, top_k=2, seed=s).pick(SCALAR, logits, []) for s in range(40)} == {1, 2}


def test_the_penalty_lowers_recent_tokens_of_either_sign():
    sampler = Sampler(repeat_penalty=2)
    assert sampler.pick(SCALAR, np.array([3, 2], np.float32), [0]) == 1
    assert sampler.pick(SCALAR, np.array([-2, -3], np.float32), [0]) == 1
    assert sampler.pick(SCALAR, np.array([3, 2, 0], np.float32), [0] + [2] * 64) == 0


def by_sorting(sampler, logits):
    """The definition, step by step."""
    order = np.argsort(-logits, kind="stable")[: sampler.top_k or None]
    weights = np.zeros(len(logits))
    weights[order] = softmax_weights(SCALAR, logits[order], sampler.temp)
    order = np.argsort(-weights, kind="stable")
    kept = weights[order].cumsum().searchsorted(sampler.top_p * weights.sum()) + 1
    weights[order[kept:]] = 0
    bounds = np.where(weights < np.float32(sampler.min_p), 0, weights).cumsum()
    return bounds.searchsorted(sampler._uniform(0) * bounds[-1], side="right")


def test_the_quick_ways_pick_what_sorting_does():
    random = np.random.default_rng(0)
    for seed in range(300):
        logits = random.normal(0, random.choice([0.1, 2, 30]), random.choice([3, 256, 5003]))
        logits = logits.round(random.choice([0, 6])).astype("f")  # with many ties, or none
        logits[1 :: random.integers(2, 500)] = -np.inf
        choices = [0.3, 1, 2], [0, 1, 7, 900], [0, 0.5, 0.95, 1], [0, 0.05]
        sampler = Sampler(*(random.choice(values).item() for values in choices), seed=seed)
        assert sampler.pick(SCALAR, logits, []) == by_sorting(sampler, logits), sampler
