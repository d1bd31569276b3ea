"""How much a step may fetch and prefetch over PCIe. Settings that were not given follow what steps measure."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.dispatch import Timestamp
from greenroom.experts.layout import ahead_slots, layer_sizes, staging_slots
from greenroom.models.blocks import Model
from greenroom.settings import Settings

Integers = NDArray[np.int64]

MEMORY = 0.9
"""What a measurement keeps of its weight when the next one comes."""

TRIAL_EVERY = 48
"""While something is switched off, one step in this many tries a little of it, to keep its figures fresh."""

TRIAL_LAYERS = 4

INTERFERENCE = 0.15
"""What a copy costs even when nothing waits for it, as a share of its time: it takes RAM and PCIe bandwidth."""


@dataclass(frozen=True)
class Measurement:
    """What one step did. Counts are by layer, and of distinct experts."""

    timeline: Integers
    fetches: Integers
    predicted: Integers  # copies that the look-ahead made for the layer
    predicted_used: int
    on_cpu: Integers
    pool_ns: int
    recent_copied: int
    recent_used: int


class _Ratio:
    """A quotient of two decayed sums."""

    def __init__(self, prior: float, weight: float) -> None:
        self._top, self._bottom = prior * weight, weight

    def add(self, top: float, bottom: float) -> None:
        if top or bottom:
            self._top, self._bottom = MEMORY * self._top + top, MEMORY * self._bottom + bottom

    @property
    def value(self) -> float:
        return self._top / max(self._bottom, 1e-9)


class PcieGovernor:
    def __init__(self, model: Model, settings: Settings, can_copy: bool) -> None:
        """`can_copy` says whether a step can reach any host copy at all."""
        self._settings = settings
        self._sizes = layer_sizes(model)
        self._layers = np.arange(len(model.layers))
        is_full = settings.expert_cache == model.expert_count
        slots = 0 if is_full else settings.foresight_slots
        fetches = can_copy and settings.pcie_frac != 0
        self.max_staging = {size: n * fetches for size, n in staging_slots(model, settings.expert_cache).items()}
        ahead = ahead_slots(slots) if can_copy and settings.foresight_ahead == "on" and not model.repeats else 0
        self.max_ahead = np.where(self._layers > 0, ahead, 0)
        self.max_recent = np.full_like(self.max_ahead, slots - ahead)
        self.budget = slots * len(model.layers) if settings.foresight_budget is None else settings.foresight_budget

        # Nanoseconds a byte. The priors weigh little, and make the first step try a little of everything.
        self._pcie, self._pool = _Ratio(1 / (settings.link_limit or 20), 1e3), _Ratio(1 / 20, 1e3)
        self._pcie_alone = _Ratio(self._pcie.value, 1e3)  # of the copies that swaps have slowed least
        self._idle_ns = _Ratio(0, 1e-3)  # of PCIe, in a layer
        self._ahead_used, self._recent_used = _Ratio(1, 4), _Ratio(1, 4)
        self._fetches_per_step = _Ratio(sum(self.max_staging.values()), 1)
        self.share = 0.5 if settings.pcie_frac is None else settings.pcie_frac
        self.staging = dict(self.max_staging)
        self.ahead, self.recent = self.max_ahead, self.max_recent
        """Each layer's slots. The cache has the use of what these leave of `max_ahead` and `max_recent`."""

    @property
    def is_busy(self) -> bool:
        """Whether a step's own copies leave PCIe little time for swaps."""
        return (self.share >= 0.5 and any(self.staging.values())) or bool(self.ahead.any())

    def ahead_slots_for(self, step: int) -> Integers:
        """How many experts the look-ahead may prefetch for each layer of this step. The budget rotates over layers."""
        counts = self.ahead
        if not counts.any() and step % TRIAL_EVERY == 0:
            counts = np.minimum(self.max_ahead, (self._layers + step // TRIAL_EVERY) % len(counts) < TRIAL_LAYERS)
        if counts.sum() > self.budget:
            each, more = divmod(self.budget, len(counts) - 1)
            counts = np.minimum(counts, each + ((self._layers + step) % (len(counts) - 1) < more))
        return counts

    def share_for(self, step: int) -> float:
        """A share so low or so high that one side gets nothing would never be measured again."""
        if self._settings.pcie_frac is None and step % TRIAL_EVERY == TRIAL_EVERY // 2:
            return min(max(self.share, 0.2), 0.7)
        return self.share

    def recent_slots_for(self, step: int) -> Integers:
        """How many recent misses each layer may hold after this step."""
        return np.minimum(self.max_recent, 1) if self._tries_recent(step) else self.recent

    def learn(self, seen: Measurement) -> None:
        times = seen.timeline.T
        began = times[[Timestamp.FETCH_BEGAN, Timestamp.PREFETCH_BEGAN]]
        ended = times[[Timestamp.FETCH_ENDED, Timestamp.PREFETCH_ENDED]]
        nbytes = np.array([seen.fetches, seen.predicted]) * self._sizes
        self._time_copies((ended - began)[nbytes > 0], nbytes[nbytes > 0])
        if seen.pool_ns:
            self._pool.add(seen.pool_ns, float(seen.on_cpu @ self._sizes))
        free_from = times[[Timestamp.ROUTED, Timestamp.FETCH_ENDED, Timestamp.PREFETCH_ENDED]].max(0)
        self._idle_ns.add(float(np.maximum(times[Timestamp.ROUTED, 1:] - free_from[:-1], 0).sum()), len(free_from) - 1)
        self._ahead_used.add(seen.predicted_used, int(seen.predicted.sum()))
        self._recent_used.add(seen.recent_used, seen.recent_copied)
        self._fetches_per_step.add(int(seen.fetches.sum()), 1)
        if self._settings.pcie_frac is None:
            self._govern_share()
        if self._settings.foresight_budget is None:
            self._govern_foresight()

    def describe(self) -> dict[str, float]:
        return {
            "pcie_gb_s": 1 / max(self._pcie.value, 1e-6),
            "pool_gb_s": 1 / max(self._pool.value, 1e-6),
            "pcie_idle_us_a_layer": self._idle_ns.value / 1e3,
            "pcie_share": self.share,
            "staging_slots": sum(self.staging.values()),
            "ahead_slots": int(self.ahead.sum()),
            "ahead_copies_used": self._ahead_used.value,
            "recent_miss_slots": int(self.recent.sum()),
            "recent_miss_copies_used": self._recent_used.value,
        }

    def _tries_recent(self, step: int) -> bool:
        return not self.recent.any() and step % (4 * TRIAL_EVERY) < 4

    def _time_copies(self, ns: Integers, nbytes: Integers) -> None:
        if len(ns):
            self._pcie.add(float(ns.sum()), float(nbytes.sum()))
            fast = np.argsort(ns / nbytes)[len(ns) // 4]  # not the fastest of many, as one block times a whole copy
            self._pcie_alone.add(float(ns[fast]), float(nbytes[fast]))

    def _govern_share(self) -> None:
        """Each side takes misses in proportion to its speed. Staging slots that stay unused go to the cache."""
        self.share = self._pool.value / max(self._pool.value + self._pcie.value, 1e-9)
        if self._settings.adapt_swaps:
            wanted = (1.5 * self._fetches_per_step.value + 4) / max(sum(self.max_staging.values()), 1)
            self.staging = {size: min(most, int(np.ceil(most * wanted))) for size, most in self.max_staging.items()}

    def _govern_foresight(self) -> None:
        """A copy is worth the miss that it spares, times its chance of being used. It costs its interference."""
        self.ahead = np.minimum(self.max_ahead, self._prefetches_that_pay())
        # A recent miss competes with swaps for PCIe, and with the cache for its slot.
        pcie = max(self._pcie.value, 1e-6)
        self.recent = self.max_recent * (self._recent_used.value * self._miss_ns(pcie) > 2 * INTERFERENCE * pcie)

    def _prefetches_that_pay(self) -> int:
        """In a layer. The part of one that does not fit into PCIe's idle time also makes the layer wait.

        Where a GPU fetches, that part runs beside the CPU as a fetch does, and prefetches take the place of most swaps.
        So they are judged by PCIe's speed without swaps. Otherwise the swaps that follow a stop would keep them off.
        """
        fetches = bool(self._settings.gpus) and self.share > 0
        pcie = max((self._pcie_alone if fetches else self._pcie).value, 1e-6)
        miss = self._miss_ns(pcie)
        hidden = self._idle_ns.value / (pcie * self._sizes.mean())  # copies a layer
        late = np.clip(np.arange(1, self.max_ahead.max() + 1) - hidden, 0, 1)
        costs = late * (miss if fetches else pcie) + INTERFERENCE * pcie
        return int(np.count_nonzero(self._ahead_used.value * miss > costs))

    def _miss_ns(self, pcie: float) -> float:
        """For each byte."""
        pool = self._pool.value
        return pcie * pool / (pcie + pool) if self.share else pool
