"""The slots and host copies of the experts of one size, and the moves that keep the right experts in them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.allocator import Lease, Role, SlotAllocator
from greenroom.experts.host_copies import NONE
from greenroom.experts.policy import USED_AGAIN, USED_OFTEN, WRITE_BACK_RATIO, DecayedLfu
from greenroom.experts.slot_memory import Pieces

Integers = NDArray[np.int64]

_RESTORED_AT_ONCE = 64


class SizeClass:
    """Decides, and tells the allocator. Each PCIe copy goes to `send`, with whether it is a prefetch."""

    def __init__(
        self,
        slots: range,
        fits: NDArray[np.bool_],
        allocator: SlotAllocator,
        usage: DecayedLfu,
        exchanges: bool,
        on_disk: bool,
        send: Callable[[Lease, bool], None],
    ) -> None:
        """`fits` marks the experts of this size. With `exchanges`, only one with a host copy may be evicted, unless a
        shrunk cache has none left. With `on_disk`, only one with a host copy or a slot may join in a round, since the
        disk has no time to spare."""
        self.slots, self.fits = slots, fits
        self.capacity = len(slots)
        """How many of the slots, from the first on, have memory."""
        self._allocator, self._usage, self._exchanges, self._send = allocator, usage, exchanges, send
        self._on_disk, self._cached_count = on_disk, 0
        self._cold = self._last_resort = self._receivers = self._donors = np.empty(0, np.int64)

    def fill(self, experts: Integers, is_awaited: bool = True) -> None:
        """Cache these absent experts, as far as there are free slots."""
        slots = self._allocator.free(self.slots)[: len(experts)]
        if len(slots):
            self._send(self._allocator.start_filling(slots, experts[: len(slots)], Role.CACHED), not is_awaited)
            self._cached_count += len(slots)

    def refill(self, reserve: int, every: bool) -> None:
        """Fill vacant slots, all but `reserve`, with the experts that were evicted without a host copy, or under
        `on_disk` with those that have one, whose RAM is then free. With `every`, the most wanted of all the others
        follow. No step waits for these copies, which may come from disk."""
        allocator = self._allocator
        is_file_only = (allocator.host_of == NONE) & self._exchanges
        is_due = ~is_file_only if self._on_disk else is_file_only
        absent = np.flatnonzero(self.fits & (allocator.slot_of == NONE) & (is_due | every))
        absent = absent[self._usage.hottest(absent, len(absent))]
        wanted = absent[np.argsort(~is_file_only[absent] | self._on_disk, kind="stable")]
        if self._exchanges and not self._on_disk:  # rounds may have given their slots to experts with a host copy
            lacking = int(np.count_nonzero(is_file_only[absent])) - (self.capacity - reserve - self._cached_count)
            others = np.flatnonzero(self.fits & allocator.is_cached & (allocator.host_of != NONE))
            others = others[allocator.slot_leases.are_clear(allocator.slot_of[others])]
            self.evict(others[self._usage.coldest(others, max(lacking, 0))])
        wanted = np.sort(wanted[: max(0, self.capacity - reserve - self._cached_count)])  # the file's order
        for start in range(0, len(wanted), _RESTORED_AT_ONCE):
            self.fill(wanted[start : start + _RESTORED_AT_ONCE], is_awaited=False)

    def rank(self, count: int) -> None:
        """Shortlist `count` victims, and the host copies to exchange. This is the slow part of a round, and
        changes nothing, so it is done while the device is busy."""
        allocator, usage = self._allocator, self._usage
        cached = allocator.expert_in[allocator.having(Role.CACHED, self.slots)]
        may_leave = (allocator.host_of[cached] != NONE) | (not self._exchanges)
        vram_only, cached = cached[~may_leave], cached[may_leave]
        self._cold = cached[usage.coldest(cached, count)]
        self._last_resort = self._receivers = self._donors = cached[:0]
        if not len(cached):
            # Unless a write-back is in flight, some must leave for the file, or none could ever join.
            if not self._on_disk and allocator.slot_leases.are_clear(allocator.slot_of[vram_only]).all():
                self._last_resort = vram_only[usage.coldest(vram_only, count)]
        elif len(vram_only):
            # Only one that would be among the next victims is written back, since a hotter one may never be evicted.
            due = vram_only[usage.counts[vram_only] * WRITE_BACK_RATIO < usage.counts[self._cold[len(self._cold) // 3]]]
            receivers = due[usage.coldest(due, len(self._cold))]
            donors = cached[usage.hottest(cached, len(receivers))]
            # One that was used only once may well leave again soon, and would then have to be written back.
            worthwhile = usage.counts[donors] > np.maximum(usage.counts[receivers], usage.more_than_one_use)
            if np.count_nonzero(worthwhile) >= len(self._cold) // 16:  # a round's own cost is the same for a few
                self._receivers, self._donors = receivers[worthwhile], donors[worthwhile]

    def swap(self, limit: int, reserve: int, used: Integers, spares_pcie: bool) -> tuple[int, int]:
        """One round of swaps, with up to `limit` copies, which leaves `reserve` slots to others. `used` are the
        distinct uncached experts of the last step. Says how many joined from the slots that it filled, and by a copy.

        If it `spares_pcie`, only those may join, and none is copied for a single use. Nor for two, if a step can fetch
        it when it returns.
        """
        allocator, usage = self._allocator, self._usage
        self._evict_coldest(self._cached_count - (self.capacity - reserve))
        vacancies = max(0, self.capacity - reserve - self._cached_count)
        cold = self._victims(is_full=not vacancies)
        may_join = self._at_hand()
        used = used[may_join[used]]
        is_fetched = allocator.slot_of[used] != NONE
        if spares_pcie:
            enough = np.where(allocator.sources[used], USED_OFTEN, USED_AGAIN)
            earned = used[~is_fetched & (usage.counts[used] > enough)]
            victims, incoming = usage.choose_swaps_among(cold, earned, limit, vacancies, used[is_fetched])
        else:
            absent = may_join & ~allocator.is_cached
            victims, incoming = usage.choose_swaps(cold, absent, limit, vacancies, used[is_fetched])
        self.evict(cold[victims])
        is_here = allocator.slot_of[incoming] != NONE
        allocator.promote(promoted := incoming[is_here])
        self._cached_count = before = self._cached_count + len(promoted)
        self.fill(incoming[~is_here])
        return len(promoted), self._cached_count - before

    def exchange_host_copies(self) -> None:
        """The experts least likely to be evicted give their host copies' RAM to those most likely to, ahead of time."""
        if len(self._receivers):
            leaving = self._donors[self._allocator.can_give_up_host_copy(self._donors)]
            arriving = self._receivers[self._allocator.can_take_host_copy(self._receivers)][: len(leaving)]
            if len(arriving):
                self._send(self._allocator.start_write_back(leaving[: len(arriving)], arriving), False)

    def prefetch_misses(self, misses: Integers, room: Integers, budget: int, spared: int) -> int:
        """Prefetch recent misses, in place of older prefetches, up to each layer's `room`. Leaves `spared` slots
        free, and says how many copies it started."""
        allocator, per_layer = self._allocator, len(self.fits) // len(room)
        prefetched = allocator.expert_in[allocator.having(Role.PREFETCHED, self.slots)]
        # A prefetch that is still in flight has had no chance yet, and its slot could not be reused anyway.
        arrived = allocator.table[prefetched] != 0
        room = room - np.bincount(prefetched[~arrived] // per_layer, minlength=len(room))
        prefetched = prefetched[arrived]
        misses = misses[self._at_hand()[misses]]
        misses = misses[(allocator.slot_of[misses] == NONE) & (room[misses // per_layer] > 0)]
        misses = misses[self._usage.hottest(misses, budget)]
        candidates = np.concatenate([misses, prefetched[self._usage.hottest(prefetched, len(prefetched))]])
        order = np.argsort(candidates // per_layer, kind="stable")
        layers = candidates[order] // per_layer
        stays = np.empty(len(candidates), np.bool_)
        stays[order] = np.arange(len(layers)) - np.searchsorted(layers, layers) < room[layers]
        allocator.evict(allocator.slot_of[candidates[len(misses) :][~stays[len(misses) :]]])
        misses = misses[stays[: len(misses)]]
        slots = allocator.free(self.slots)[spared:][: len(misses)]
        if len(slots):
            self._send(allocator.start_filling(slots, misses[: len(slots)], Role.PREFETCHED), True)
        return len(slots)

    def shrink(self, capacity: int, size: int, copy: Callable[[Pieces], None]) -> None:
        """Give up the slots from `capacity` on, while no copy is in flight. The least wanted experts are evicted, those
        with a host copy first, and `copy` moves the others out of those slots, `size` bytes each."""
        allocator = self._allocator
        allocator.evict(allocator.having(Role.PREFETCHED, self.slots))
        cached = allocator.expert_in[allocator.having(Role.CACHED, self.slots)]
        by_worth = np.lexsort((self._usage.counts[cached], allocator.host_of[cached] == NONE))
        self.evict(cached[by_worth[: max(0, len(cached) - capacity)]])
        tail = self.slots[capacity : self.capacity]
        moving = allocator.having(Role.CACHED, tail)
        targets = allocator.free(self.slots[:capacity])[: len(moving)]
        copy(np.stack([allocator.addresses[targets], allocator.addresses[moving], np.full_like(moving, size)], -1))
        allocator.move(moving, targets)
        allocator.reserve(np.array(tail, np.int64), Role.UNMAPPED)
        self.capacity = capacity

    def grow(self, capacity: int) -> None:
        self._allocator.take_back(np.array(self.slots[self.capacity : capacity], np.int64), Role.UNMAPPED)
        self.capacity = capacity

    def keep(self, passing: Integers, limit: int) -> Lease:
        """A prefill has just run these absent experts, and so is done with every cached one numbered below the last
        of them. Up to `limit` take the places of such experts. The caller makes the copy."""
        allocator = self._allocator
        done = self._free_to_leave(np.flatnonzero(allocator.is_cached[: passing[-1]] & self.fits[: passing[-1]]))
        passing = passing[self._usage.hottest(passing, limit)]
        victims, incoming = self._usage.choose_swaps_among(done, passing[:0], 0, 0, fetched=passing)
        self.evict(done[victims])
        slots = allocator.free(self.slots)[: len(incoming)]
        self._cached_count += len(slots)
        return allocator.start_filling(slots, incoming[: len(slots)], Role.CACHED)

    def evict(self, cached: Integers) -> None:
        self._allocator.evict(self._allocator.slot_of[cached])
        self._cached_count -= len(cached)

    def _at_hand(self) -> NDArray[np.bool_]:
        if not self._on_disk:
            return self.fits
        at_hand: NDArray[np.bool_] = self.fits & ((self._allocator.host_of != NONE) | (self._allocator.slot_of != NONE))
        return at_hand

    def _victims(self, is_full: bool) -> Integers:
        if is_full and len(self._last_resort):
            return self._last_resort.compress(self._allocator.is_cached[self._last_resort])
        return self._free_to_leave(self._cold)

    def _free_to_leave(self, experts: Integers) -> Integers:
        """An expert whose copy is still in flight would free no slot."""
        cold: Integers = experts[self._allocator.is_cached[experts] & (self._allocator.table[experts] != 0)]
        return cold.compress(self._allocator.host_of[cold] != NONE) if self._exchanges else cold

    def _evict_coldest(self, count: int) -> None:
        if count > 0:
            cold = self._victims(is_full=True)
            self.evict(cold[self._usage.coldest(cold, count)])
