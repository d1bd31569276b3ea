"""Allocates slots and host copies: which expert is in each, and which transfers use it. It moves no bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from greenroom.errors import EngineFault
from greenroom.experts.host_copies import NONE, HostCopies

Integers = NDArray[np.int64]


class Role(IntEnum):
    EMPTY = 0
    CACHED = 1  # of the cache
    PREFETCHED = 2  # by Foresight, or just fetched by a step
    RESERVED = 3  # for a step to fill
    UNMAPPED = 4  # its memory has gone to a prefill, or to another program


class Leases:
    """How many copies still read or write each place."""

    def __init__(self, places: int) -> None:
        self._counts = np.zeros(places + 1, np.int32)  # the last is NONE's: the file, which nothing overwrites

    def take(self, places: Integers) -> None:
        self._counts[places] += 1

    def give_back(self, places: Integers) -> None:
        self._counts[places] -= 1

    def are_clear(self, places: Integers) -> NDArray[np.bool_]:
        clear: NDArray[np.bool_] = self._counts[places] == 0
        return clear


@dataclass(frozen=True)
class Lease:
    """A copy's hold on both of its ends."""

    experts: Integers
    slots: Integers
    host_copies: Integers
    to_host: bool = False


class SlotAllocator:
    """A role can change at any time between steps, even while a copy is in flight. That is safe because a leased slot
    or host copy is never handed to anyone else. A step leases everything that it may read. So during one,
    only the host copies of experts that it finds in the cache may change.
    """

    def __init__(self, slot_addresses: Integers, host_copies: HostCopies, expert_count: int) -> None:
        self.addresses, self._host_copies = slot_addresses, host_copies
        self.role = np.zeros(len(slot_addresses), np.int8)
        self.expert_in = np.full(len(slot_addresses), NONE, np.int64)
        self.left_in = self.expert_in.copy()  # the prefetched expert whose bytes an empty slot still has
        self.slot_of = np.full(expert_count, NONE, np.int64)  # from the start of its copy
        self.is_cached = np.zeros(expert_count, np.bool_)
        self.host_of = np.full(expert_count, NONE, np.int64)
        self.host_of[host_copies.first_experts] = np.arange(len(host_copies.first_experts))
        self.expert_at = host_copies.first_experts.copy()  # by host copy
        self.table = np.zeros(expert_count, np.int64)  # the slot's address, once the expert's bytes are there
        self.sources = host_copies.sources(np.arange(expert_count), self.host_of)  # 0 for an expert that has a slot
        self.slot_leases, self.host_leases = Leases(len(slot_addresses)), Leases(len(host_copies.starts))
        self.in_step = False

    @contextmanager
    def step(self) -> Iterator[None]:
        self.in_step = True
        try:
            yield
        finally:
            self.in_step = False

    def share(self, table: Integers, sources: Integers) -> None:
        """Keep these two where steps read them. Copying them there would delay every step."""
        table[:], sources[:] = self.table, self.sources
        self.table, self.sources = table, sources

    def find_sources(self) -> None:
        """Once the host copies are pinned."""
        self._update_sources(np.flatnonzero(self.slot_of == NONE))

    def having(self, role: Role, slots: range) -> Integers:
        found: Integers = (self.role[slots.start : slots.stop] == role.value).nonzero()[0]
        return found + slots.start

    def free(self, slots: range) -> Integers:
        empty = self.having(Role.EMPTY, slots)
        return empty[self.slot_leases.are_clear(empty)]

    def start_filling(self, slots: Integers, experts: Integers, role: Role) -> Lease:
        self._require((self.slot_of[experts] == NONE).all(), "hold one expert twice")
        self.reserve(slots, role)
        self._place(slots, experts, role)
        return self._lease(Lease(experts, slots, self.host_of[experts]))

    def start_write_back(self, leaving: Integers, arriving: Integers) -> Lease:
        """Cached experts give up their host copies, and other cached experts are written back to that RAM."""
        host_copies = self.host_of[leaving]
        self._require(self.can_give_up_host_copy(leaving).all(), "reuse a host copy in use", leaving)
        return self.start_write_back_to(host_copies, arriving)

    def start_write_back_to(self, host_copies: Integers, arriving: Integers) -> Lease:
        self._require(self.can_take_host_copy(arriving).all(), "write back an expert that it lacks", arriving)
        self._vacate(host_copies)
        return self._lease(Lease(arriving, self.slot_of[arriving], host_copies, to_host=True))

    def take_host_copies(self, host_copies: Integers) -> Integers:
        """Leases them to reads from disk. Says which expert each held, or NONE: until they are back, it has none."""
        experts = self._vacate(host_copies)
        self.host_leases.take(host_copies)
        return experts

    def admit_host_copies(self, host_copies: Integers, experts: Integers) -> None:
        """They are back, and hold these experts, or NONE."""
        self.host_leases.give_back(host_copies)
        self._house(experts[experts != NONE], host_copies[experts != NONE])

    def can_give_up_host_copy(self, experts: Integers) -> NDArray[np.bool_]:
        host_copies = self.host_of[experts]
        able: NDArray[np.bool_] = (
            self.is_cached[experts] & (host_copies != NONE) & self.host_leases.are_clear(host_copies)
        )
        return able

    def can_take_host_copy(self, experts: Integers) -> NDArray[np.bool_]:
        vram_only = (self.host_of[experts] == NONE) & (self.table[experts] != 0)
        able: NDArray[np.bool_] = vram_only & self.slot_leases.are_clear(self.slot_of[experts])
        return able

    def finish(self, lease: Lease) -> None:
        """The copy has completed. An expert that lost its slot meanwhile stays out of the table."""
        self._require(True, "complete a copy", lease.experts if lease.to_host else None)
        self.slot_leases.give_back(lease.slots)
        self.host_leases.give_back(lease.host_copies)
        if lease.to_host:
            self._house(lease.experts, lease.host_copies)
        else:
            kept = self.expert_in[lease.slots] == lease.experts
            self.table[lease.experts[kept]] = self.addresses[lease.slots[kept]]

    def promote(self, experts: Integers) -> None:
        """Prefetched experts become cached, in the slots where they are."""
        self._change(self.slot_of[experts], Role.PREFETCHED, Role.CACHED)
        self.is_cached[experts] = True

    def evict(self, slots: Integers) -> None:
        if not len(slots):
            return
        experts = self.expert_in[slots]
        self._require((experts != NONE).all(), "evict from a slot that holds nothing")
        self.left_in[slots] = np.where((self.table[experts] != 0) & ~self.is_cached[experts], experts, NONE)
        self.role[slots], self.expert_in[slots] = Role.EMPTY.value, NONE
        self.table[experts], self.slot_of[experts], self.is_cached[experts] = 0, NONE, False
        self._update_sources(experts)

    def move(self, slots: Integers, targets: Integers) -> None:
        """Cached experts move to free slots. The caller copies them before anything else uses either."""
        self._require(self.slot_leases.are_clear(slots).all(), "move an expert that a copy still uses")
        experts = self.expert_in[slots]
        self.reserve(targets, Role.CACHED)
        self._change(slots, Role.CACHED, Role.EMPTY)
        self.expert_in[slots] = NONE
        self._place(targets, experts, Role.CACHED)
        self.table[experts] = self.addresses[targets]

    def reserve(self, slots: Integers, role: Role) -> None:
        """Give free slots a role."""
        self._require(self.slot_leases.are_clear(slots).all(), "reuse a slot that a copy still uses")
        self._change(slots, Role.EMPTY, role)
        self.left_in[slots] = NONE

    def reserve_for_step(self, slots: Integers, lasting: Integers) -> Integers:
        """Until `end_second_use`, the table names the experts that are left in the `lasting` slots among them."""
        experts = self.left_in[lasting]
        self._require(((experts != NONE) & (self.slot_of[experts] == NONE)).all(), "name an expert that it lacks")
        self.reserve(slots, Role.RESERVED)
        self.table[experts] = self.addresses[lasting]
        return experts

    def end_second_use(self, experts: Integers, slots: Integers, is_overwritten: NDArray[np.bool_]) -> None:
        self.table[experts], self.left_in[slots] = 0, np.where(is_overwritten, NONE, experts)

    def take_back(self, slots: Integers, role: Role) -> None:
        """The step that had these slots is over, or their memory is back."""
        self._change(slots, role, Role.EMPTY)

    def forget_unadmitted(self) -> None:
        """A step failed, and may have entered copies in the table that will never be admitted."""
        self.table[self.slot_of == NONE] = 0

    def admit(self, slots: Integers, experts: Integers) -> None:
        """A step filled these slots, which were reserved for it."""
        self._require((self.slot_of[experts] == NONE).all(), "hold one expert twice")
        self._change(slots, Role.RESERVED, Role.PREFETCHED)
        self._place(slots, experts, Role.PREFETCHED)
        self.table[experts] = self.addresses[slots]

    def _place(self, slots: Integers, experts: Integers, role: Role) -> None:
        self.expert_in[slots], self.slot_of[experts] = experts, slots
        self.is_cached[experts], self.sources[experts] = role is Role.CACHED, 0

    def _vacate(self, host_copies: Integers) -> Integers:
        experts = self.expert_at[host_copies]
        leaving = experts[experts != NONE]
        self._require(self.host_leases.are_clear(host_copies).all(), "reuse a host copy in use", leaving)
        self.expert_at[host_copies], self.host_of[leaving], self.sources[leaving] = NONE, NONE, 0
        self._host_copies.move(leaving, None)
        return experts

    def _house(self, experts: Integers, host_copies: Integers) -> None:
        self._require((self.host_of[experts] == NONE).all(), "give one expert two host copies", experts)
        self.host_of[experts], self.expert_at[host_copies] = host_copies, experts
        self._host_copies.move(experts, host_copies)
        self._update_sources(experts[self.slot_of[experts] == NONE])

    def _update_sources(self, experts: Integers) -> None:
        self.sources[experts] = self._host_copies.sources(experts, self.host_of[experts])

    def _lease(self, lease: Lease) -> Lease:
        self.slot_leases.take(lease.slots)
        self.host_leases.take(lease.host_copies)
        return lease

    def _change(self, slots: Integers, before: Role, after: Role) -> None:
        self._require(not np.count_nonzero(self.role[slots] != before.value), "take a slot that has another role")
        self.role[slots] = after.value

    def _are_hits(self, experts: Integers) -> bool:
        return bool(self.is_cached[experts].all() and self.table[experts].all())

    def _require(self, holds: bool | np.bool_, otherwise: str, host_copies_of: Integers | None = None) -> None:
        """`host_copies_of` names some experts, if no more than their host copies is to change."""
        if self.in_step and (host_copies_of is None or not self._are_hits(host_copies_of)):
            raise EngineFault("The expert cache was about to change during a decode step.")
        if not holds:
            raise EngineFault(f"The expert cache was about to {otherwise}.")
