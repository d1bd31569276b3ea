"""An expert's host copy is its place in RAM: the CPU computes from it, and copies to a slot start from it.

This file knows the host copies' addresses. The allocator knows which expert is in which.
"""

from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.host_loader import HostLoader, Store
from greenroom.experts.layout import addresses_in_file, layouts, read_buffer_bytes
from greenroom.experts.slot_memory import Pieces, SlotMemory
from greenroom.models.blocks import Model
from greenroom.progress import Progress
from greenroom.weights import paging

Integers = NDArray[np.int64]
NONE = -1


class HostCopies:
    """Experts are numbered `layer * experts_per_layer + index`. One without a host copy is read from the file.

    A host copy is laid out as a slot is, so that a swap is one transfer. None may be read before `await_loading`.
    """

    def __init__(self, model: Model, loader: HostLoader, memory: SlotMemory) -> None:
        self._model = model  # keeps the file mapped
        self._per_layer = model.experts_per_layer
        self._sizes = np.array([layout.sizes for layout in layouts(model)], np.int64)
        self._offsets = np.array([layout.offsets for layout in layouts(model)], np.int64)
        self._lengths: Integers = self._offsets[:, 2] + self._sizes[:, 2]  # up to the end of down
        self._reaches_pageable, self.disk = memory.reaches_pageable_ram, loader.disk
        self._read_buffer = memory.shared((read_buffer_bytes(model) if self.disk else 0,), np.uint8)
        self.in_file: Integers = np.concatenate([addresses_in_file(layer.moe.experts) for layer in model.layers])
        self._by_expert: Integers = self.in_file.copy()
        self.addresses = self._by_expert.reshape(len(model.layers), self._per_layer, 3)
        """Of each expert's gate, up and down."""

        self._to_pin = loader.pin(memory)
        self._loading: list[tuple[Store, Future[int | None]]] = []  # those taken from it
        self.stores: list[NDArray[np.uint8]] = []
        experts: list[int] = []
        starts: list[int] = []
        missing_bytes = 0
        for layer, part, _, rows in loader.stores:
            if rows is None:
                missing_bytes += len(part) * layouts(model)[layer].nbytes
                continue
            self.stores.append(rows)
            experts += (layer * self._per_layer + part).tolist()
            starts += range(rows.ctypes.data, rows.ctypes.data + rows.nbytes, rows.shape[1])
        self.first_experts, self.starts = np.array(experts, np.int64), np.array(starts, np.int64)
        self._pinned_at = np.zeros(len(starts) + 1, np.int64)  # for the device, or 0. The last is for NONE
        self.move(self.first_experts, np.arange(len(starts)))
        self.is_complete = not missing_bytes  # every host copy that was asked for exists
        missing = f"There was no RAM for {missing_bytes / 2**20:,.0f} MiB of the experts, so they stay in the file."
        self.notices = [missing] if missing_bytes else []

    def has_sources(self) -> bool:
        """Whether a step will find any expert to fetch. The first store to be pinned answers for all, since nothing
        shows progress or can cancel while this waits."""
        if self._reaches_pageable:
            return bool(self.stores) or not self.disk
        for store, pinned in self._to_pin:
            self._loading.append((store, pinned))
            if store.is_to_pin and store.rows is not None:
                return bool(pinned.result())
        return False

    def start_pinning(self) -> None:
        """Until that ends, each other call to a GPU's driver waits for one store."""
        self._loading += self._to_pin

    def await_loading(self, progress: Progress) -> None:
        self.start_pinning()
        done = unpinned_bytes = 0
        for (_, _, is_to_pin, rows), pinned in self._loading:
            if rows is None:
                continue
            seen_at = pinned.result()
            unpinned_bytes += rows.nbytes if is_to_pin and not seen_at else 0
            if seen_at := rows.ctypes.data if self._reaches_pageable else seen_at:
                self._pinned_at[done : done + len(rows)] = seen_at + np.arange(len(rows)) * rows.shape[1]
            progress("Loading experts into RAM", done := done + len(rows), len(self.starts))
        self._loading = []
        if unpinned_bytes:
            self.notices.append(
                f"The system would not pin (page-lock) {unpinned_bytes / 2**20:,.0f} MiB of the experts. "
                "They work, but may be slower to reach."
            )

    @property
    def replace_file(self) -> bool:
        """Whether host copies and slots between them hold every expert."""
        return bool(self.stores) and self.is_complete

    def move(self, experts: Integers, host_copies: Integers | None) -> None:
        """Point these experts at these host copies, or at the file."""
        if host_copies is None:
            self._by_expert[experts] = self.in_file[experts]
        else:
            self._by_expert[experts] = self.starts[host_copies, None] + self._offsets[experts // self._per_layer]

    def sources(self, experts: Integers, host_copies: Integers) -> Integers:
        """The address from which a step may fetch each expert, given its host copy or NONE; else 0."""
        if self._reaches_pageable and not self.disk:
            return self._by_expert[:, 0][experts]
        return self._pinned_at[host_copies]

    def pieces(self, experts: Integers, targets: Integers) -> Pieces:
        """The copies that put these experts in these slots."""
        layers, sources = experts // self._per_layer, self._by_expert[experts]
        whole = sources[:, 0] != self.in_file[experts, 0]
        pieces = np.stack([targets, sources[:, 0], self.lengths(experts)], -1)
        if whole.all():
            return pieces
        parts = np.stack([targets[:, None] + self._offsets[layers], sources, self._sizes[layers]], -1)
        return np.concatenate([pieces[whole], parts[~whole].reshape(-1, 3)])

    def read_ahead(self, pieces: Pieces) -> None:
        """Where sources may lie in the file, ask for all their pages at once."""
        if not self.replace_file and not self.disk:
            paging.read_ahead(pieces)

    def readable(self, pieces: Pieces) -> Iterator[Pieces]:
        """The same copies, some at a time, from sources that can be read in place until the next. For one thread."""
        if not self.disk:
            self.read_ahead(pieces)
            yield pieces
            return
        is_on_disk = self.disk.holds(pieces[:, 1])
        if not is_on_disk.all():
            yield pieces[~is_on_disk]
        pieces, buffer = pieces[is_on_disk], self._read_buffer
        while len(pieces):
            count = int(np.searchsorted(np.cumsum(pieces[:, 2]), len(buffer), "right"))
            (targets, sources, sizes), pieces = pieces[:count].T, pieces[count:]
            staged = buffer.ctypes.data + np.cumsum(sizes) - sizes
            self.disk.read(np.stack([staged, sources, sizes], -1), buffer)
            yield np.stack([targets, staged, sizes], -1)

    def release_file(self, experts: Integers) -> None:
        """Let go of the file's pages of these experts' layers."""
        for layer in np.unique(experts // self._per_layer).tolist():
            for matrix in self._model.layers[layer].moe.experts.matrices:
                paging.release(matrix)

    def lengths(self, experts: Integers) -> Integers:
        return self._lengths[experts // self._per_layer]
