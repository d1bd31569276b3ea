"""The cache as a whole: divides each round's swaps and prefetches among the expert sizes."""

import sys
from collections import deque

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.allocator import Lease, Role, SlotAllocator
from greenroom.experts.copy_queue import CopyQueue
from greenroom.experts.counters import Counters
from greenroom.experts.layout import cache_adapts, experts_of_size, layer_sizes, slots_by_size
from greenroom.experts.pcie_governor import TRIAL_LAYERS, PcieGovernor
from greenroom.experts.policy import DecayedLfu
from greenroom.experts.size_class import SizeClass
from greenroom.models.blocks import Model
from greenroom.settings import Settings

Integers = NDArray[np.int64]

_NOBODY = np.empty(0, np.int64)


class Cache:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        allocator: SlotAllocator,
        usage: DecayedLfu,
        governor: PcieGovernor,
        copies: CopyQueue,
        counters: Counters,
        exchanges: bool,
    ) -> None:
        self.steps = 0
        """How many have ended. Swaps are due, and sizes take turns, by this clock."""
        self._settings, self._allocator, self._governor = settings, allocator, governor
        self._copies, self._counters = copies, counters
        self._layer_sizes, self._adapts = layer_sizes(model), cache_adapts(model, settings)
        self.by_size: dict[int, SizeClass] = {}
        slots = range(0)
        for size, count in slots_by_size(model, settings.expert_cache).items():
            slots = range(slots.stop, slots.stop + count)
            fits, on_disk = experts_of_size(model, size), settings.ram_mode == "disk"
            self.by_size[size] = SizeClass(slots, fits, allocator, usage, exchanges, on_disk, self.send)
        self._has_prefetched = False
        self._is_behind = False  # the rounds since a prompt have all been full, so more of its experts are waiting
        self.reserves: dict[int, int] = {}
        """The slots of each size that the cache must leave to fetches and to Foresight."""
        self.set_reserves()

    def set_reserves(self) -> None:
        governor = self._governor
        if self._adapts:
            foresight, staging = governor.ahead + governor.recent, governor.staging
        else:  # a static cache cannot make use of a changing number
            foresight, staging = governor.max_ahead + governor.max_recent, governor.max_staging
        for size in staging:
            layers = self._layer_sizes == size
            most = int((governor.max_ahead + governor.max_recent) @ layers)
            self.reserves[size] = staging[size] + min(most, max(int(foresight @ layers), TRIAL_LAYERS))

    def rank(self) -> None:
        for size, size_class in self.by_size.items():
            size_class.rank(2 * self._settings.adapt_swaps + self.reserves[size])

    def exchange_host_copies(self) -> None:
        """Those that `rank` has chosen. A step may be running."""
        for size_class in self.by_size.values():
            size_class.exchange_host_copies()

    def swap(self, used: Integers = _NOBODY, is_pcie_busy: bool = False) -> None:
        """One round of swaps, after a step that `used` these uncached experts."""
        is_used = np.zeros_like(self._allocator.is_cached)
        is_used[used] = True  # five times as fast as `np.unique`
        used, spares_pcie = np.flatnonzero(is_used), is_pcie_busy and not self._is_behind
        # Under `nowait`, swaps must not pile up behind slow PCIe, since each keeps a slot empty.
        limit = max(0, self._settings.adapt_swaps - self._copies.under_way(due_before=self.steps))
        # The sizes take turns at going first; what one leaves of its share goes to the next.
        sizes = deque(self.by_size)
        sizes.rotate(self.steps // self._settings.adapt_every)
        for turn, size in enumerate(sizes):
            share = -(-limit // (len(sizes) - turn))
            promoted, copied = self.by_size[size].swap(share, self.reserves[size], used, spares_pcie)
            self._counters.swaps += promoted + copied
            limit -= copied
        self._is_behind = not spares_pcie and limit == 0

    def prefetch_misses(self, misses: Integers, budget: int) -> int:
        """Foresight's copies of recent misses. Says how many it started."""
        governor, recent_copies = self._governor, 0
        room = governor.recent_slots_for(self.steps)
        if self._has_prefetched or room.any():
            for size, size_class in self.by_size.items():
                spared = governor.staging[size] + int(governor.ahead @ (self._layer_sizes == size))
                recent_copies += size_class.prefetch_misses(np.unique(misses), room, budget - recent_copies, spared)
            self._has_prefetched = bool((self._allocator.role == Role.PREFETCHED.value).any())
        return recent_copies

    def send(self, lease: Lease, is_prediction: bool) -> None:
        """No step ever waits for a prefetch, so none is late."""
        lag = self._settings.adapt_lag
        due = self.steps - 1 + (2 if lag == "nowait" else lag)
        if lease.to_host:  # it starts at the end of this step or the next, and after a prompt is many rounds' worth
            due = self.steps + 2 + len(lease.slots) // self._settings.adapt_swaps
        self._copies.add(lease, sys.maxsize if is_prediction else due, awaited=lag != "nowait" and not is_prediction)
