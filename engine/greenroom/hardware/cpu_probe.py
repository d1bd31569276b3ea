"""Times the two kinds of work that the engine has for a CPU: Python around small arrays, and products of weights."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from statistics import mean, median
from time import perf_counter

import numpy as np

from greenroom.hardware import host
from greenroom.native import Pool, supported_isas
from greenroom.native.library import library
from greenroom.native.structures import Projection
from greenroom.weights.types import TYPES

SECONDS = 0.05
"""For each of the two."""

_MOST_THREADS = 4
_ROWS_A_THREAD, _COLUMNS = 1024, 2048  # about 1 MiB, which stays in the CPU's caches


def measure_cpu(cores: int) -> dict[str, float]:
    """As `Hardware`'s fields."""
    return {"python_us": _python_us(), "thread_gb_s": _thread_gb_s(min(cores, _MOST_THREADS))}


def measure_cpu_and_ram(cores: int, free_bytes: int) -> dict[str, float]:
    """The same, with the rate at which so many threads read RAM."""
    return {"ram_gb_s": host.measure_ram_gb_s(cores, free_bytes), **measure_cpu(cores)}


def mean_timing(timings: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Of several such timings, for the runs between them. A shared core's speed changes from second to second."""
    return {name: round(mean(timing[name] for timing in timings), 1) for name in timings[0]}


def _python_us() -> float:
    numbers = np.arange(512)

    def rounds() -> None:
        for turn in range(100):
            picked = numbers[np.flatnonzero(numbers % 16 == turn % 16)]
            pairs = {number: (number, turn) for number in picked.tolist()}
            sorted(pairs.values(), key=lambda pair: -pair[0])

    return round(_typical_s(rounds) / 100 * 1e6, 1)


def _thread_gb_s(threads: int) -> float:
    """With AVX2 even where there is more, since the planner has its own figures for what that gains."""
    kind, rows = TYPES["Q4_0"], threads * _ROWS_A_THREAD
    weights = np.full(rows * kind.bytes_for(_COLUMNS), 0x31, np.uint8)
    x, out = np.ones(_COLUMNS, np.float32), np.empty(rows, np.float32)
    product = ctypes.byref(Projection(weights.ctypes.data, out.ctypes.data, kind.id, rows))
    with Pool(threads, "avx2" if "avx2" in supported_isas() else None) as pool:
        pool.keep(weights, x, out, product)
        arguments = pool.handle, product, 1, x.ctypes.data, 1, _COLUMNS
        seconds = _typical_s(lambda: pool.check(library().gr_project(*arguments)))
    return max(0.1, round(weights.nbytes / threads / seconds / 1e9, 1))


def _typical_s(work: Callable[[], None]) -> float:
    """The median, not the best: a core that is usually shared is so during a reply too."""
    times: list[float] = []
    end = perf_counter() + SECONDS
    while (began := perf_counter()) < end or not times:
        work()
        times.append(perf_counter() - began)
    return median(times)
