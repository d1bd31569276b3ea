"""The tokens that every stand-in counts through, and the drift of their embeddings.

Speed depends on which experts each token asks for, and plain random weights ask for either the same few or any at all.
So an embedding has a constant part, two that drift like a topic does, and one that names the next token.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from math import sqrt

import numpy as np

WALK = range(1000, 1000 + 32_768)
CONSTANT, NEXT_TOKEN = 0.12, 0.23  # shares of an embedding's variance
DRIFTS = (0.99, 0.35), (0.7, 0.30)  # the correlation of neighbouring tokens, and the share


def stretch(first: int, length: int) -> list[int]:
    """What a stand-in says from `first` on. The walk's end leads to its start."""
    return [WALK[(first - WALK.start + offset) % len(WALK)] for offset in range(length)]


def prompt_from(first: int, length: int) -> list[int]:
    """A stretch, unless that is longer than the walk allows. Then its first half comes again and again before a fresh
    end, so that prompt lookup cannot find the reply in it."""
    half, fresh = len(WALK) // 2, len(WALK) // 8
    if length <= len(WALK) - fresh // 2:
        return stretch(first, length)
    return (stretch(first, half) * (length // half + 1))[: length - fresh] + stretch(first + half, fresh)


def in_parallel(work: Callable, items: Iterable) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        list(workers.map(work, items))


def in_chunks(work: Callable[[slice], None], rows: int, chunk: int = 256) -> None:
    """Also on one core this is quicker than all rows at once, whose temporaries are fresh pages."""
    in_parallel(work, (slice(start, min(start + chunk, rows)) for start in range(0, rows, chunk)))


def drift(noise: np.ndarray, memory: float) -> np.ndarray:
    """Turns independent rows, in place, into a path of the same variance."""
    for t in range(1, len(noise)):
        noise[t] *= sqrt(1 - memory**2)
        noise[t] += memory * noise[t - 1]
    return noise
