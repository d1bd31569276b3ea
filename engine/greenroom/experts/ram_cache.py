"""`--ram-mode disk`: host copies as a cache of the file. Decides which of them the experts read from disk replace."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.errors import LastingFault, UserError
from greenroom.experts.allocator import Lease, SlotAllocator
from greenroom.experts.copy_queue import CopyQueue
from greenroom.experts.counters import Counters
from greenroom.experts.host_copies import NONE, HostCopies
from greenroom.experts.layout import LEAST_HOST_COPIES, evictable_by_size, experts_of_size, layer_sizes
from greenroom.experts.misses import MOST_LENT, MissReader
from greenroom.experts.policy import DecayedLfu
from greenroom.experts.verify import Verifier
from greenroom.models.blocks import Model
from greenroom.native.disk import DiskReader, Read
from greenroom.settings import Settings

Integers = NDArray[np.int64]

_RECENT, _RECENT_DECAY = 0.5, 0.9
"""What it adds to an expert's count that a pass has read it or routed any row to it. The counts know nothing of
predictions, but what a wrong one wanted is often wanted next."""

_STILL_TO_STREAM = 1e4  # added likewise for each layer from an expert's own on, while a prefill has yet to reach it
_READ_TOGETHER = 16  # a prefill's experts, which then cross PCIe while the next are read
_NOTHING = np.empty(0, np.int64)


class _Size(NamedTuple):
    host_copies: Integers
    fits: NDArray[np.bool_]  # by expert
    evictable: int  # how many cached experts should have a host copy


class _Hold(NamedTuple):
    host_copies: Integers
    has_ended: Callable[[], bool]
    wait: Callable[[], None]


class RamCache:
    """RAM and VRAM hold different experts, but for those that VRAM will evict next. Whoever is about to read from disk
    takes the least wanted host copies out of the allocator's tables, and hands them back with what they then hold."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        disk: DiskReader,
        host_copies: HostCopies,
        allocator: SlotAllocator,
        usage: DecayedLfu,
        copies: CopyQueue,
        counters: Counters,
        verifier: Verifier | None,
    ) -> None:
        self._disk, self._host_copies, self._allocator, self._usage = disk, host_copies, allocator, usage
        self._copies, self._counters, self._verifier = copies, counters, verifier
        self._per_layer, self._layer_sizes = model.experts_per_layer, layer_sizes(model)
        of_host_copy = self._layer_sizes[host_copies.first_experts // self._per_layer]
        self._sizes = {
            size: _Size(np.flatnonzero(of_host_copy == size), experts_of_size(model, size), evictable)
            for size, evictable in evictable_by_size(model, settings).items()
        }
        if not all(len(size.host_copies) for size in self._sizes.values()):
            raise UserError("There is not enough RAM to read experts into. Close other programs, or lower --ram-cache.")
        self.misses = MissReader(model, disk, host_copies, allocator.table)
        self._recent = np.zeros(model.expert_count, np.float32)
        self._reads: deque[tuple[Integers, Integers, Read]] = deque()  # a prefill's: experts, and their host copies
        self._is_coming = np.zeros(model.expert_count, np.bool_)
        self._holds: deque[_Hold] = deque()
        self._lost: LastingFault | None = None
        self._predicted = self._predicted_used = 0

    @contextmanager
    def lent(self, is_step: bool = True) -> Iterator[None]:
        """The pass in the `with` block reads its own misses. A failed read is the error that it ends with."""
        self.complete()
        lent = self._to_lend()
        if not all(map(len, lent)):
            self._copies.complete(None)
            lent = self._to_lend()
        host_copies = np.concatenate(lent)
        self.misses.begin(lent, self._allocator.take_host_copies(host_copies))
        try:
            yield
        finally:
            try:
                experts, is_new = self.misses.end()
            except LastingFault as fault:
                self._lost = fault
                raise
            self._admit(host_copies, experts, is_new)
            self._recent[experts[is_new]] = _RECENT * is_step
            report = self.misses.report
            self._count(report.on_demand + report.predicted, report.bytes, report.wait_ns / 1e6)
            self._predicted += report.predicted
            self._predicted_used += report.predicted_used
            self.misses.raise_if_failed()

    def note(self, experts: Integers) -> None:
        """A step routed to these."""
        self._recent *= np.float32(_RECENT_DECAY)
        self._recent[experts] = _RECENT
        self._recent[self._recent < 1e-6] = 0  # subnormal numbers are slow

    def write_backs(self) -> Iterator[Lease]:
        """Only a cached expert with a host copy can be evicted. Where too few have one, the coldest others get one."""
        allocator = self._allocator
        for size in self._sizes.values():
            cached = np.flatnonzero(allocator.is_cached & size.fits)
            vram_only = cached[allocator.can_take_host_copy(cached)]
            if (lacking := size.evictable - len(cached) + len(vram_only)) > size.evictable // 4:
                host_copies = self._least_wanted(size, lacking, spared=cached)
                arriving = vram_only[self._usage.coldest(vram_only, len(host_copies))]
                if len(arriving):
                    yield allocator.start_write_back_to(host_copies[: len(arriving)], arriving)

    def read_ahead(self, experts: Integers, streaming: int) -> None:
        """Starts reading those of one layer's experts that a prefill will need from disk, as far as there is room.
        The others keep their host copies. It needs nothing more of the layers before the one that it is `streaming`."""
        allocator = self._allocator
        absent = experts[(allocator.host_of[experts] == NONE) & ~self._is_coming[experts]]
        if not len(absent):
            return
        while self._holds and self._holds[0].has_ended():
            allocator.host_leases.give_back(self._holds.popleft().host_copies)
        size = self._sizes[self._layer_sizes[absent[0] // self._per_layer]]
        room = -(-len(size.host_copies) // 2) - np.count_nonzero(self._is_coming & size.fits)
        taken = self._least_wanted(size, min(len(absent), int(room)), experts, streaming)
        allocator.take_host_copies(taken)
        for first in range(0, len(taken), _READ_TOGETHER):
            host_copies = taken[first : first + _READ_TOGETHER]
            some = absent[first : first + len(host_copies)]
            pieces = self._host_copies.pieces(some, self._host_copies.starts[host_copies])
            self._reads.append((some, host_copies, self._disk.start(pieces, self._host_copies.stores)))
            self._is_coming[some] = True
            self._count(len(some), int(pieces[:, 2].sum()))

    def bring(self, experts: Integers, wait: Callable[[], None]) -> Iterator[Integers]:
        """Positions in one layer's `experts`, some at a time, as they come to have a host copy. Each is safe until the
        next, or for as long as it is held. `wait` returns when the device has ended all its work and copies."""
        left = np.arange(len(experts))
        while len(left):
            if (is_here := self._allocator.host_of[experts[left]] != NONE).any():
                yield left[is_here]
                left = left[~is_here]
                continue
            self.read_ahead(experts[left], int(experts[0]) // self._per_layer)
            if self._reads:
                self._finish_read()
            else:  # every host copy is the source of some transfer
                wait()
                self.complete()
                self._copies.complete(None)

    def hold(self, experts: Integers, has_ended: Callable[[], bool], wait: Callable[[], None]) -> None:
        """These experts' host copies are the source of a prefill's transfer."""
        self._allocator.host_leases.take(host_copies := self._allocator.host_of[experts])
        self._holds.append(_Hold(host_copies, has_ended, wait))

    def complete(self) -> None:
        """Waits for a prefill's reads and transfers."""
        if self._lost:
            raise LastingFault(*self._lost.args)
        while self._holds:
            if not self._holds[0].has_ended():
                self._holds[0].wait()
            self._allocator.host_leases.give_back(self._holds.popleft().host_copies)
        while self._reads:
            self._finish_read()

    def describe(self) -> dict[str, int]:
        allocator = self._allocator
        return {
            "on_disk": int(np.count_nonzero((allocator.host_of == NONE) & (allocator.slot_of == NONE))),
            "in_ram_and_vram": int(np.count_nonzero((allocator.host_of != NONE) & allocator.is_cached)),
            "read_ahead": self._predicted,
            "read_ahead_used": self._predicted_used,
        }

    def _to_lend(self) -> list[Integers]:
        """A quarter at most, since a step cannot fetch from them."""
        return [
            self._least_wanted(size, min(max(len(size.host_copies) // 4, LEAST_HOST_COPIES), MOST_LENT))
            for size in self._sizes.values()
        ]

    def _least_wanted(
        self, size: _Size, count: int, spared: Integers = _NOTHING, streaming_from: int | None = None
    ) -> Integers:
        """Up to `count` host copies: empty ones, then those of cached experts that VRAM will not evict soon, and then
        the coldest."""
        allocator = self._allocator
        worth = np.append(self._usage.counts + self._recent, -np.inf)  # the last is NONE's
        if streaming_from is not None:
            to_come = worth[streaming_from * self._per_layer : -1].reshape(-1, self._per_layer)
            to_come += _STILL_TO_STREAM * np.arange(len(to_come), 0, -1)[:, None]
        twice = np.flatnonzero(allocator.is_cached & size.fits & (allocator.host_of != NONE))
        surplus = twice[self._usage.hottest(twice, max(len(twice) - size.evictable, 0))]
        worth[twice] = np.finfo(np.float32).max
        worth[surplus] = -1 - self._usage.counts[surplus]
        worth[spared] = np.inf
        free = size.host_copies[allocator.host_leases.are_clear(size.host_copies)]
        values = worth[allocator.expert_at[free]]
        chosen = (
            values.argpartition(count)[:count] if 0 <= count < len(values) else np.arange(len(values) * (count > 0))
        )
        chosen = chosen[values[chosen].argsort()]
        least: Integers = free[chosen[values[chosen] < np.inf]]
        return least

    def _finish_read(self) -> None:
        experts, host_copies, read = self._reads.popleft()
        self._is_coming[experts], began = False, time.perf_counter()
        try:
            self._disk.wait(read)
        except LastingFault as fault:
            if read.request.under_way:
                self._lost = fault
            else:
                self._allocator.admit_host_copies(host_copies, np.full_like(experts, NONE))
            raise
        self._count(0, 0, (time.perf_counter() - began) * 1e3)
        self._admit(host_copies, experts, np.ones(len(experts), np.bool_))

    def _admit(self, host_copies: Integers, experts: Integers, is_new: NDArray[np.bool_]) -> None:
        self._allocator.admit_host_copies(host_copies, experts)
        if self._verifier:
            self._verifier.check_ram(experts[is_new], self._host_copies.starts[host_copies[is_new]])

    def _count(self, experts: int, nbytes: int, wait_ms: float = 0.0) -> None:
        self._counters.disk_reads += experts
        self._counters.disk_bytes += nbytes
        self._counters.disk_wait_ms += wait_ms
