"""Waits with a limit, on which time does not count while the PC sleeps or the process is stopped."""

from collections.abc import Callable
from concurrent.futures import Future
from math import ceil
from typing import Any

_SLICE_S = 1.0


def wait_awake(seconds: float, wait: Callable[[float], bool]) -> bool:
    """Whether `wait`, which takes a timeout, succeeded in time. However long a pause is, it uses up one slice."""
    slices = max(ceil(seconds / _SLICE_S), 2)
    return any(wait(seconds / slices) for _ in range(slices))


def has_ended(work: Future[Any], timeout: float) -> bool:
    """Raises what the work raised."""
    try:
        work.result(timeout)
    except TimeoutError:
        return False
    return True
