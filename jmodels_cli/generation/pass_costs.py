"""What a pass costs on this machine, by its number of rows."""

import math

import numpy as np

MOST_PASS_ROWS = 64  # Rows are not cheap in any larger pass.

# Row n says how much of each doubling, from 1 row to 2 and so on, a pass of n rows has undergone.
_DOUBLINGS = np.log2(np.arange(MOST_PASS_ROWS + 1).clip(1))[:, None] - np.arange(6)
_FEATURES = np.hstack([np.ones((MOST_PASS_ROWS + 1, 1)), _DOUBLINGS.clip(0, 1)])


class PassCosts:
    """The time of a pass, by its rows. A Kalman filter follows the logarithms of one row's time,
    which drifts with the context and the machine's load, and of the factor for each doubling."""

    NOISE = 0.1**2
    DRIFT = np.diag([0.03**2] + [0.003**2] * 6)

    def __init__(self) -> None:
        typical = np.log([0.05, 1.12, 1.25, 1.55, 1.8, 1.9, 1.95])
        self._belief = typical, np.diag([100] + [0.1**2] * 6)  # Threads replace it whole.

    def observe(self, rows: int, seconds: float) -> None:
        mean, covariance = self._belief
        features = _FEATURES[rows]
        covariance = covariance + self.DRIFT
        spread = covariance @ features
        variance = features @ spread + self.NOISE
        # A pass that the system interrupted says little about the next.
        most = 2 * math.sqrt(variance)
        surprise = min(max(math.log(seconds) - features @ mean, -most), most)
        gain = spread / variance
        self._belief = mean + gain * surprise, covariance - gain[:, None] * spread

    def seconds(self, rows: slice) -> list[float]:
        mean = self._belief[0].copy()
        mean[1:] = mean[1:].clip(0.01, math.log(2))
        return list(np.exp(_FEATURES[rows] @ mean).tolist())
