"""Allocates the host copies, and fills them from the file in the background. It needs no device."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.layout import addresses_in_file, layer_sizes, layouts
from greenroom.models.blocks import Model
from greenroom.native.disk import DiskReader
from greenroom.native.pieces import copy_pieces
from greenroom.weights import paging

_HEADROOM = 2**28  # bytes that host copies leave to the rest of the load, where an allocation can fail
_MOST_THREADS = 8


class Store(NamedTuple):
    """Host copies of one layer's experts, in fresh pages."""

    layer: int
    experts: NDArray[np.int64]  # within the layer
    is_to_pin: bool
    rows: NDArray[np.uint8] | None  # one for each expert, laid out as a slot is. None if there was no RAM


class HostLoader:
    """Its threads start at once, and end when all is filled or it is closed."""

    def __init__(
        self,
        model: Model,
        in_ram: NDArray[np.bool_],
        lock_limit: float | None,
        disk: DiskReader | None,
        later_bytes: int,
    ) -> None:
        """If they take more than `lock_limit` GiB, every layer has the same share of its host copies to pin. With a
        `disk`, the file is read through that, and never through its mapping. `later_bytes` are left for the device's
        runtime, if that has yet to be loaded."""
        self._model, self.disk, self.count = model, disk, int(in_ram.sum())
        chosen = [np.flatnonzero(row) for row in in_ram.reshape(len(model.layers), -1)]
        wanted = int(layer_sizes(model) @ [len(some) for some in chosen])
        share = 1 if lock_limit is None else lock_limit * 2**30 / max(wanted, 1)
        headroom = np.empty(min(_HEADROOM + later_bytes, wanted), np.uint8)  # untouched
        stores = [
            self._allocate(layer, part, is_to_pin)
            for layer, some in enumerate(chosen)
            for part, is_to_pin in zip(np.split(some, [int(share * len(some))]), (True, False), strict=True)
            if len(part)
        ]
        del headroom
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "host-copies")
        self._filling = [self._threads.submit(self._fill, store) for store in stores]

    def stores(self) -> Iterator[Store]:
        """In the layers' order, each once it is full."""
        for filling in self._filling:
            yield filling.result()

    def close(self) -> None:
        """Waits only for the stores that are being filled."""
        self._threads.shutdown(cancel_futures=True)
        self._filling = []

    def _allocate(self, layer: int, experts: NDArray[np.int64], is_to_pin: bool) -> Store:
        pages = paging.fresh_pages(len(experts) * layouts(self._model)[layer].nbytes)
        return Store(layer, experts, is_to_pin, None if pages is None else pages.reshape(len(experts), -1))

    def _fill(self, store: Store) -> Store:
        if (rows := store.rows) is None:
            return store
        block, layout = self._model.layers[store.layer].moe.experts, layouts(self._model)[store.layer]
        targets = rows.ctypes.data + np.arange(len(rows))[:, None] * layout.nbytes + layout.offsets
        pieces = np.stack(np.broadcast_arrays(targets, addresses_in_file(block)[store.experts], layout.sizes), -1)
        if self.disk:
            self.disk.read(pieces.reshape(-1, 3), rows)
            return store
        for matrix, of_matrix in zip(block.matrices, pieces.swapaxes(0, 1), strict=True):
            copy_pieces(of_matrix)
            paging.release(matrix)
        return store
