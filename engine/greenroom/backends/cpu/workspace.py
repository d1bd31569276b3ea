"""The arrays that native calls point into."""

from collections.abc import Hashable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from greenroom.errors import UserError

CACHE_LINE = 64


def reserve(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Zeros that start on a cache line. The system supplies their pages only as they are written."""
    size = prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = np.zeros(size + CACHE_LINE, np.uint8)
    except MemoryError as error:
        raise UserError(
            f"There is not enough RAM for a buffer of {size / 2**20:,.1f} MiB. "
            "Lower --max-context or --prefill, or use --ram-mode mmap."
        ) from error
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


class Workspace:
    """Activations for up to `capacity` rows. All layers share one buffer for each role and width."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._buffers: dict[Hashable, NDArray[Any]] = {}

    def rows(self, role: Hashable, count: int, width: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        if count > self.capacity:
            raise ValueError(f"A pass of {count} rows is more than the {self.capacity} planned for")
        if (role, width) not in self._buffers:
            self._buffers[role, width] = reserve((self.capacity, width), dtype)
        return self._buffers[role, width][:count]
