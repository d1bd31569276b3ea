"""Drives expert offloading: prepares each decode step's dispatch, counts what it did, and swaps experts behind it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.allocator import Role, SlotAllocator
from greenroom.experts.cache import Cache
from greenroom.experts.copy_queue import CopyQueue
from greenroom.experts.counters import Counters, ExpertMap
from greenroom.experts.dispatch import Dispatch, FetchRule, Placement
from greenroom.experts.first_placement import FirstPlacement
from greenroom.experts.host_copies import HostCopies
from greenroom.experts.layout import cache_adapts, layer_sizes, slots_by_size
from greenroom.experts.pcie_governor import TRIAL_EVERY, Measurement, PcieGovernor
from greenroom.experts.policy import DecayedLfu
from greenroom.experts.profile import save_profile
from greenroom.experts.ram_cache import RamCache
from greenroom.experts.reserved_slots import ReservedSlots
from greenroom.experts.slot_memory import Pieces, SlotMemory
from greenroom.experts.verify import Verifier
from greenroom.models.blocks import Model
from greenroom.progress import Progress, silent
from greenroom.settings import Settings

Integers = NDArray[np.int64]

_FIRST_FILL_CHUNK = 256
_SAVE_EVERY = 4096  # steps


def _nothing() -> None:
    pass


class ExpertTier:
    """One thread drives the tier. All that it does between two steps delays the second, so whatever can wait is done
    after the launch. `prefill.py` has what a prefill does with it."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        memory: SlotMemory,
        executor: Executor | None = None,
        first: FirstPlacement | None = None,
    ) -> None:
        """Its addresses are final, so graphs can be recorded with them. All else waits for `load`."""
        counts = slots_by_size(model, settings.expert_cache)
        self._starts = {size: memory.allocate_elastic(size * count) for size, count in counts.items()}
        self._first = first = first or FirstPlacement(model, settings)  # second: host copies can give way
        self.counters = Counters()
        self._model, self.settings, self._memory = model, settings, memory
        layers, per_layer = len(model.layers), model.experts_per_layer
        self.has_misses = settings.expert_cache < model.expert_count
        on_disk = settings.ram_mode == "disk"
        self._learns = settings.adapt_swaps > 0 if settings.expert_cache else on_disk
        self.usage = first.usage
        # A cache that does not adapt must not learn, but its map still shows what is asked for.
        self._shown_usage = self.usage if self._learns else DecayedLfu(layers, per_layer, settings.adapt_decay)
        self._last_experts = np.empty((layers, 0, 0), np.int64)  # the last step's routing
        self._first_of_layer = (np.array(model.visits) * per_layer)[:, None, None]
        self.is_frozen = False
        """Steps then leave the table as they found it, and teach the governor nothing: a prefill is under way."""

        self.host_copies = HostCopies(model, first.loader, memory)
        addresses = [self._starts[size] + np.arange(count) * size for size, count in counts.items()]
        disk = self.host_copies.disk
        self.notices = self.host_copies.notices
        self.allocator = SlotAllocator(np.concatenate(addresses), self.host_copies, model.expert_count)

        self.verifier = Verifier(model, memory, self.counters) if settings.verify else None
        self.copies = CopyQueue(self.allocator, self.host_copies, memory, self.counters, self.verifier, executor)
        self._governor = PcieGovernor(model, settings, self.host_copies.has_sources())
        exchanges = on_disk or (settings.ram_mode == "resident" and self.host_copies.is_complete)
        self.cache = Cache(
            model, settings, self.allocator, self.usage, self._governor, self.copies, self.counters, exchanges
        )

        max_staging, max_ahead = sum(self._governor.max_staging.values()), int(self._governor.max_ahead.sum())
        self.reads_ahead = on_disk and settings.foresight_ahead == "on" and not model.repeats
        self.fetches, self.prefetches = max_staging > 0, max_ahead > 0 or self.reads_ahead
        self.dispatch = Dispatch(model, max_staging + max_ahead, memory.shared)
        self.allocator.share(self.dispatch.table.ravel(), self.dispatch.sources.ravel())
        self.table = self.dispatch.table
        parts = self.host_copies, self.allocator, self._shown_usage, self.copies, self.counters, self.verifier
        self.ram = RamCache(model, settings, disk, *parts) if disk else None
        self.misses = self.ram.misses if self.ram else None
        self.dispatch.fetch_rule[FetchRule.READ_AHEAD] = self.reads_ahead
        self.dispatch.fetch_rule[FetchRule.BALANCED] = settings.pcie_frac is None
        self.dispatch.fetch_rule[
            FetchRule.REUSE
        ] = not settings.verify  # a copy that is overwritten could not be checked
        self._has_foresight = self.has_misses and settings.foresight_slots > 0
        slots = {size: size_class.slots for size, size_class in self.cache.by_size.items()}
        self._reserved = ReservedSlots(self.allocator, slots, layer_sizes(model), bool(model.repeats))
        self._reserved.plan(self._governor.staging, self._governor.ahead_slots_for(0))
        self._to_measure: Callable[[], Measurement] | None = None

    def load(self, progress: Progress = silent) -> None:
        """Waits for the host copies, and fills the cache."""
        with closing(self._first.loader):
            self.host_copies.await_loading(progress)
        self.allocator.find_sources()
        self._fill_first(self._first.ranked, progress)

    @property
    def adapts(self) -> bool:
        """A cache of every expert does too, while it is shrunk."""
        return self._learns and self.has_misses

    @property
    def slots(self) -> int:
        """Those that have memory now."""
        return sum(size_class.capacity for size_class in self.cache.by_size.values())

    @property
    def nbytes(self) -> int:
        return sum(size * size_class.capacity for size, size_class in self.cache.by_size.items())

    @contextmanager
    def step(
        self, rows: int, launch: Callable[[], None] = _nothing, finish: Callable[[], None] = _nothing
    ) -> Iterator[Dispatch]:
        """Leases the table, the host copies and some empty slots to one step, which runs in the `with` block.

        A device that works in the background passes `launch` and `finish`, and the host prepares the next round and
        runs the block between the two. `finish` waits for the device, and is called whatever went wrong.
        """
        self._complete_copies(self.cache.steps)
        self._prepare_dispatch(rows)
        try:
            with self.reading_misses(is_step=True), self.allocator.step():
                try:
                    launch()
                    self._while_busy()
                    yield self.dispatch
                finally:
                    finish()
        except BaseException:
            self._reserved.withdraw()
            raise
        self.cache.steps += 1
        placement, prefetch_hits = self._count()
        if self.has_misses:
            experts = self._last_experts
            self._adapt(experts.ravel(), experts[placement == Placement.CPU.value], prefetch_hits)
            self._raise_if_bad()

    def reading_misses(self, is_step: bool = False) -> AbstractContextManager[None]:
        """In the `with` block, the CPU may be asked for experts that are on disk."""
        return self.ram.lent(is_step) if self.ram else nullcontext()

    def synchronize(self) -> None:
        """Wait for every copy in flight. The table then stays as it is until a step ends or a prefill changes it."""
        if self.ram:
            self.ram.complete()
        self._complete_copies(None)

    def resize(self, nbytes: int, copy: Callable[[Pieces], None]) -> None:
        """Hold at most `nbytes` of slots, and at most as many as at the start. Slots that come back are empty.

        `copy` is from slots to slots, and returns once the device has nothing left to do.
        """
        classes = self.cache.by_size
        most = sum(size * len(size_class.slots) for size, size_class in classes.items())
        for size, size_class in classes.items():
            capacity = len(size_class.slots) * min(max(nbytes, 0), most) // max(most, 1)
            if capacity < size_class.capacity:
                self.synchronize()
                self.has_misses = True
                size_class.shrink(capacity, size, copy)
                self._memory.resize(self._starts[size], capacity * size)
            elif capacity > size_class.capacity:
                size_class.grow(min(capacity, self._memory.resize(self._starts[size], capacity * size) // size))

    def refill(self, every: bool = False) -> None:
        """Start filling the slots that came back. An adapting cache leaves experts with a host copy to its rounds,
        unless it can hold them all."""
        every = every or not self.adapts or self.slots == self._model.expert_count
        for size, size_class in self.cache.by_size.items():
            size_class.refill(self.cache.reserves[size], every)
        self.copies.start_all()

    def expert_map(self) -> ExpertMap:
        """For display, from any thread: it may catch a round half done."""
        places = (self.allocator.table != 0) * np.where(self.allocator.is_cached, np.uint8(1), np.uint8(2))
        return ExpertMap(places.reshape(self.table.shape), self._shown_usage.counts.reshape(self.table.shape).copy())

    def describe(self) -> dict[str, Any]:
        return {
            "steps": self.cache.steps,
            "slots": {role.name.lower(): int(np.count_nonzero(self.allocator.role == role)) for role in Role},
            "host_copies": len(self.host_copies.starts),
            "copies_under_way": self.copies.under_way(),
            "governor": self._governor.describe(),
            "ram_cache": self.ram.describe() if self.ram else None,
        }

    def close(self) -> None:
        self._save_profile()  # first, as a stuck copy can outlast the process
        try:
            self.copies.close()
        finally:
            self._first.loader.close()  # if a load was given up, its threads may still read the disk
            if self.host_copies.disk:
                self.host_copies.disk.close()

    def _save_profile(self) -> None:
        if (cache_adapts(self._model, self.settings) or (self.ram and self.adapts)) and self.cache.steps:
            save_profile(self._model, self.usage.profile())

    def _complete_copies(self, step: int | None) -> None:
        self.copies.complete(step)
        self._raise_if_bad()
        if self.has_misses and self.settings.expert_cache == self._model.expert_count:
            self.has_misses = not self.table.all()

    def _raise_if_bad(self) -> None:
        if self.verifier:
            self.verifier.raise_if_bad()

    def _fill_first(self, ranked: dict[int, Integers], progress: Progress) -> None:
        classes, reserves = self.cache.by_size, self.cache.reserves
        chosen = {size: ranked[size][: max(0, len(classes[size].slots) - reserves[size])] for size in classes}
        done, total = 0, sum(map(len, chosen.values()))
        for size, experts in chosen.items():
            experts = np.sort(experts)  # the file's order
            for start in range(0, len(experts), _FIRST_FILL_CHUNK):
                classes[size].fill(chunk := experts[start : start + _FIRST_FILL_CHUNK])
                self.synchronize()
                if self.host_copies.replace_file or not self.has_misses:  # its pages would only be a second copy
                    self.host_copies.release_file(chunk)
                done += len(chunk)
                progress("Filling the expert cache", done, total)
        self.counters.swap_wait_ms = 0.0

    def _prepare_dispatch(self, rows: int) -> None:
        dispatch = self.dispatch
        dispatch.rows = rows
        if self._reserved.are_needed:
            dispatch.fetch_rule[FetchRule.SHARE] = self._governor.share_for(self.cache.steps)
            dispatch.fetch_rule[FetchRule.CARRY] = (
                self.cache.steps * 0.618034 % 1
            )  # evenly spread, so that no rounding builds up
            self._reserved.lease(dispatch)
        is_trial = self._has_foresight and self.cache.steps % TRIAL_EVERY == 0
        dispatch.is_timed = self.fetches or self._reserved.prefetches or is_trial
        dispatch.prefetches = self._reserved.prefetches or (self.reads_ahead and self.has_misses)

    def _while_busy(self) -> None:
        self.copies.start_all()
        self.copies.complete(self.cache.steps, to_host=True)
        if self._to_measure:
            self._governor.learn(self._to_measure())
            self._to_measure = None
            self.cache.set_reserves()
        ahead = self._governor.ahead_slots_for(self.cache.steps + 1)
        if self.fetches or ahead.any() or self._reserved.are_needed:
            self._reserved.plan(self._governor.staging, ahead)
        if not self.adapts:
            self._shown_usage.note(self._last_experts.ravel())
            self._shown_usage.age()
        elif self.cache.steps % self.settings.adapt_every == 0:
            self.usage.age()
            self.cache.rank()
            if not self.is_frozen and not self.ram:  # which has lent host copies to this step
                self.cache.exchange_host_copies()
                self.copies.start_all()
        if self.cache.steps % _SAVE_EVERY == 0:
            self._save_profile()

    def _count(self) -> tuple[NDArray[np.int32], Integers]:
        """Gives the step's placements, and the prefetched experts that it used."""
        dispatch, counters = self.dispatch, self.counters
        experts, placement = (
            dispatch.routing[:, : dispatch.rows] + self._first_of_layer,
            dispatch.placement[:, : dispatch.rows],
        )
        prefetch_hits = experts[(placement == Placement.SLOT.value) & ~self.allocator.is_cached[experts]]
        on_cpu, from_table, fetched = np.bincount(placement.ravel(), minlength=len(Placement)).tolist()
        counters.expert_lookups += experts.size
        counters.cache_hits += from_table - len(prefetch_hits)
        counters.foresight_hits += len(prefetch_hits)
        counters.pcie_fetches += fetched
        counters.cpu_experts += on_cpu
        self._last_experts = experts
        if self.ram:
            self.ram.note(experts)
        return placement, prefetch_hits

    def _adapt(self, experts: Integers, misses: Integers, prefetch_hits: Integers) -> None:
        dispatch, allocator, counters = self.dispatch, self.allocator, self.counters
        copied, predicted = self._reserved.collect(dispatch)
        if self.verifier:
            self.verifier.check_slots(copied, allocator.table[copied])
        if self.adapts:
            self.usage.note(experts)
            if (self.cache.steps - 1) % self.settings.adapt_every == 0 and not self.is_frozen:
                is_pcie_busy = self._governor.is_busy and self.settings.adapt_every == 1
                self.cache.swap(experts[~allocator.is_cached[experts]], is_pcie_busy)
                if self.ram:
                    self.cache.exchange_host_copies()
                    for lease in self.ram.write_backs():
                        self.cache.send(lease, False)
        if len(copied):
            allocator.evict(allocator.slot_of[copied[~allocator.is_cached[copied]]])
        counters.foresight_copies += len(predicted)
        if self.is_frozen:
            return
        recent_copies = (
            self.cache.prefetch_misses(misses, self._governor.budget - len(predicted)) if self._has_foresight else 0
        )
        counters.foresight_copies += recent_copies
        # Foresight that has backed off must cost nothing between its trials, and a measurement is not free.
        if dispatch.is_timed or recent_copies or len(prefetch_hits):
            self._to_measure = self._measurement(predicted, prefetch_hits, misses, recent_copies)

    def _measurement(
        self, predicted: Integers, prefetch_hits: Integers, misses: Integers, recent_copies: int
    ) -> Callable[[], Measurement]:
        """Keeps the step's figures, to be worked out during the next."""
        dispatch = self.dispatch
        timeline, fetches, pool_ns = dispatch.timeline.copy(), dispatch.fetches.astype(np.int64), dispatch.pool_ns
        used_again = self._reserved.used_again

        def by_layer(experts: Integers) -> Integers:
            return np.bincount(np.unique(experts) // self._model.experts_per_layer, minlength=len(fetches))

        def work_out() -> Measurement:
            used = len(np.intersect1d(predicted, prefetch_hits))
            recent_used = len(np.setdiff1d(prefetch_hits, used_again)) - used
            return Measurement(
                timeline, fetches, by_layer(predicted), used, by_layer(misses), pool_ns, recent_copies, recent_used
            )

        return work_out
