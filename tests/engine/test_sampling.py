import numpy as np
import pytest

from jmodels_cli.engine.native import KERNELS
from jmodels_cli.engine.sampling import Sampler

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
