"""A prefill finds each expert in place, in whatever order its kernels and copies run. No kernel is built."""

import ctypes
from collections import Counter, deque
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch

from greenroom.backends.cuda import expert_streaming
from greenroom.backends.cuda.gpu import QUAD
from greenroom.experts import prefill
from greenroom.experts.layout import layer_sizes
from greenroom.experts.ram_cache import RamCache
from greenroom.experts.size_class import SizeClass
from greenroom.planner.cuda_memory import EXACT_ROWS
from tests.experts.test_disk import room_for
from tests.support.emulator import EmulatedGpu
from tests.support.feeding import load
from tests.support.tiers import Cancelled, LateCopies, assert_all_is_as_named, assert_slot_holds, resize, tier_for
from tests.support.tiny import write_tiny

LAYERS, EXPERTS, USED, MOST_ROWS = 3, 48, 2, 60
KERNELS, COPIES = range(2)
TURN_US = 200  # of Python, to start a load or the CPU


class LateGpu(EmulatedGpu):
    """Its two streams get on by chance, and otherwise only as far as something waits for them."""

    def __init__(self, rng):
        super().__init__(None)
        self.rng, self.queues, self.done = rng, (deque(), deque()), [0, 0]

    def queue(self, stream, work, after=0):
        self.queues[stream].append((work, after))
        if self.rng.random() < 0.3:
            other = self.rng.integers(2)
            self.run(other, min(self.queued(other), self.done[other] + self.rng.integers(6)))

    def queued(self, stream):
        return self.done[stream] + len(self.queues[stream])

    def run(self, stream, count):
        while self.done[stream] < count:
            work, after = self.queues[stream].popleft()
            self.run(1 - stream, after)
            self.done[stream] += 1
            work()

    def launch(self, launch):
        assert launch.kernel.name == "copy_pieces"
        self.queue(KERNELS, partial(self.copy, np.reshape(launch.cells, (-1, 3))[: launch.grid[1]] * [1, 1, QUAD]))

    def mark(self):
        return self.queued(KERNELS)

    def copy_ahead(self, pieces, after):
        self.queue(COPIES, partial(self.copy, pieces), after or 0)
        return self.queued(COPIES)

    def await_copies(self, landed):
        self.queue(KERNELS, lambda: None, landed)

    def has_landed(self, event):
        return event <= self.done[COPIES]

    def synchronize(self, mark=None):
        self.run(KERNELS, self.mark() if mark is None else mark)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"layers": LAYERS, "experts": EXPERTS, "used": USED, "hidden": 64, "width": 32}
    path = tmp_path_factory.mktemp("streaming") / "mixed.gguf"
    return load(write_tiny(path, "granitemoe", {"blk.1.ffn_up_exps": "Q4_0"}, **sizes))


class NotingShare:
    """Computes nothing."""

    def __init__(self):
        self.pairs = []

    def has_room_for(self, pairs):
        return len(self.pairs) + pairs <= 40

    def compute(self, layer, pairs, experts):
        self.pairs += zip(pairs.tolist(), experts.tolist(), strict=True)


def run_span(model, gpu, stream, routed, slots=16, is_short=False, between_layers=lambda layer: None):
    """`routed` is (chunks, layers, rows, used). Each wave's kernel checks the bytes of the experts that it is to
    compute, and every pair must go to exactly one wave or to the CPU."""

    def compute(layer, wave, routing, done):
        jobs = np.frombuffer(ctypes.string_at(wave.jobs, 16 * wave.experts), np.int64).reshape(-1, 2).tolist()
        for expert, slot in jobs:
            if pairs := np.flatnonzero(routing == expert).tolist():
                assert_slot_holds(model, layer, expert, slot)
                assert len(pairs) <= EXACT_ROWS or wave.tensor_core_pairs
                done += pairs

    size, share, covered = int(layer_sizes(model).max()), NotingShare(), []
    stream.drain()
    span = gpu.allocate(slots * size) + size * np.arange(slots), routed[:, 0, :, 0].size, is_short, share, True
    stream.begin(0, *span)
    for layer in range(len(model.layers)):
        for routing in routed[:, layer]:
            gpu.held.append(on_gpu := torch.zeros(routing.size + 4, dtype=torch.int32))
            gpu.queue(KERNELS, partial(on_gpu[: routing.size].copy_, torch.tensor(routing.ravel())))
            stream.report(on_gpu[: routing.size].view(routing.shape))
            covered.append(done := [])
            share.pairs = []
            for wave in stream.waves(layer):
                gpu.queue(KERNELS, partial(compute, layer, wave, routing, done))
            for pair, expert in share.pairs:
                assert routing.flat[pair] == expert and np.count_nonzero(routing == expert) <= EXACT_ROWS
                done.append(pair)
        if between_layers(layer + 1):
            stream.begin(layer + 1, *span)
    gpu.synchronize()
    assert all(sorted(done) == list(range(routed[0, 0].size)) for done in covered)


def end(stream, tier):
    stream.drain()
    tier.synchronize()
    resize(tier, 1)
    prefill.end_prefill(tier)


def prefill_at_random(model):
    totals = Counter()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        chosen = {
            "expert_cache": int(rng.choice([0, 9, 30, 60, 100, 143, 144])),
            "ram_mode": str(rng.choice(["pinned", "pinned", "resident", "mmap", "disk", "disk"])),
            "ram_cache": room_for(model, int(rng.choice([0, 20, 70]))),
            "adapt_swaps": int(rng.choice([0, 2, 50, 50])),
        }
        gpu = LateGpu(rng)
        tier = tier_for(model, gpu, LateCopies(), adapt_decay=0.6, **chosen)
        stream = expert_streaming.ExpertStream(model, tier, gpu, MOST_ROWS)

        def between_layers(layer, rng=rng, stream=stream, tier=tier):
            if (chance := rng.random()) < 0.05:
                raise Cancelled
            if is_resized := chance < 0.15 and layer < LAYERS:
                stream.drain()
                resize(tier, rng.random())
            return is_resized

        for _ in range(3):
            before = tier.counters.swaps
            with suppress(Cancelled):
                for rows in rng.choice([1, 5, 30, MOST_ROWS], rng.integers(1, 4)):
                    slots, is_short = int(rng.choice([16, 25, EXPERTS, 70, 2 * EXPERTS])), rng.random() < 0.4
                    chunks = 1 if is_short or slots < EXPERTS else rng.integers(1, 4)
                    choices = rng.random((chunks, LAYERS, rows, rng.choice([6, 20, EXPERTS]))).argsort()[..., :USED]
                    routed = (choices + rng.integers(EXPERTS)) % EXPERTS
                    run_span(model, gpu, stream, routed, slots, is_short, between_layers)
            totals["kept"] += tier.counters.swaps - before
            end(stream, tier)
            assert_all_is_as_named(model, tier)
        totals["read"] += tier.counters.disk_reads
        totals["on the CPU"] += tier.counters.prompt_experts_on_cpu
    assert min(totals["kept"], totals["on the CPU"], totals["read"]) > 100


def test_a_span_streams_each_uncached_expert_once_for_all_its_chunks(model):
    gpu = LateGpu(np.random.default_rng(0))
    tier = tier_for(model, gpu, expert_cache=30, ram_mode="pinned", adapt_swaps=0)
    routed = np.random.default_rng(0).random((4, LAYERS, MOST_ROWS, EXPERTS)).argsort()[..., :USED]
    run_span(model, gpu, expert_streaming.ExpertStream(model, tier, gpu, MOST_ROWS), routed, slots=EXPERTS)
    assert tier.counters.prompt_experts_streamed == model.expert_count - 30


class TimedGpu(LateGpu):
    """Its clock runs only for the host's turns, and an expert takes `copy_us` to cross. It is the CPU's share too."""

    def __init__(self, copy_us, compute_us):
        super().__init__(np.random.default_rng(0))
        self.copy_us, self.compute_us, self.now, self.lands = copy_us, compute_us, 0, [0]

    def copy_ahead(self, pieces, after):
        self.now += TURN_US
        self.lands.append(max(self.lands[-1], self.now) + len(pieces) * self.copy_us)
        return super().copy_ahead(pieces, after)

    def has_landed(self, event):
        return self.lands[event] <= self.now

    def has_room_for(self, pairs):
        return True

    def compute(self, layer, pairs, experts):
        self.now += TURN_US + len(set(experts.tolist())) * self.compute_us


@pytest.fixture
def last_layer_us(tmp_path, monkeypatch):
    """Of a prompt whose layers each miss so many experts with one row, and `heavy` ones with too many for the CPU."""
    layers, experts, sizes = 12, 320, {"used": 1, "hidden": 32, "width": 32, "heads": 1, "kv_heads": 1}
    model = load(write_tiny(tmp_path / "wide.gguf", "granitemoe", layers=layers, experts=experts, **sizes))
    size = int(layer_sizes(model).max())
    monkeypatch.setattr(expert_streaming.ExpertStream, "_prefetch", lambda self, layer: None)

    def run(gpu, missing, slots=experts):
        stream = expert_streaming.ExpertStream(
            model, tier_for(model, gpu, ram_mode="pinned", expert_cache=0), gpu, 4096
        )
        ring = gpu.allocate(slots * size) + size * np.arange(slots)
        for layer, (light, heavy) in enumerate(missing):
            rows = [*range(light), *list(range(light, light + heavy)) * (EXACT_ROWS + 1)]
            began = gpu.now
            stream.drain()
            stream.begin(layer, ring, len(rows), True, gpu, False)
            gpu.held.append(routed := torch.tensor([*rows, 0, 0, 0], dtype=torch.int32))  # it is read in quads
            stream.report(routed[: len(rows), None])
            list(stream.waves(layer))
            gpu.now = max(gpu.now, gpu.lands[-1])  # the next layer's routing waits for this one's copies
        return gpu.now - began

    return run


@pytest.mark.parametrize(("copy_us", "compute_us"), [(60, 60), (240, 50), (30, 300)])
def test_pcie_and_the_cpu_learn_to_end_a_layer_together_in_few_turns(last_layer_us, copy_us, compute_us):
    least_us = 320 / (1 / copy_us + 1 / compute_us)
    assert least_us < last_layer_us(TimedGpu(copy_us, compute_us), [(320, 0)] * 12) < 1.35 * least_us


def test_the_cpus_turns_are_no_longer_than_a_small_ring_keeps_pcie_busy(last_layer_us):
    assert last_layer_us(TimedGpu(200, 400), [(320, 0)] * 12, slots=16) < 1.35 * 320 / (1 / 200 + 1 / 400)


def test_a_few_experts_cross_at_once_and_a_slow_link_leaves_most_of_more_to_the_cpu(last_layer_us):
    assert last_layer_us(TimedGpu(30, 300), [(4, 0)] * 12) == TURN_US + 4 * 30
    assert last_layer_us(TimedGpu(2000, 400), [(12, 0)] * 12) < 12 * 2000 / 2


def test_layers_in_which_the_cpu_took_all_that_it_could_do_not_starve_pcies_next_turns(last_layer_us):
    assert last_layer_us(TimedGpu(60, 60), [(60, 200)] * 11 + [(100, 0)]) < 100 * TURN_US / 2


def test_no_order_of_the_streams_gives_a_kernel_or_the_cache_other_bytes(model):
    prefill_at_random(model)


def ignore_releases(monkeypatch):
    copy_ahead = LateGpu.copy_ahead
    monkeypatch.setattr(LateGpu, "copy_ahead", lambda self, pieces, after: copy_ahead(self, pieces, None))


def ignore_copies(monkeypatch):
    monkeypatch.setattr(LateGpu, "await_copies", lambda self, landed: None)


def evict_members_that_have_yet_to_run(monkeypatch):
    may_leave = SizeClass._free_to_leave
    monkeypatch.setattr(SizeClass, "_free_to_leave", lambda self, _: may_leave(self, np.flatnonzero(self.fits)))


def read_into_the_sources_of_copies(monkeypatch):
    monkeypatch.setattr(RamCache, "hold", lambda *_: None)


@pytest.mark.parametrize(
    "spoil", [ignore_releases, ignore_copies, evict_members_that_have_yet_to_run, read_into_the_sources_of_copies]
)
def test_without_each_rule_some_order_does(model, spoil, monkeypatch):
    spoil(monkeypatch)
    with pytest.raises(AssertionError, match="other bytes"):
        prefill_at_random(model)


def test_a_failure_while_keeping_experts_leaves_the_cache_sound(model, monkeypatch):
    gpu = LateGpu(np.random.default_rng(0))
    tier = tier_for(model, gpu, expert_cache=100, ram_mode="pinned")
    stream = expert_streaming.ExpertStream(model, tier, gpu, MOST_ROWS)
    routed = np.full((1, LAYERS, MOST_ROWS, USED), [EXPERTS - 2, EXPERTS - 1])

    def fail(gpu, pieces):
        if pieces:
            raise Cancelled

    with monkeypatch.context() as patch, pytest.raises(Cancelled):
        patch.setattr(expert_streaming, "copy_now", fail)
        run_span(model, gpu, stream, routed)
    for _ in range(2):
        end(stream, tier)
        tier.synchronize()
        assert_all_is_as_named(model, tier)
        assert tier.table[0, -2:].all()
        run_span(model, gpu, stream, routed)


@pytest.mark.parametrize("slots", [EXPERTS, 70, 2 * EXPERTS])
def test_a_span_reads_each_expert_from_disk_once_and_ahead_of_its_layer(tmp_path, slots):
    layers, held, sizes = 12, 200, {"experts": EXPERTS, "used": USED, "hidden": 32, "width": 32}
    model = load(write_tiny(tmp_path / "deep.gguf", "granitemoe", layers=layers, heads=1, kv_heads=1, **sizes))
    gpu = LateGpu(np.random.default_rng(0))
    tier = tier_for(model, gpu, expert_cache=30, ram_mode="disk", ram_cache=room_for(model, held))
    disk, sources, queued = tier.host_copies.disk, [], []
    start = disk.start
    disk.start = lambda pieces, targets: sources.extend(pieces[:, 1].tolist()) or start(pieces, targets)
    routed = np.random.default_rng(0).random((2, layers, MOST_ROWS, EXPERTS)).argsort()[..., :USED]
    stream = expert_streaming.ExpertStream(model, tier, gpu, MOST_ROWS)
    run_span(model, gpu, stream, routed, slots, between_layers=lambda _: queued.append(len(tier.ram._reads)))
    assert len(set(sources)) == len(sources) and all(queued[: layers - 4])
    # Room for the first reads is taken from the last layers.
    assert tier.counters.disk_reads <= model.expert_count - 30 - held + 3 * EXPERTS
