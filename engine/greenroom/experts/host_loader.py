"""Allocates the host copies, and fills and pins them in the background. Only pinning needs the device."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.layout import addresses_in_file, layer_sizes, layouts
from greenroom.experts.slot_memory import Pieces, SlotMemory
from greenroom.models.blocks import Model
from greenroom.native.disk import DiskReader
from greenroom.native.pieces import copy_pieces
from greenroom.weights import paging

_HEADROOM = 2**28  # bytes that host copies leave to the rest of the load, where an allocation can fail
_MOST_THREADS = 12
_SHARE_BYTES = 2**27


class Store(NamedTuple):
    """Host copies of one layer's experts, in fresh pages."""

    layer: int
    experts: NDArray[np.int64]  # within the layer
    is_to_pin: bool
    rows: NDArray[np.uint8] | None  # one for each expert, laid out as a slot is. None if there was no RAM


class HostLoader:
    """Its threads start to fill at once, and last until it is closed."""

    def __init__(
        self,
        model: Model,
        in_ram: NDArray[np.bool_],
        lock_limit: float | None,
        disk: DiskReader | None,
        later_bytes: int,
    ) -> None:
        """If they take more than `lock_limit` GiB, every layer has the same share of its host copies to pin. With a
        `disk`, the file is read through that, and never through its mapping. `later_bytes` are left for what the
        device has yet to allocate."""
        self._model, self.disk = model, disk
        chosen = [np.flatnonzero(row) for row in in_ram.reshape(len(model.layers), -1)]
        wanted = int(layer_sizes(model) @ [len(some) for some in chosen])
        share = 1 if lock_limit is None else lock_limit * 2**30 / max(wanted, 1)
        try:
            headroom = np.empty(min(_HEADROOM, wanted) + later_bytes if wanted else 0, np.uint8)  # untouched
        except MemoryError:
            headroom = None
        self.stores = [
            Store(layer, part, is_to_pin, None) if headroom is None else self._allocate(layer, part, is_to_pin)
            for layer, some in enumerate(chosen)
            for part, is_to_pin in zip(np.split(some, [int(share * len(some))]), (True, False), strict=True)
            if len(part)
        ]
        del headroom
        threads = min(max((os.cpu_count() or 1) * 3 // 4, 2), _MOST_THREADS)
        self._fillers, self._pinner = ThreadPoolExecutor(threads, "host-copies"), ThreadPoolExecutor(1, "host-copies")
        self._filling = list(map(self._start_filling, self.stores))

    def pin(self, memory: SlotMemory) -> Iterator[tuple[Store, Future[int | None]]]:
        """Taking a store queues its pinning. That ends once it is full, with its address for the device, if any."""

        def pinned(store: Store, filling: list[Future[None]]) -> int | None:
            for share in filling:
                share.result()
            return memory.pin(store.rows) if store.is_to_pin and store.rows is not None else None

        stores = zip(self.stores, self._filling, strict=True)
        return ((store, self._pinner.submit(pinned, store, filling)) for store, filling in stores)

    def close(self) -> None:
        """Waits only for the work that has begun."""
        self._pinner.shutdown(wait=False, cancel_futures=True)
        self._fillers.shutdown(cancel_futures=True)
        self._pinner.shutdown()
        self.stores, self._filling = [], []

    def _allocate(self, layer: int, experts: NDArray[np.int64], is_to_pin: bool) -> Store:
        pages = paging.fresh_pages(len(experts) * layouts(self._model)[layer].nbytes)
        return Store(layer, experts, is_to_pin, None if pages is None else pages.reshape(len(experts), -1))

    def _start_filling(self, store: Store) -> list[Future[None]]:
        """In shares, so that the stores are full one after another, and the last is not left to pin with many more."""
        if (rows := store.rows) is None:
            return []
        block, layout = self._model.layers[store.layer].moe.experts, layouts(self._model)[store.layer]
        targets = rows.ctypes.data + np.arange(len(rows))[:, None] * layout.nbytes + layout.offsets
        pieces = np.stack(np.broadcast_arrays(targets, addresses_in_file(block)[store.experts], layout.sizes), -1)
        shares, ended = np.array_split(pieces, min(-(-rows.nbytes // _SHARE_BYTES), len(rows))), count(1)

        def fill(share: Pieces) -> None:
            if self.disk:
                self.disk.read(share.reshape(-1, 3), rows)
                return
            copy_pieces(share.swapaxes(0, 1).reshape(-1, 3))  # in the file's order
            for matrix in block.matrices if next(ended) == len(shares) else ():
                paging.release(matrix)

        return [self._fillers.submit(fill, share) for share in shares]
