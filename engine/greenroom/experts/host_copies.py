"""An expert's host copy is its place in RAM: the CPU computes from it, and copies to a slot start from it.

This file pins host copies and knows their addresses. The allocator knows which expert is in which.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.host_loader import HostLoader
from greenroom.experts.layout import addresses_in_file, layouts, read_buffer_bytes
from greenroom.experts.slot_memory import Pieces, SlotMemory
from greenroom.models.blocks import Model
from greenroom.progress import Progress
from greenroom.weights import paging

Integers = NDArray[np.int64]
NONE = -1


class HostCopies:
    """Experts are numbered `layer * experts_per_layer + index`. One without a host copy is read from the file.

    A host copy is laid out as a slot is, so that a swap is one transfer. RAM is pinned layer by layer.
    """

    def __init__(self, model: Model, loader: HostLoader, memory: SlotMemory, progress: Progress) -> None:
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

        self.notices: list[str] = []
        self.is_complete = True  # every host copy that was asked for exists
        self.stores: list[NDArray[np.uint8]] = []
        self.first_experts, self.starts, self._pinned_at = self._pin(loader, memory, progress)
        self.move(self.first_experts, np.arange(len(self.starts)))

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

    def _pin(self, loader: HostLoader, memory: SlotMemory, progress: Progress) -> tuple[Integers, Integers, Integers]:
        """Each host copy's expert, its address, and its address for the device or 0. The last ends in a 0 for NONE."""
        experts: list[int] = []
        starts: list[int] = []
        pinned_at: list[int] = []
        unpinned_bytes = missing_bytes = 0
        for layer, part, pins, store in loader.stores():
            if store is None:
                missing_bytes += len(part) * layouts(self._model)[layer].nbytes
                continue
            self.stores.append(store)
            seen_at = memory.pin(store) if pins else None
            unpinned_bytes += store.nbytes if pins and not seen_at else 0
            seen_at = store.ctypes.data if self._reaches_pageable else seen_at
            experts += (layer * self._per_layer + part).tolist()
            starts += range(store.ctypes.data, store.ctypes.data + store.nbytes, store.shape[1])
            pinned_at += range(seen_at, seen_at + store.nbytes, store.shape[1]) if seen_at else [0] * len(store)
            progress("Loading experts into RAM", len(experts), loader.count)
        if missing_bytes:
            self.is_complete = False
            self.notices.append(
                f"There was no RAM for {missing_bytes / 2**20:,.0f} MiB of the experts, so they stay in the file."
            )
        if unpinned_bytes:
            self.notices.append(
                f"The system would not pin (page-lock) {unpinned_bytes / 2**20:,.0f} MiB of the experts. "
                "They work, but may be slower to reach."
            )
        return np.array(experts, np.int64), np.array(starts, np.int64), np.array([*pinned_at, 0], np.int64)
