"""How long a decode step takes for each number of rows, from noisy timings of only some of them."""

from collections.abc import Mapping, Sequence
from math import exp, log, sqrt
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from greenroom.settings import MAX_STEP_ROWS

_LEAST_NOISE = 0.05  # of one timing's logarithm
_LEAST_ROW = 0.02  # what a row adds to that logarithm: none is taken for free
_OPTIMISM, _SETTLED = 1.5, 0.03  # so many standard deviations, less what is too little to be worth a trial


def _spread(level: float, slope: float, row: float) -> NDArray[np.float64]:
    """A covariance: all sizes move together, larger ones move more, and each added row has a cost of its own."""
    rows = np.arange(MAX_STEP_ROWS)
    logs = np.log(rows + 1)
    return np.array(level**2 + slope**2 * np.outer(logs, logs) + row**2 * np.minimum.outer(rows, rows))


class StepTimes:
    """A Kalman filter over the logarithms of the times. A change that slows every step, such as a longer context or
    a cold cache, thus does not count against the size that happens to be in use."""

    def __init__(self) -> None:
        self.has_unit = False  # until a step has been timed, only the ratios mean anything
        self._logs = np.log(1 + 0.3 * np.arange(MAX_STEP_ROWS))  # by rows - 1
        self._covariance = _spread(30, 0.25, 0.1)
        self._drift = _spread(0.02, 0.008, 0.003)  # in one step
        self._noise = 0.2
        self._largest = 0  # that was ever timed, less 1
        self._usual = 0  # the size, less 1, that was timed most of late

    def add_uncertainty(self) -> None:
        """Another prompt has been prefilled, so the general pace may be quite different."""
        self._covariance += 0.5**2

    def add(self, timings: Mapping[int, Sequence[float]]) -> None:
        """Seconds by number of rows, of the steps since the last call."""
        self.has_unit, covariance = True, self._covariance
        covariance += self._drift * sum(map(len, timings.values()))
        for rows, seconds in sorted(timings.items(), key=lambda item: len(item[1])):
            self._usual = at = rows - 1
            self._largest = max(self._largest, at)
            if len(seconds) > 1:
                apart = abs(_log(seconds[-1]) - _log(seconds[-2]))
                self._noise += 0.1 * (min(apart, 2 * self._noise) + _LEAST_NOISE - self._noise)
            surprise = _log(median_low(seconds)) - self._logs.item(at)
            variance = covariance.item(at, at) + self._noise**2 / len(seconds)
            if (excess := surprise**2 / 2 - variance) > 0:
                # Other programs only ever slow a step down. So doubt a slow one, and after a fast one, the old pace.
                if surprise < 0:
                    covariance += excess
                variance += excess
            gain = covariance[at] / variance
            self._logs += gain * surprise
            covariance -= gain[:, None] * covariance[at]

    def optimistic(self) -> list[float]:
        """Seconds by rows - 1, on the low side where in doubt, so that a size gets tried if it may win.

        Steps grow by a row at a time: the list ends with the first size that was never timed.
        """
        at, logs = self._usual, self._logs.tolist()
        own, joint = self._covariance.diagonal().tolist(), self._covariance[at].tolist()
        for size in reversed(range(at)):
            logs[size] = min(logs[size], logs[size + 1] - _LEAST_ROW)
        for size in range(MAX_STEP_ROWS):
            logs[size] -= _OPTIMISM * max(sqrt(abs(own[size] + own[at] - 2 * joint[size])) - _SETTLED, 0)
            if size > at:
                logs[size] = max(logs[size], logs[size - 1] + _LEAST_ROW)
        return list(map(exp, logs[: self._largest + 2]))


def _log(seconds: float) -> float:
    return log(max(seconds, 1e-9))  # a coarse clock may give 0
