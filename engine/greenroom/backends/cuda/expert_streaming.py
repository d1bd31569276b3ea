"""Brings a prefill's uncached experts to the GPU, through a ring of slots."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from greenroom.backends.cuda.cpu_prefill import CpuShare
from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.prefill_split import PrefillSplit
from greenroom.backends.cuda.transfer import copy_now, to_device, to_host, twin_of
from greenroom.experts import prefill
from greenroom.experts.layout import layer_sizes
from greenroom.experts.slot_memory import Pieces
from greenroom.experts.tier import ExpertTier
from greenroom.models.blocks import Model
from greenroom.planner.cuda_memory import EXACT_ROWS

Integers = NDArray[np.int64]

_LOADS_IN_FLIGHT = 2  # where PCIe and the CPU share a layer, so that its copies outlast the CPU's turn
_RECORDED_ROWS = 2048  # what came before a span's last rows has faded from the cache's counts


class Wave(NamedTuple):
    """Experts that the kernels launched next will find in place."""

    jobs: int  # the address of experts_prefill.cuh's ExpertJob for each
    experts: int  # how many
    tensor_core_pairs: int  # at most. They are those of the experts with more than EXACT_ROWS


class _Load(NamedTuple):
    experts: Integers  # of one layer
    addresses: Integers
    landed: Any


class ExpertStream:
    """A long span asks for nearly every expert. So copies run ahead of the routing, as far as the ring has room, and a
    layer's experts stay for all its chunks. A short one, or any that lacks room for a layer, is a single chunk: it
    waits for each layer's routing, and streams what that asks for in waves."""

    def __init__(self, model: Model, tier: ExpertTier, gpu: Gpu, most_rows: int) -> None:
        """`most_rows` is that of a chunk."""
        self._tier, self._gpu, self._per_layer = tier, gpu, model.experts_per_layer
        # A row for each layer, since the host runs ahead of the GPU.
        self._jobs = gpu.shared((len(model.layers), self._per_layer, 2), np.int64)
        self._jobs_on_gpu = twin_of(gpu, self._jobs[0])
        self._routing = gpu.shared(((most_rows + _RECORDED_ROWS) * (model.experts_used + 3),), np.int32)
        self.cpu_share: CpuShare | None = None
        """While a span leaves some experts to the CPU."""
        self._split = PrefillSplit(int(layer_sizes(model).mean()))
        self._ring: Integers = np.empty(0, np.int64)
        self._free: deque[tuple[int, Any]] = deque()  # each slot with the event after the last kernel that read it
        self._loads: deque[tuple[int, _Load]] = deque()  # by layer, until they are released
        self._unstarted: Integers = np.empty(0, np.int64)  # numbered over all layers
        self._landed: Any = None
        self._rows = self._rows_routed = self._pairs = self._listed = 0
        self._reports: list[NDArray[np.int32]] = []
        self._is_routed: Any = None
        self._prefetch_count = 0.0
        self._copies_ahead = self._warms_cache = False

    def begin(
        self, layer: int, ring: Integers, rows: int, is_short: bool, share: CpuShare | None, warms_cache: bool
    ) -> None:
        """Starts a span of `rows` tokens at this layer, after `drain`. From then on only the stream itself may change
        the cache. `ring` has the addresses of slots that hold any expert."""
        self._rows, self._ring, self._warms_cache, self._prefetch_count = rows, ring, warms_cache, rows / 32
        tier = self._tier
        tier.synchronize()
        uncached = tier.table[layer:] == 0
        most = int(np.count_nonzero(uncached, axis=1).max())
        self._copies_ahead = most == 0 or (most <= len(ring) and not is_short)
        self.cpu_share = share if is_short and not self._copies_ahead else None
        self._free = deque((address, None) for address in self._ring.tolist())
        self._unstarted = np.flatnonzero(uncached & self._copies_ahead) + layer * self._per_layer
        self._rows_routed = 0
        self._copy_ahead()

    def drain(self) -> None:
        """Waits until nothing uses the ring, and forgets what it holds."""
        self._wait_for_gpu()
        self._loads.clear()
        self._landed, self.cpu_share = None, None

    def report(self, routed: torch.Tensor) -> None:
        """Each chunk's (rows, used) experts in turn, before its `waves`."""
        if not self._rows_routed:
            self._reports, self._listed = [], 0
        self._rows_routed, self._pairs = self._rows_routed + len(routed), routed.numel()
        is_recorded = self._records_routing and self._rows - self._rows_routed < _RECORDED_ROWS
        if is_recorded or not self._copies_ahead:
            start = sum(4 * -(-report.size // 4) for report in self._reports)  # in whole quads
            self._reports.append(self._routing[start : start + routed.numel()].reshape(routed.shape))
            self._gpu.launch(to_host((self._reports[-1], routed)))
            self._is_routed = self._gpu.mark()

    def waves(self, layer: int) -> Iterator[Wave]:
        """They cover the chunk's experts, but for those that `cpu_share` computes."""
        yield from self._whole_layer(layer) if self._copies_ahead else self._on_demand(layer)
        if self._rows_routed == self._rows:
            self._rows_routed = 0

    def first_address(self, layer: int) -> int:
        """Of the first expert of the layer's first wave, while that is the current one."""
        return int(self._jobs[layer, 0, 1])

    @property
    def _records_routing(self) -> bool:
        return self._warms_cache and self._tier.adapts

    def _whole_layer(self, layer: int) -> Iterator[Wave]:
        loads = [load for of_layer, load in self._loads if of_layer == layer]
        if not self._listed:
            addresses = self._tier.table[layer].copy()
            for load in loads:
                addresses[load.experts] = load.addresses
            self._await(layer, loads)
            self._list(layer, np.arange(self._per_layer), addresses)
        yield Wave(self._jobs_on_gpu.data_ptr(), self._per_layer, self._pairs)
        if self._rows_routed == self._rows:
            self._record_routing(layer)
            self._release(layer, loads)
            self._copy_ahead()

    def _on_demand(self, layer: int) -> Iterator[Wave]:
        """PCIe takes the missing experts from the one with the most rows on, and the CPU from the other end. The
        pageable ones come last, since PCIe would need them copied to pinned RAM first. Those that are on disk are
        read meanwhile, and cross PCIe after the others."""
        tier, share, split, half = self._tier, self.cpu_share, self._split, len(self._ring) // 2
        self._gpu.synchronize(self._is_routed)
        routing = self._reports[-1].ravel()
        counts, addresses = np.bincount(routing, minlength=self._per_layer), tier.table[layer].copy()
        prefetched = [load for _, load in self._loads]
        for load in prefetched:
            addresses[load.experts] = load.addresses
            count, is_in_time = len(load.experts), self._gpu.has_landed(load.landed)
            self._prefetch_count = 1.25 * count + 1 if is_in_time else 0.7 * count - 0.5
        missing = np.flatnonzero((counts > 0) & (addresses == 0))
        missing, on_disk = prefill.start_reading(tier, layer, missing)
        is_light = counts[missing] <= EXACT_ROWS
        missing = missing[np.lexsort((-counts[missing], is_light & (tier.dispatch.sources[layer, missing] == 0)))]
        heavy = int(np.count_nonzero(~is_light))

        def run(experts: Integers, loads: list[_Load]) -> Iterator[Wave]:
            self._await(layer, loads)
            for load in loads:
                addresses[load.experts] = load.addresses
            if len(experts := experts[counts[experts] > 0]):
                jobs = self._list(layer, experts, addresses[experts])
                yield Wave(jobs, len(experts), int(counts[experts] @ (counts[experts] > EXACT_ROWS)))

        split.begin(len(missing) - heavy, half)
        first, end = min(heavy + split.for_pcie(len(missing) - heavy), half), len(missing)
        waiting: list[_Load] = []  # for a wave
        in_flight: deque[Any] = deque()
        if first:
            waiting.append(self._load(layer, missing[:first]))
            in_flight.append(self._landed)
        yield from run(np.flatnonzero(addresses), prefetched)
        self._record_routing(layer)
        self._release(layer, prefetched)
        place = np.full(self._per_layer, len(missing))
        place[missing] = np.arange(len(missing))
        pairs, starts = np.argsort(place[routing], kind="stable"), np.append(0, np.cumsum(counts[missing])).tolist()
        while first < end or waiting:
            held = sum(len(load.experts) for load in waiting)
            if held >= half or (waiting and first == end):
                yield from run(np.concatenate([load.experts for load in waiting]), waiting)
                self._release(layer, waiting)
                waiting = []
                continue
            while in_flight and self._gpu.has_landed(in_flight[0]):
                in_flight.popleft()
            light = end - max(first, heavy)
            last = end - split.for_cpu(light)
            is_pcie_busy = len(in_flight) >= _LOADS_IN_FLIGHT
            if share and is_pcie_busy and first >= heavy and share.has_room_for(starts[end] - starts[last]):
                taken = pairs[starts[last] : starts[end]]
                share.compute(layer, taken, routing[taken])
                tier.counters.prompt_experts_on_cpu += end - last
                end = last
            else:
                count = min(max(heavy - first, split.for_pcie(light)) if share else end - first, half - held)
                waiting.append(self._load(layer, missing[first : first + count]))
                in_flight.append(self._landed)
                first += count
        if share:
            split.end(end - heavy, len(missing) - end)
        for start in range(0, len(on_disk), half):
            load = self._load(layer, on_disk[start : start + half])
            yield from run(load.experts, [load])
            self._release(layer, [load])
        if layer + 1 < len(tier.table):
            self._prefetch(layer + 1)

    def _prefetch(self, layer: int) -> None:
        """PCIe would be idle until this layer's routing is known. So it takes the likeliest pinned experts: more than
        last time if those arrived before the routing did, and otherwise fewer."""
        tier, first = self._tier, layer * self._per_layer
        absent = np.flatnonzero((tier.table[layer] == 0) & (tier.dispatch.sources[layer] != 0))
        self._prefetch_count += 0.25  # so that a count that has fallen to 0 is tried again
        if count := min(int(self._prefetch_count), len(self._ring) // 2, len(absent)):
            self._load(layer, absent[tier.usage.hottest(first + absent, count)])

    def _copy_ahead(self) -> None:
        """The disk keeps a layer ahead of PCIe."""
        layers, experts = np.divmod(self._unstarted, self._per_layer)
        starts = np.arange(len(layers)) < len(self._free)
        self._unstarted = self._unstarted[~starts]
        for layer in np.unique(layers[starts]).tolist():
            for ahead in layer, layer + 1:
                prefill.start_reading(self._tier, ahead, experts[layers == ahead], ahead > layer)
            self._load(layer, experts[starts & (layers == layer)])

    def _load(self, layer: int, experts: Integers) -> _Load:
        slots = [self._free.popleft() for _ in experts]
        addresses = np.array([address for address, _ in slots], np.int64)
        tier, numbers = self._tier, layer * self._per_layer + experts
        for some in tier.ram.bring(numbers, self._wait_for_gpu) if tier.ram else [np.arange(len(numbers))]:
            pieces = tier.host_copies.pieces(numbers[some], addresses[some])
            tier.host_copies.read_ahead(pieces)
            self._landed = self._gpu.copy_ahead(pieces, slots[some[-1]][1])
            if tier.ram:
                tier.ram.hold(numbers[some], partial(self._gpu.has_landed, self._landed), self._wait_for_gpu)
        tier.counters.prompt_experts_streamed += len(experts)
        self._loads.append((layer, load := _Load(experts, addresses, self._landed)))
        return load

    def _wait_for_gpu(self) -> None:
        if self._landed is not None:
            self._gpu.await_copies(self._landed)
        self._gpu.synchronize()

    def _await(self, layer: int, loads: list[_Load]) -> None:
        if loads:
            self._gpu.await_copies(loads[-1].landed)
        for load in loads:
            numbers = layer * self._per_layer + load.experts
            prefill.check_streamed(self._tier, numbers, load.addresses, self._gpu.synchronize)

    def _list(self, layer: int, experts: Integers, addresses: Integers) -> int:
        """Sends the GPU more of the layer's jobs, and says where they start."""
        part = slice(self._listed, self._listed + len(experts))
        self._jobs[layer, part], self._listed = np.stack([experts, addresses], -1), part.stop
        self._gpu.launch(to_device((self._jobs[layer, part], on_gpu := self._jobs_on_gpu[part])))
        return on_gpu.data_ptr()

    def _release(self, layer: int, loads: list[_Load]) -> None:
        """These are the oldest loads, and their kernels have been launched. The cache keeps what it wants of them."""
        if not loads:
            return
        experts, addresses = (np.concatenate(each) for each in zip(*(load[:2] for load in loads), strict=True))
        if self._records_routing:
            order = experts.argsort()
            numbers = layer * self._per_layer + experts[order]
            prefill.keep(self._tier, numbers, addresses[order], self._rows, self._copy_in_vram)
        released = self._gpu.mark()
        self._free += ((address, released) for address in addresses.tolist())
        for _ in loads:
            self._loads.popleft()

    def _copy_in_vram(self, pieces: Pieces) -> None:
        copy_now(self._gpu, pieces.tolist())

    def _record_routing(self, layer: int) -> None:
        if self._records_routing:
            self._gpu.synchronize(self._is_routed)
            prefill.note_routing(self._tier, np.concatenate(self._reports)[None, -_RECORDED_ROWS:], layer)
