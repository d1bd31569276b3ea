"""Asynchronous copies of experts: starts them, and reports each to the allocator once it is due and complete."""

import time
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from greenroom.errors import LastingFault
from greenroom.experts.allocator import Lease, SlotAllocator
from greenroom.experts.copy_thread import CopyThread
from greenroom.experts.counters import Counters
from greenroom.experts.host_copies import HostCopies
from greenroom.experts.slot_memory import Pieces, SlotMemory
from greenroom.experts.verify import Verifier
from greenroom.timeouts import has_ended, wait_awake

TIMEOUT_S = 120.0


@dataclass(eq=False)
class _Copy:
    lease: Lease
    due: int  # the step that it is meant for
    awaited: bool  # that step waits for it
    running: Future[None] | None = None

    @property
    def is_done(self) -> bool:
        return self.running is not None and self.running.done()

    def counts_for(self, step: int) -> bool:
        """As soon as it is done, but that no step uses an awaited swap early."""
        if self.awaited and self.due <= step:
            return True
        return (self.lease.to_host or not self.awaited) and self.is_done


class CopyQueue:
    """Each direction of PCIe has a thread, which touches nothing but the memory leased to its copy."""

    def __init__(
        self,
        allocator: SlotAllocator,
        host_copies: HostCopies,
        memory: SlotMemory,
        counters: Counters,
        verifier: Verifier | None,
        executor: Executor | None = None,
    ) -> None:
        self._allocator, self._host_copies, self._memory = allocator, host_copies, memory
        self._counters, self._verifier = counters, verifier
        self._to_slots = executor or CopyThread("experts-to-slots", TIMEOUT_S)
        self._to_host = executor or CopyThread("experts-to-host", TIMEOUT_S)
        self._copies: list[_Copy] = []
        self._is_stuck = False

    def add(self, lease: Lease, due: int, awaited: bool) -> None:
        """It starts with the next `start_all`."""
        if lease.to_host:  # to wait for this one is to wait for those before it
            due = max([due, *(copy.due for copy in self._copies if copy.lease.to_host)])
        self._copies.append(_Copy(lease, due, awaited))

    def adopt(self, lease: Lease) -> None:
        """The caller has started this copy, and sees it through before the next `complete`."""
        done: Future[None] = Future()
        done.set_result(None)
        self._copies.append(_Copy(lease, 0, False, done))

    def start_all(self) -> None:
        for copy in self._copies:
            self._start(copy)

    def complete(self, step: int | None, to_host: bool = False) -> None:
        """Finish the copies in one direction that count for this step. None waits for all, in both."""
        for copy in list(self._copies):
            if step is None or (copy.lease.to_host == to_host and copy.counts_for(step)):
                self._wait_for(copy)
                self._copies.remove(copy)
                self._allocator.finish(copy.lease)
                self._verify(copy.lease)

    def under_way(self, due_before: int | None = None) -> int:
        """How many experts are on their way to slots."""
        copies = (copy for copy in self._copies if due_before is None or copy.due < due_before)
        return sum(len(copy.lease.slots) for copy in copies if not copy.lease.to_host)

    def close(self) -> None:
        """Reports a stuck copy that no step has reported: it may yet write to memory that a next engine would get."""
        self._is_stuck |= self._memory.is_stuck  # write-backs may be waiting for a step that will never end
        for executor in self._to_slots, self._to_host:
            executor.shutdown(wait=not self._is_stuck, cancel_futures=True)
        if not self._is_stuck and any(copy.running and copy.running.running() for copy in self._copies):
            raise self._give_up()

    def _start(self, copy: _Copy) -> Future[None]:
        if copy.running is None:
            lease, slots = copy.lease, self._allocator.addresses[copy.lease.slots]
            if lease.to_host:
                pieces = np.stack(
                    [self._host_copies.starts[lease.host_copies], slots, self._host_copies.lengths(lease.experts)], -1
                )
                # Within a step it would slow the fetches. PCIe and the RAM have less to do once that has ended.
                after = self._memory.mark() if self._allocator.in_step else None
                copy.running = self._to_host.submit(self._write_back, pieces, after)
            else:
                copy.running = self._to_slots.submit(self._fill, self._host_copies.pieces(lease.experts, slots))
        return copy.running

    def _fill(self, pieces: Pieces) -> None:
        for some in self._host_copies.readable(pieces):
            self._memory.copy(some)

    def _write_back(self, pieces: Pieces, after: object) -> None:
        """A method, like `_fill`, so that a copy that timed out keeps its target's RAM alive."""
        self._memory.copy_back(pieces, after)

    def _wait_for(self, copy: _Copy) -> None:
        started, was_done = time.perf_counter(), copy.is_done
        if not was_done:
            self.start_all()
        if not wait_awake(TIMEOUT_S, partial(has_ended, self._start(copy))):
            raise self._give_up()
        if not was_done:
            self._counters.swap_wait_ms += (time.perf_counter() - started) * 1e3

    def _give_up(self) -> LastingFault:
        self._is_stuck = True
        return LastingFault(f"Copies of experts did not finish in {TIMEOUT_S:.0f} s. Check the disk.")

    def _verify(self, lease: Lease) -> None:
        if self._verifier and lease.to_host:
            self._verifier.check_ram(lease.experts, self._host_copies.starts[lease.host_copies])
        elif self._verifier:
            self._verifier.check_slots(lease.experts, self._allocator.addresses[lease.slots])
