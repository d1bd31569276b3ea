"""The slots and homes of the experts of one size, and the moves that keep the right experts in them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.allocator import Lease, Role, SlotAllocator
from greenroom.experts.host_copies import NONE
from greenroom.experts.policy import USED_AGAIN, Demand
from greenroom.experts.slot_memory import Pieces

Integers = NDArray[np.int64]

_RESTORED_AT_ONCE = 64


class SizeClass:
    """Decides, and tells the ledger. Each copy over the link goes to `send`, with whether it is a prediction."""

    def __init__(
        self,
        slots: range,
        fits: NDArray[np.bool_],
        allocator: SlotAllocator,
        demand: Demand,
        exchanges: bool,
        send: Callable[[Lease, bool], None],
    ) -> None:
        """`fits` marks the experts of this size. With `exchanges`, only a member that has a home may leave."""
        self.slots, self.fits = slots, fits
        self.capacity = len(slots)
        """How many of the slots, from the first on, have memory."""
        self._allocator, self._demand, self._exchanges, self._send = allocator, demand, exchanges, send
        self._members = 0
        self._cold = self._needing_homes = self._sparing_homes = np.empty(0, np.int64)

    def fill(self, experts: Integers, is_awaited: bool = True) -> None:
        """Absent experts become members, as far as there are free slots."""
        slots = self._allocator.free(self.slots)[: len(experts)]
        if len(slots):
            self._send(self._allocator.start_filling(slots, experts[: len(slots)], Role.CACHED), not is_awaited)
            self._members += len(slots)

    def refill(self, reserve: int, every: bool) -> None:
        """Fill vacant slots, all but `reserve`, with the experts that were evicted without a home. With `every`, the
        most wanted of the others follow. No window waits for these copies, which may come from disk."""
        allocator = self._allocator
        absent = np.flatnonzero(self.fits & (allocator.slot_of == NONE))
        absent = absent[self._demand.hottest(absent, len(absent))]
        is_stranded = (allocator.host_of[absent] == NONE) & self._exchanges
        wanted = np.concatenate([absent[is_stranded], absent[~is_stranded & every]])
        wanted = np.sort(wanted[: max(0, self.capacity - reserve - self._members)])  # the file's order
        for start in range(0, len(wanted), _RESTORED_AT_ONCE):
            self.fill(wanted[start : start + _RESTORED_AT_ONCE], is_awaited=False)

    def rank(self, count: int) -> None:
        """Shortlist `count` victims, and whose homes should change hands. This is the slow part of a round, and
        changes nothing, so it is done while the device is busy."""
        allocator, demand = self._allocator, self._demand
        members = allocator.expert_in[allocator.having(Role.CACHED, self.slots)]
        if self._exchanges:
            in_ram = allocator.host_of[members] != NONE
            homeless, members = members[~in_ram], members[in_ram]
            needing = homeless[demand.coldest(homeless, min(count, len(members)))]
            sparing = members[demand.hottest(members, len(needing))]
            # One that was used only once may well leave again soon, and would then have to be written back.
            worthwhile = demand.counts[sparing] > np.maximum(demand.counts[needing], demand.more_than_one_use)
            self._needing_homes, self._sparing_homes = needing[worthwhile], sparing[worthwhile]
        self._cold = members[demand.coldest(members, count)]

    def trade(self, limit: int, reserve: int, used: Integers | None = None) -> int:
        """One round of swaps, which leaves `reserve` slots to others. Says how many experts joined.

        Given the non-members that a window has just `used`, it spares the link. Only those may join, and none is
        copied for a single use: should it return, a window will fetch it.
        """
        allocator, demand = self._allocator, self._demand
        self._evict_coldest(self._members - (self.capacity - reserve))
        vacancies, cold = max(0, self.capacity - reserve - self._members), self._victims()
        if used is None:
            victims, newcomers = demand.trades(cold, self.fits & ~allocator.is_cached, limit, vacancies)
        else:
            earned = (allocator.slot_of[used] != NONE) | (demand.counts[used] > USED_AGAIN)
            contenders = np.array(sorted(set(used[earned & self.fits[used]].tolist())), np.int64)
            victims, newcomers = demand.trades_among(cold, contenders, limit, vacancies)
        self.evict(cold[victims])
        before, is_here = self._members, allocator.slot_of[newcomers] != NONE
        allocator.promote(newcomers[is_here])
        self._members += int(np.count_nonzero(is_here))
        self.fill(newcomers[~is_here])
        return self._members - before

    def exchange_homes(self) -> None:
        """The members least likely to leave hand their homes to those most likely to, ahead of their eviction."""
        if len(self._needing_homes):
            leaving = self._sparing_homes[self._allocator.can_give_up_home(self._sparing_homes)]
            arriving = self._needing_homes[self._allocator.can_take_home(self._needing_homes)][: len(leaving)]
            if len(arriving):
                self._send(self._allocator.start_moving_home(leaving[: len(arriving)], arriving), False)

    def invite(self, misses: Integers, room: Integers, budget: int, spared: int) -> int:
        """Make guests of recent misses, in place of older guests, up to each layer's `room`. Leaves `spared` slots
        free, and says how many copies it started."""
        allocator, per_layer = self._allocator, len(self.fits) // len(room)
        guests = allocator.expert_in[allocator.having(Role.PREFETCHED, self.slots)]
        # A guest whose copy is still on its way has had no chance yet, and its slot could not be reused anyway.
        arrived = allocator.table[guests] != 0
        room = room - np.bincount(guests[~arrived] // per_layer, minlength=len(room))
        guests = guests[arrived]
        misses = misses[self.fits[misses] & (allocator.slot_of[misses] == NONE) & (room[misses // per_layer] > 0)]
        misses = misses[self._demand.hottest(misses, budget)]
        hopefuls = np.concatenate([misses, guests[self._demand.hottest(guests, len(guests))]])
        order = np.argsort(hopefuls // per_layer, kind="stable")
        layers = hopefuls[order] // per_layer
        stays = np.empty(len(hopefuls), np.bool_)
        stays[order] = np.arange(len(layers)) - np.searchsorted(layers, layers) < room[layers]
        allocator.evict(allocator.slot_of[hopefuls[len(misses) :][~stays[len(misses) :]]])
        misses = misses[stays[: len(misses)]]
        slots = allocator.free(self.slots)[spared:][: len(misses)]
        if len(slots):
            self._send(allocator.start_filling(slots, misses[: len(slots)], Role.PREFETCHED), True)
        return len(slots)

    def shrink(self, capacity: int, size: int, copy: Callable[[Pieces], None]) -> None:
        """Give up the slots from `capacity` on, while no copy is under way. The least wanted members leave, those
        with a home first, and `copy` moves the others out of those slots, `size` bytes each."""
        allocator = self._allocator
        allocator.evict(allocator.having(Role.PREFETCHED, self.slots))
        members = allocator.expert_in[allocator.having(Role.CACHED, self.slots)]
        by_worth = np.lexsort((self._demand.counts[members], allocator.host_of[members] == NONE))
        self.evict(members[by_worth[: max(0, len(members) - capacity)]])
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
        """A prompt read has just run these absent experts, and so is done with every member numbered below the last
        of them. Up to `limit` take the places of such members. The caller makes the copy."""
        allocator = self._allocator
        done = self._free_to_leave(np.flatnonzero(allocator.is_cached[: passing[-1]] & self.fits[: passing[-1]]))
        victims, newcomers = self._demand.trades_among(done, passing, limit, 0)
        self.evict(done[victims])
        slots = allocator.free(self.slots)[: len(newcomers)]
        self._members += len(slots)
        return allocator.start_filling(slots, newcomers[: len(slots)], Role.CACHED)

    def evict(self, members: Integers) -> None:
        self._allocator.evict(self._allocator.slot_of[members])
        self._members -= len(members)

    def _victims(self) -> Integers:
        return self._free_to_leave(self._cold)

    def _free_to_leave(self, experts: Integers) -> Integers:
        """A member whose copy is still on its way would free no slot."""
        cold: Integers = experts[self._allocator.is_cached[experts] & (self._allocator.table[experts] != 0)]
        return cold.compress(self._allocator.host_of[cold] != NONE) if self._exchanges else cold

    def _evict_coldest(self, count: int) -> None:
        if count > 0:
            cold = self._victims()
            self.evict(cold[self._demand.coldest(cold, count)])
