"""Estimates a decode step, which is bound by memory bandwidth and by its chain of small kernels.

At equal settings, no more memory or bandwidth may lengthen a step here: the planner's promise that a better PC is never
slower rests on that. So where copies hide behind other work, they hide behind a share of the step's own time.
"""

from dataclasses import dataclass

import numpy as np

from greenroom.experts.layout import ahead_slots, layers_by_size
from greenroom.models.blocks import Model
from greenroom.planner import cuda_memory, rates, token_work
from greenroom.planner.hit_rates import Numbers, hit_rate, hit_rate_at, lookups
from greenroom.planner.memory import dense_bytes, expert_bytes
from greenroom.planner.placement import Part, Placement
from greenroom.settings import MAX_STEP_ROWS

# Fitted to the stand-ins on an H200 and on the acted PCs.
KERNEL_SECONDS = 3e-6  # what each takes beyond its weights
PDL_KERNEL_SECONDS = 2e-6  # the same with programmatic dependent launch, from compute capability 9 on
ROW_LAYER_SECONDS = 10e-6  # what each further row adds to a layer's kernels
GPU_STEP_SECONDS = 0.15e-3  # the host's work between two CUDA graphs
DRAFT_SECONDS = 0.3e-3  # and what a draft token adds, which it must wait for and embed
TIER_SECONDS = 0.4e-3  # and the expert tier's, if every layer has misses
SIZE_CLASS_SECONDS = 0.2e-3  # and its round of swaps for each size of expert
MISS_SECONDS = 8e-6  # what a layer with misses waits beyond their bytes: the doorbell, and waking the CPU threads
PREFETCH_USED = 0.83  # the share of the prefetches that are used
# Two counts of a layer's misses, and then for each the share of them that prefetches spare at most.
PREFETCH_FORESEEN = (0.5, 1), (0.65, 0.42)
PREFETCH_LAYER_SECONDS = 8e-6  # the next layer's router, and the CUDA graph's second branch
UNSHARED_MISSES = 1.3  # of a layer's, those for which PCIe's and the CPU's speeds do not add up
BESIDE_FETCHES = 0.25  # the share of a layer's time for experts that passes while others are fetched
COPIES_BESIDE_CPU = 0.6  # the share of the swaps and prefetches that read RAM while the CPU threads do
PAGEABLE_PASSES = 0.5  # through RAM, of a miss that is not pinned, that the rest of a step does not hide
DISK_FORESEEN = 0.3  # the share of the disk's time that the look-ahead starts early enough to hide
DISK_IDLE_SHARE = 0.2  # of the rest of a step, in which no read can be under way: the head, and the first layer

STOPPED_SHARE = 0.25
"""Where nothing is fetched, the share of the steps in which the governor is taken to have stopped the prefetches. They
barely pay there, and the swaps that made room for them stay few. It is a margin: with fast CPU threads it stopped them
in nearly every run, and a plan with only swaps was up to 4% faster."""

WINDOWS_LAUNCH_SECONDS = 0.35e-3  # what others report for the launch of a CUDA graph on Windows
CPU_LAYER_SECONDS = 100e-6  # a layer's calls from Python

SLOW_GB_S, FAST_GB_S = 8, 25
PAGEABLE_GB_S = 12  # one thread first copies a pageable expert to pinned RAM
COPY_SHARE = 0.5
"""The share of a fast step that swaps have PCIe for beside fetches and prefetches, or from a mapped file."""
SOLE_COPY_SHARE = 0.8
"""The same where they have PCIe to themselves. Copies of an expert's size reach about 0.9 of its speed."""
EARNED_SHARE = 0.5
"""Of `--adapt-swaps`, what steps that fetch use at most: there an expert is copied only after several uses."""

# As published for Qwen3.8-Flash-Next, a verify step with three draft tokens yields 2.4 to 3.2 tokens.
ACCEPTANCE = 0.8  # of the draft tokens that get a row, which are the likelier ones
MAX_DRAFT_TOKENS, TYPICAL_DRAFT_TOKENS = 4, 2


def draft_counts(placed: Placement) -> range:
    """How many draft tokens of the MTP layer a step may have."""
    return range(min(1 + MAX_DRAFT_TOKENS, placed.settings.spec or MAX_STEP_ROWS) if placed.model.mtp else 1)


def tokens_per_step(drafts: int) -> float:
    return sum(ACCEPTANCE**row for row in range(1 + drafts))


def routed_bytes(model: Model, rows: int = 1) -> float:
    return _expert_size(model) * lookups(model, rows)


def _expert_size(model: Model) -> float:
    return expert_bytes(model) / model.expert_count


def step_s(placed: Placement, disk_bytes: int, rows: int, drafts: int = 0) -> float:
    """Over all the devices, which take turns. `drafts` of its `rows` come from the MTP layer.

    `disk_bytes` of the weights have no room in RAM.
    """
    return sum(step.seconds_as_set() for step in steps(placed, disk_bytes, rows, drafts))


def steps(placed: Placement, disk_bytes: int, rows: int, drafts: int) -> list["Step"]:
    """One for each part."""
    model, disk, unheld = placed.model, placed.disk, placed.unheld_bytes
    paged, experts, layers = placed.paged_bytes(disk_bytes), expert_bytes(model), len(model.routed_layers)

    def reading_s(absent: int, gb_s: float) -> float:
        """VRAM and RAM keep the experts most in demand. A layer's reads are made together."""
        hits = hit_rate(model, model.expert_count * max(0, 1 - absent / experts))
        layers_with_reads: float = layers * (1 - hits ** (lookups(model, rows) / layers))
        return layers_with_reads * disk.latency_us / 1e6 + routed_bytes(model, rows) * (1 - hits) / (gb_s * 1e9)

    paged_dense = max(0, paged - placed.mapped_bytes)  # the page cache keeps them before any expert
    paging_s = reading_s(paged - paged_dense, rates.paging_gb_s(disk)) + paged_dense / (rates.paging_gb_s(disk) * 1e9)
    direct_s = reading_s(unheld, disk.read_gb_s)
    pinned, shares = placed.fetchable_share, [len(part.model.routed_layers) / layers for part in placed.parts]
    return [
        Step(part, rows, drafts, pinned * (part.settings.ram_mode != "mmap"), direct_s * share, paging_s * share)
        for part, share in zip(placed.parts, shares, strict=True)
    ]


@dataclass(frozen=True)
class Step:
    """One device's part of a decode step."""

    part: Part
    rows: int
    drafts: int
    pinned: float  # the share of its misses that it can fetch
    direct_s: float  # the disk's time for its misses in RAM mode disk
    paging_s: float  # and for page faults

    @property
    def looks_ahead(self) -> bool:
        return self.part.settings.foresight_ahead == "on" and not self.part.model.repeats

    @property
    def can_prefetch(self) -> bool:
        return self.part.settings.device == "cuda" and self.part.settings.ram_mode != "mmap" and self.looks_ahead

    def seconds_as_set(self) -> float:
        """The governor backs off from prefetches that do not pay."""
        model, settings = self.part.model, self.part.settings
        ahead = np.arange(1 + ahead_slots(settings.foresight_slots) * self.can_prefetch)
        swaps = settings.adapt_swaps / settings.adapt_every
        if not 0 < settings.expert_cache < model.expert_count or model.is_dense:
            swaps = 0
        waits = settings.adapt_lag not in (1, "nowait")
        seconds = float(np.min(self.seconds(swaps, ahead, waits)[0]))
        if settings.adapt_lag == 1:  # the next step waits for every copy
            hits = hit_rate_at(model, settings.expert_cache, swaps, self.rows)
            seconds += min(swaps, min(hits, 1 - hits) * lookups(model, self.rows)) * self._swap_s()
        return seconds

    def seconds(self, swaps: Numbers, ahead: Numbers, waits: bool = True) -> tuple[Numbers, Numbers]:
        """With so many swaps a step and prefetches a layer. Also the prefetches that PCIe has idle time for."""
        settings, fixed_s, busy_s = self.part.settings, self._fixed_s(), np.inf
        share = settings.pcie_frac if settings.device == "cuda" else 0
        for fetches in (False, True) if share is None else (share > 0,):  # a governed share may fall to 0
            each_s, room = self._busy_s(fixed_s, swaps, ahead, waits, fetches)
            if not fetches and np.any(ahead):
                stopped_s, _ = self._busy_s(fixed_s, swaps, 0, waits, False)
                each_s = each_s + STOPPED_SHARE * np.maximum(stopped_s - each_s, 0)
            busy_s = np.minimum(busy_s, each_s)
        exposed_s = self.direct_s * (1 - DISK_FORESEEN * self.looks_ahead)
        return np.maximum(busy_s + exposed_s, self.direct_s + DISK_IDLE_SHARE * busy_s) + self.paging_s, room

    def _busy_s(
        self, fixed_s: Numbers, swaps: Numbers, ahead: Numbers, waits: bool, fetches: bool
    ) -> tuple[Numbers, Numbers]:
        """As `seconds`, but without the disk."""
        model, settings = self.part.model, self.part.settings
        layer_bytes = expert_bytes(model) / model.experts_per_layer
        if settings.device == "cuda":
            fixed_s = fixed_s + (ahead > 0) * len(model.routed_layers) * PREFETCH_LAYER_SECONDS
        prefetch_s = layer_bytes / (self.part.pcie_gb_s * 1e9)
        # Verify steps vary in length, so copies must fit into one of the typical length.
        typical = lookups(model, 1 + TYPICAL_DRAFT_TOKENS) / lookups(model, self.rows) if self.drafts else 1
        copies = swaps * (EARNED_SHARE if fetches else 1)
        experts_s, unfetched_s = self._experts_s(copies, ahead * layer_bytes, fetches)
        swaps_s = copies * self._swap_s() * waits
        is_alone = (ahead == 0) & (settings.ram_mode != "mmap" and not fetches)
        needed_s = swaps_s / np.where(is_alone, SOLE_COPY_SHARE, COPY_SHARE)
        # Swaps should land within a step that has half the usual misses, or some steps wait for them.
        late_s = np.minimum(np.maximum(needed_s - fixed_s - typical * experts_s / 2, 0), swaps_s)
        idle_s = fixed_s + min(typical, 1) * unfetched_s
        # Without fetches, every expert that joins the cache is a swap, and shares that time with the prefetches.
        late_s = np.maximum(late_s, ahead * prefetch_s + (0 if fetches else ahead > 0) * swaps_s - idle_s)
        return fixed_s + experts_s + late_s, idle_s / max(prefetch_s, 1e-9)

    def _experts_s(self, swaps: Numbers, prefetched: Numbers, fetches: bool) -> tuple[Numbers, Numbers]:
        """The experts' time, and how much of it PCIe is idle. Cached ones run while misses are served."""
        part, model, share = self.part, self.part.model, self.part.settings.pcie_frac
        layers, routed, size = len(model.routed_layers), routed_bytes(model, self.rows), _expert_size(model)
        if part.settings.device == "cpu":
            return routed / self._cpu_rate(self.rows * routed_bytes(model) / routed) + 0 * prefetched, 0.0
        pool = self._cpu_rate(self.rows if model.is_dense else 1)
        ram, pcie = part.hardware.ram_gb_s * 1e9, part.pcie_gb_s * 1e9
        fetching = fetches * min(1, part.pcie_gb_s / FAST_GB_S)
        hits = hit_rate_at(model, part.settings.expert_cache, swaps, self.rows, fetching)
        each, missed = lookups(model, self.rows) / layers, routed * (1 - hits)
        gpu_s = rates.product_s(part.gpu, routed, token_work.weights(model).routed * routed / routed_bytes(model))
        tier_s = (TIER_SECONDS + SIZE_CLASS_SECONDS * len(layers_by_size(model))) * rates.host_slowdown(part.hardware)
        waits_s = (1 - hits**each) * (layers * MISS_SECONDS + tier_s)
        if model.is_dense:  # its layers take turns
            return hits * gpu_s + max(missed / pool, (1 - hits) * gpu_s) + waits_s, 0.0
        if part.settings.ram_mode != "mmap":  # a pageable miss joins the cache by further passes through RAM
            waits_s = waits_s + PAGEABLE_PASSES * (1 - self.pinned) * missed / ram
        swapped = np.minimum(swaps * size, missed)
        foreseen = np.interp(each * (1 - hits), *PREFETCH_FORESEEN)
        spared = np.minimum(PREFETCH_USED * prefetched, missed * foreseen * self.pinned)
        missed = missed - spared
        with_misses = 1 - (1 - missed / routed) ** each  # of the layers
        if not fetches:  # the CPU shares RAM with the copies
            cpu_s = np.maximum(missed / pool, (missed + COPIES_BESIDE_CPU * (swapped + spared)) / ram)
            experts_s = np.maximum(gpu_s, cpu_s + (1 - with_misses) * gpu_s) + waits_s
            return experts_s, experts_s
        # PCIe and the CPU share whole experts, so they seldom start and end together.
        both = min(ram, pcie + pool if share is None else 1 / max(share / pcie, (1 - share) / pool))
        first = np.minimum(UNSHARED_MISSES * with_misses * layers * size, missed)
        misses_s = first / min(max(pcie, pool), both) + (missed - first) / both
        experts_s = np.maximum(gpu_s, misses_s + (1 - with_misses * BESIDE_FETCHES) * gpu_s)
        return experts_s + waits_s, experts_s - misses_s

    def _fixed_s(self) -> float:
        """All but the routed experts."""
        part, model = self.part, self.part.model
        layers, drafts = len(model.routed_layers), self.drafts if model.mtp else 0
        head = model.head.nbytes * model.has_head
        body = (dense_bytes(model) - model.expert_bias_bytes - head) * token_work.passes(model)
        # Each draft token is a pass of its own, through one layer and the head.
        scored = min(model.vocab, cuda_memory.MTP_VOCAB) if part.settings.device == "cuda" else model.vocab
        draft = (body + expert_bytes(model) * model.is_dense) / layers + scored * model.head.row_bytes
        dense = head + body + drafts * draft
        if part.settings.device == "cpu":
            layer_s = CPU_LAYER_SECONDS * rates.python_slowdown(part.hardware, rates.ZEN_5)
            return dense / self._cpu_rate(self.rows) + (layers + drafts) * layer_s
        slowdown = rates.host_slowdown(part.hardware)
        host_s = slowdown * GPU_STEP_SECONDS + (WINDOWS_LAUNCH_SECONDS if part.hardware.os == "windows" else 0)
        generation = (part.gpu.compute_capability or "").partition(".")[0]
        kernel_s = PDL_KERNEL_SECONDS if generation.isdecimal() and float(generation) >= 9 else KERNEL_SECONDS
        kernels_s = token_work.kernels(model) * (1 + drafts / layers) * kernel_s
        weights = token_work.weights(model).dense + model.vocab * model.hidden * model.has_head
        products_s = rates.product_s(part.gpu, dense, weights * dense / (head + body))
        between_s = (1 + drafts) * host_s + drafts * slowdown * DRAFT_SECONDS
        return products_s + kernels_s + layers * (self.rows - 1) * ROW_LAYER_SECONDS + between_s

    def _swap_s(self) -> float:
        """The copy time of one swap, on average."""
        model, settings, pcie = self.part.model, self.part.settings, self.part.pcie_gb_s
        pinned = self.pinned if settings.device == "cuda" else 1
        return _expert_size(model) * (pinned / pcie + (1 - pinned) / min(pcie, PAGEABLE_GB_S)) / 1e9

    def _cpu_rate(self, rows: float) -> float:
        """With so many rows for each matrix."""
        if self.part.settings.backend == "reference":
            return rates.REFERENCE_GB_S * 1e9
        return rates.pool_gb_s(self.part, rows) * 1e9
