"""The memory that slots are made of. The tier needs no more of a device than this."""

import ctypes
import threading
import time
from math import prod
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from greenroom.errors import UserError
from greenroom.weights import paging

Pieces = NDArray[np.int64]
"""Rows of (target, source, bytes)."""


class SlotMemory(Protocol):
    """The copies may be called from any thread, and return when they have completed."""

    @property
    def reaches_pageable_ram(self) -> bool:
        """Whether a step can fetch from a host copy that is not pinned."""

    @property
    def is_stuck(self) -> bool:
        """Whether a wait for the device has run out, and has been reported. Its memory is then never freed."""

    def allocate(self, size: int) -> int:
        """The address, a multiple of 16, of slot memory that lasts as long as this object."""

    def allocate_elastic(self, size: int) -> int:
        """The same, for memory whose end `resize` can give up and get back."""

    def resize(self, address: int, size: int) -> int:
        """Keep or regain the first `size` bytes, where they were. Says how many there are, as memory may run out."""

    def shared(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Zeroed RAM that the host and the device can both reach."""

    def pin(self, store: NDArray[np.uint8]) -> int | None:
        """Pin this RAM, if the system allows, and say at which address the device finds it."""

    def copy(self, pieces: Pieces) -> None:
        """From RAM to slots, no faster than `--link-limit`."""

    def copy_back(self, pieces: Pieces, after: Any = None) -> None:
        """From slots to RAM, once the device has passed the mark `after`."""

    def mark(self) -> Any:
        """An event for the kernels launched so far."""


class RamSlots:
    """Slots for a PC without a GPU: the experts in demand stay in RAM, whatever the page cache drops."""

    reaches_pageable_ram, is_stuck = True, False

    def __init__(self, link_limit: float | None = None) -> None:
        self._stores: list[NDArray[np.uint8]] = []
        self._link_limit = link_limit
        self._pcie = threading.Lock()
        self._pcie_free_at = 0.0

    def allocate(self, size: int) -> int:
        try:
            self._stores.append(np.empty(size, np.uint8))
        except MemoryError as error:
            raise UserError(
                f"There is not enough RAM for {size / 2**30:.1f} GiB of expert cache. Use a smaller --expert-cache."
            ) from error
        return self._stores[-1].ctypes.data

    def allocate_elastic(self, size: int) -> int:
        return self.allocate(size)

    def resize(self, address: int, size: int) -> int:
        return size

    def shared(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return np.zeros(prod(shape), dtype).reshape(shape)

    def pin(self, store: NDArray[np.uint8]) -> int | None:
        return store.ctypes.data if paging.pin(store) else None

    def copy(self, pieces: Pieces) -> None:
        if self._link_limit is None:
            self.copy_back(pieces)
            return
        with self._pcie:  # copies queue, as they would for PCIe
            start = max(self._pcie_free_at, time.perf_counter())
            end = self._pcie_free_at = start + int(pieces[:, 2].sum()) / (self._link_limit * 1e9)
        self.copy_back(pieces)
        time.sleep(max(0.0, end - time.perf_counter()))

    def copy_back(self, pieces: Pieces, after: Any = None) -> None:
        for target, source, size in pieces.tolist():
            ctypes.memmove(target, source, size)

    def mark(self) -> Any:
        return None
