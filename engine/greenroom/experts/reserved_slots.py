"""The empty slots that one step may fill: leased to it before its launch, and accounted for after its end."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.allocator import Role, SlotAllocator
from greenroom.experts.dispatch import Dispatch, SlotRange
from greenroom.experts.host_copies import NONE

Integers = NDArray[np.int64]


class ReservedSlots:
    """`Dispatch.reserved` lists each size's slots in turn: its staging slots, then its layers' prefetch slots.

    A copy that did not join the cache gets a second use for nothing. Its slot serves a layer at least two further on,
    so the next step can run the expert there before it overwrites it.
    """

    def __init__(
        self, allocator: SlotAllocator, slots_by_size: Mapping[int, range], layer_sizes: Integers, has_loop: bool
    ) -> None:
        self._allocator, self._ranges, self._layer_sizes = allocator, slots_by_size, layer_sizes
        self._has_loop, self._per_layer = has_loop, len(allocator.table) // len(layer_sizes)
        self._slots = self._lasting = np.empty(0, np.int64)  # the second are positions in the first
        self.used_again = self._slots
        """The experts that were left in those slots for the last step."""
        self.prefetches = False
        """Whether the last step to be told anything had prefetch slots."""
        self.plan(dict.fromkeys(slots_by_size, 0), np.zeros_like(layer_sizes))

    def plan(self, staging: Mapping[int, int], ahead: Integers, free: Mapping[int, int] | None = None) -> None:
        """Lay out the next step's slots: staging slots by size and prefetch slots by layer, as far as are `free`."""
        self._staging, self._ahead = staging, ahead
        self._spans = np.empty((len(ahead), len(SlotRange)), np.int32)
        self._counts: dict[int, int] = {}
        self._layers: dict[int, Integers] = {}  # that each slot is for. The first layer may want any staging slot
        for size in self._ranges:
            layers, at = self._layer_sizes == size, sum(self._counts.values())
            edges = staging[size] + np.cumsum(np.append(0, ahead[layers]))
            edges = np.minimum(edges, free[size]) if free else edges
            self._spans[layers, : SlotRange.PREFETCH_START] = at, edges[0]
            self._spans[layers, SlotRange.PREFETCH_START] = at + edges[:-1]
            self._spans[layers, SlotRange.PREFETCH_COUNT] = np.diff(edges)
            self._counts[size] = int(edges[-1])
            self._layers[size] = np.repeat(np.append(0, np.flatnonzero(layers)), np.diff(edges, prepend=0))
        self._is_ahead = np.concatenate(list(self._layers.values())) > 0

    @property
    def are_needed(self) -> bool:
        """Whether the next step must be told anything: it has slots, or the last step's must be taken off."""
        return len(self._slots) > 0 or any(self._counts.values())

    def lease(self, dispatch: Dispatch) -> None:
        free = {size: self._allocator.free(slots) for size, slots in self._ranges.items()}
        if any(len(free[size]) < count for size, count in self._counts.items()):
            self.plan(self._staging, self._ahead, {size: len(slots) for size, slots in free.items()})
        slots, lasts = zip(*(self._arrange(free[size], self._layers[size]) for size in free), strict=True)
        self._slots, self._lasting = np.concatenate(slots), np.flatnonzero(np.concatenate(lasts))
        self._leased_ahead = self._is_ahead
        self.used_again = self._allocator.reserve_for_step(self._slots, self._slots[self._lasting])
        dispatch.reserved[: len(self._slots)] = self._allocator.addresses[self._slots]
        dispatch.slot_ranges[:], self.prefetches = self._spans, bool(self._is_ahead.any())
        dispatch.filled.fill(-1)

    def withdraw(self) -> None:
        """The step failed, so nothing is known of what the slots hold."""
        self._allocator.forget_unadmitted()
        self._allocator.take_back(self._slots, Role.RESERVED)

    def collect(self, dispatch: Dispatch) -> tuple[Integers, Integers]:
        """Admit the experts that the step copied. Returns them, and those among them that it prefetched."""
        filled = dispatch.filled[: len(self._slots)].astype(np.int64)
        if not len(filled):
            return filled, filled
        used = filled >= 0
        self._allocator.end_second_use(self.used_again, self._slots[self._lasting], used[self._lasting])
        if self._has_loop:  # two passes may have fetched the same expert
            used &= np.isin(np.arange(len(filled)), np.unique(filled, return_index=True)[1])
        self._allocator.admit(self._slots[used], copied := filled[used])
        self._allocator.take_back(self._slots[~used], Role.RESERVED)
        return copied, filled[used & self._leased_ahead]

    def _arrange(self, free: Integers, layers: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        """A slot for each of the ascending `layers`, and whether the expert that is left in it lasts long enough."""
        lasts = np.zeros(len(layers), np.bool_)
        if self._has_loop or not layers.any():
            return free[: len(layers)], lasts
        experts = self._allocator.left_in[free]
        order = experts.argsort()
        experts = experts[order]
        is_usable = (experts != NONE) & (self._allocator.slot_of[experts] == NONE)
        is_usable[1:] &= experts[1:] != experts[:-1]
        usable = is_usable.nonzero()[0]
        turns = np.arange(len(usable))  # each takes the first place that is late enough, and still to be had
        places = turns + np.maximum.accumulate(layers.searchsorted(experts[usable] // self._per_layer + 2) - turns)
        places = places[: places.searchsorted(len(layers))]
        is_usable[usable[len(places) :]], lasts[places] = False, True
        slots, free = np.empty_like(layers), free[order]
        slots[places], slots[~lasts] = free[is_usable], free[~is_usable][: len(layers) - len(places)]
        return slots, lasts
