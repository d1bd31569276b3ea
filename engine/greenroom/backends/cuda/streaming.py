"""Brings a prompt batch's uncached experts to the card, through slots borrowed from the cache."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.backends.cuda.footprint import STAGING_EXPERTS
from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.launch import ceil_div
from greenroom.backends.cuda.transfer import copy_now, to_device, to_host, twin_of
from greenroom.experts import reads
from greenroom.experts.layout import layer_sizes
from greenroom.experts.memory import Pieces
from greenroom.experts.tier import ExpertTier
from greenroom.models.blocks import Model

Integers = NDArray[np.int64]

_PAIRS_AN_EXPERT = 20
"""A batch with this many (row, choice) pairs for each expert asks for nearly all of them, so copies do better to run
ahead than to wait for the routing."""


@dataclass
class _Bank:
    """Slots that are filled together. Two take turns: one fills while kernels read the other."""

    addresses: Integers
    released: Any = None  # the event after the last kernel that read them


class _Load(NamedTuple):
    """One filling of a bank."""

    experts: Integers  # numbered over all layers
    addresses: Integers
    bank: _Bank
    end: int  # once it has landed, the layer's experts before this one can run


class ExpertStream:
    def __init__(self, model: Model, tier: ExpertTier, gpu: Gpu, most_rows: int) -> None:
        self._tier, self._gpu = tier, gpu
        self._per_layer, self._used = model.experts_per_layer, model.experts_used
        self._sizes = layer_sizes(model)
        self._banks: dict[int, list[_Bank]] = {}
        self._staging: list[_Bank] = []
        if tier.has_misses:
            largest = int(self._sizes.max())
            addresses = gpu.allocate(STAGING_EXPERTS * largest) + np.arange(STAGING_EXPERTS) * largest
            self._staging = [_Bank(half) for half in np.split(addresses, 2)]
        # A row for each layer, since the host runs ahead of the card. Rows are whole quads.
        self._addresses = gpu.shared((len(model.layers), ceil_div(self._per_layer, 2) * 2), np.int64)
        self.slots = twin_of(gpu, self._addresses[0])
        """Where the current layer's experts are, or will be by their wave."""
        self._routing = gpu.shared((most_rows, self._used), np.int32)
        self.routed = twin_of(gpu, self._routing)
        """The batch writes each row's experts here, before it asks for a layer's waves."""
        self._rows, self._runs_ahead, self._warms_cache = 0, False, False
        self._loads: dict[int, list[_Load]] = {}  # by layer
        self._unstarted: deque[_Load] = deque()

    def begin(self, rows: int, warms_cache: bool) -> None:
        """Before each batch. What the first of a prompt borrows is kept until `end`."""
        if rows > len(self._routing):
            raise ValueError(f"A batch of {rows} rows is more than the {len(self._routing)} that were planned for")
        self._gpu.synchronize()  # what the last batch kept has now landed
        self._tier.settle()
        self._banks = self._banks or self._borrow_banks()
        self._rows, self._warms_cache = rows, warms_cache and self._tier.adapts
        self._runs_ahead = rows * self._used >= _PAIRS_AN_EXPERT * self._per_layer or not self._tier.has_misses
        self._unstarted.clear()
        if self._runs_ahead:
            for layer, cached in enumerate(self._tier.table):
                self._plan(layer, np.flatnonzero(cached == 0))
            self._start_next_load()

    def waves(self, layer: int) -> Iterator[range]:
        """Ranges of experts that cover the layer, once it is `routed`. Kernels launched for one, before the next is
        asked for, find its experts in place."""
        gpu, tier, routing = self._gpu, self._tier, self._routing[: self._rows]
        is_routed = None
        if self._warms_cache or not self._runs_ahead:
            gpu.launch(to_host((routing, self.routed)))
            is_routed = gpu.mark()
        if not self._runs_ahead:
            gpu.synchronize(is_routed)
            asked = np.bincount(routing.ravel(), minlength=self._per_layer) > 0
            self._plan(layer, np.flatnonzero(asked & (tier.table[layer] == 0)))
            self._start_next_load()
        gpu.launch(to_device((self._addresses[layer], self.slots)))

        loads, first = self._loads[layer], 0
        if not loads:
            yield range(self._per_layer)
            self._note(layer, is_routed)
        for load in loads:
            gpu.await_copies()
            reads.check_streamed(tier, load.experts, load.addresses, gpu.synchronize)
            yield range(first, load.end)
            self._start_next_load()
            if load is loads[0]:  # only now, so that the card and the link have work while the host waits
                self._note(layer, is_routed)
            if self._warms_cache:
                reads.keep(tier, load.experts, load.addresses, self._rows, self._copy_in_vram)
            load.bank.released, first = gpu.mark(), load.end

    def end(self) -> None:
        self._gpu.await_copies()
        self._gpu.synchronize()
        self._banks = {}
        self._tier.settle()
        reads.end_read(self._tier)

    def _borrow_banks(self) -> dict[int, list[_Bank]]:
        """By expert size. Banks of larger slots serve smaller experts too, if they have enough."""
        by_size, banks = {}, self._staging
        for size in sorted(set(self._sizes.tolist()), reverse=True):
            uncached = int(np.count_nonzero(self._tier.table[self._sizes == size] == 0, axis=1).max())
            # Half a layer takes longer to copy than a layer's other work, so larger banks would gain nothing.
            wanted, at_hand = 2 * min(ceil_div(self._per_layer, 2), uncached), sum(len(b.addresses) for b in banks)
            if wanted > at_hand and len(borrowed := reads.borrow(self._tier, size, wanted, at_least=at_hand + 2)):
                banks = [_Bank(half) for half in np.split(borrowed[len(borrowed) % 2 :], 2)]
            by_size[size] = banks
        return by_size

    def _plan(self, layer: int, missing: Integers) -> None:
        addresses, banks = self._addresses[layer], self._banks[int(self._sizes[layer])]
        addresses[: self._per_layer] = self._tier.table[layer]
        self._loads[layer] = []
        for experts in np.array_split(missing, ceil_div(len(missing), len(banks[0].addresses))) if len(missing) else []:
            addresses[experts] = banks[0].addresses[: len(experts)]
            end = self._per_layer if experts[-1] == missing[-1] else int(experts[-1]) + 1
            self._loads[layer].append(_Load(layer * self._per_layer + experts, addresses[experts], banks[0], end))
            banks.reverse()
        self._unstarted += self._loads[layer]

    def _start_next_load(self) -> None:
        if self._unstarted:
            load = self._unstarted.popleft()
            pieces = self._tier.homes.pieces(load.experts, load.addresses)
            self._tier.homes.read_ahead(pieces)
            self._gpu.copy_ahead(pieces, load.bank.released)
            self._tier.counters.prompt_experts_streamed += len(load.experts)

    def _copy_in_vram(self, pieces: Pieces) -> None:
        copy_now(self._gpu, pieces.tolist())

    def _note(self, layer: int, is_routed: Any) -> None:
        if self._warms_cache:
            self._gpu.synchronize(is_routed)
            reads.note_routing(self._tier, self._routing[None, : self._rows], layer)
