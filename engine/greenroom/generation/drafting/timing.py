"""How long a window takes for each number of rows, from noisy timings of only some of them."""

from collections.abc import Mapping, Sequence
from math import log, sqrt
from statistics import median_low

import numpy as np

from greenroom.settings import WINDOW_ROWS

_NOISE = 0.15**2  # of one timing's logarithm
_LEAST_ROW = 1.02  # a row is never taken for free, however little is known


def _spread(level: float, slope: float, step: float) -> np.ndarray:
    """A covariance: all sizes move together, larger ones move more, and each added row has a cost of its own."""
    rows = np.arange(WINDOW_ROWS)
    logs = np.log(rows + 1)
    spread: np.ndarray = level**2 + slope**2 * np.outer(logs, logs) + step**2 * np.minimum.outer(rows, rows)
    return spread


class Timing:
    """A Kalman filter over the logarithms of the times. A change that slows every window, such as a longer context or
    a cold cache, thus does not count against the size that happens to be in use."""

    def __init__(self) -> None:
        self._logs = np.log(1 + 0.3 * np.arange(WINDOW_ROWS))  # by rows - 1
        self._covariance = _spread(10, 0.3, 0.08)
        self._drift = _spread(0.03, 0.004, 0.002)  # in one window
        self._usual = 0  # the size, less 1, that was timed most of late

    def unsettle(self) -> None:
        """Another prompt has been read, so the general pace may be quite different."""
        self._covariance += 0.5**2

    def add(self, timings: Mapping[int, Sequence[float]]) -> None:
        """Seconds by number of rows, of the windows since the last call."""
        covariance = self._covariance
        covariance += self._drift * sum(map(len, timings.values()))
        for rows, seconds in sorted(timings.items(), key=lambda item: len(item[1])):
            self._usual = at = rows - 1
            surprise = log(max(median_low(seconds), 1e-9)) - float(self._logs[at])
            variance = float(covariance[at, at]) + _NOISE / len(seconds)
            if surprise > 0:  # other programs only ever make a window slower, so a slow one proves less
                variance = max(variance, surprise**2 / 2, surprise**4 / variance / 8)
            gain = covariance[at] / variance
            self._logs += gain * surprise
            covariance -= gain[:, None] * covariance[at]

    def hopes(self) -> list[float]:
        """Seconds by rows - 1, on the low side where in doubt, so that a size gets tried if it may win."""
        at = self._usual
        own, joint = self._covariance.diagonal().tolist(), self._covariance[at].tolist()
        doubts = [sqrt(max(own[size] + own[at] - 2 * joint[size], 0)) for size in range(WINDOW_ROWS)]
        times: list[float] = np.exp(self._logs - doubts).tolist()
        for size in range(1, WINDOW_ROWS):
            times[size] = max(times[size], times[size - 1] * _LEAST_ROW)
        return times
