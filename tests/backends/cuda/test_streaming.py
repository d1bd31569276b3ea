"""A batch finds each expert in place, in whatever order its kernels and its copies come to run. No kernel is built."""

from collections import deque
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch

from greenroom.backends.cuda import streaming
from greenroom.backends.cuda.gpu import QUAD
from greenroom.experts.size_class import SizeClass
from tests.support.emulator import EmulatedGpu
from tests.support.feeding import load
from tests.support.tiers import Cancelled, LateCopies, assert_all_is_as_named, assert_slot_holds, tier_for
from tests.support.tiny import write_tiny

LAYERS, EXPERTS, USED, MOST_ROWS = 3, 48, 2, 60
KERNELS, COPIES = range(2)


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
        self.queue(KERNELS, partial(self.copy, launch._cells.reshape(-1, 3)[: launch.grid[1]] * [1, 1, QUAD]))

    def mark(self):
        return self.queued(KERNELS)

    def copy_ahead(self, pieces, after):
        self.queue(COPIES, partial(self.copy, pieces), after or 0)

    def await_copies(self):
        self.queue(KERNELS, lambda: None, self.queued(COPIES))

    def synchronize(self, mark=None):
        self.run(KERNELS, self.mark() if mark is None else mark)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"layers": LAYERS, "experts": EXPERTS, "used": USED, "hidden": 64, "width": 32}
    path = tmp_path_factory.mktemp("streaming") / "mixed.gguf"
    return load(write_tiny(path, "granitemoe", {"blk.1.ffn_up_exps": "Q4_0"}, **sizes))


@pytest.fixture(autouse=True)
def batches_of_24_rows_run_ahead(monkeypatch):
    monkeypatch.setattr(streaming, "_PAIRS_AN_EXPERT", 1)


def read(model, gpu, stream, routed, cancels=lambda: False):
    """`routed` is (layers, rows, used). Each wave's kernel checks the bytes of the experts that it is to compute."""

    def compute(layer, wave):
        for expert in set(wave).intersection(routed[layer].flat):
            assert_slot_holds(model, layer, expert, int(stream.slots[expert]))

    stream.begin(routed.shape[1], warms_cache=True)
    for layer in range(LAYERS):
        gpu.queue(KERNELS, partial(stream.routed[: routed.shape[1]].copy_, torch.tensor(routed[layer])))
        covered = []
        for wave in stream.waves(layer):
            gpu.queue(KERNELS, partial(compute, layer, wave))
            covered += wave
            if cancels():
                raise Cancelled
        assert covered == list(range(EXPERTS))


def read_at_random(model):
    kept = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        chosen = {
            "expert_cache": int(rng.choice([0, 9, 30, 60, 100, 143, 144])),
            "ram_mode": str(rng.choice(["pinned", "pinned", "resident", "mmap"])),
            "adapt_swaps": int(rng.choice([0, 2, 50, 50])),
        }
        gpu = LateGpu(rng)
        tier = tier_for(model, gpu, LateCopies(), adapt_decay=0.6, **chosen)
        stream = streaming.ExpertStream(model, tier, gpu, MOST_ROWS)
        for _ in range(3):
            before = tier.counters.swaps
            with suppress(Cancelled):
                for rows in rng.choice([1, 5, 30, MOST_ROWS], rng.integers(1, 4)):
                    choices = rng.random((LAYERS, rows, rng.choice([6, 20, EXPERTS]))).argsort()[..., :USED]
                    routed = (choices + rng.integers(EXPERTS)) % EXPERTS
                    read(model, gpu, stream, routed, lambda rng=rng: rng.random() < 0.03)
            kept += tier.counters.swaps - before
            stream.end()
            assert_all_is_as_named(model, tier)
    assert kept > 100


def test_no_order_of_the_streams_gives_a_kernel_or_the_cache_other_bytes(model):
    read_at_random(model)


def ignore_releases(monkeypatch):
    copy_ahead = LateGpu.copy_ahead
    monkeypatch.setattr(LateGpu, "copy_ahead", lambda self, pieces, after: copy_ahead(self, pieces, None))


def ignore_copies(monkeypatch):
    monkeypatch.setattr(LateGpu, "await_copies", lambda self: None)


def evict_members_that_have_yet_to_run(monkeypatch):
    may_leave = SizeClass._free_to_leave
    monkeypatch.setattr(SizeClass, "_free_to_leave", lambda self, _: may_leave(self, np.flatnonzero(self.fits)))


@pytest.mark.parametrize("spoil", [ignore_releases, ignore_copies, evict_members_that_have_yet_to_run])
def test_without_each_rule_some_order_does(model, spoil, monkeypatch):
    spoil(monkeypatch)
    with pytest.raises(AssertionError, match="other bytes"):
        read_at_random(model)


def test_a_failure_while_keeping_experts_leaves_the_cache_sound(model, monkeypatch):
    gpu = LateGpu(np.random.default_rng(0))
    tier = tier_for(model, gpu, expert_cache=100, ram_mode="pinned")
    stream = streaming.ExpertStream(model, tier, gpu, MOST_ROWS)
    routed = np.full((LAYERS, MOST_ROWS, USED), [EXPERTS - 2, EXPERTS - 1])

    def fail(gpu, pieces):
        if pieces:
            raise Cancelled

    with monkeypatch.context() as patch, pytest.raises(Cancelled):
        patch.setattr(streaming, "copy_now", fail)
        read(model, gpu, stream, routed)
    for _ in range(2):
        stream.end()
        tier.settle()
        assert_all_is_as_named(model, tier)
        assert tier.table[0, -2:].all()
        read(model, gpu, stream, routed)


def test_a_batch_that_would_overrun_its_buffer_is_refused(model):
    gpu = LateGpu(np.random.default_rng(0))
    with pytest.raises(ValueError, match="more than the 60"):
        streaming.ExpertStream(model, tier_for(model, gpu), gpu, MOST_ROWS).begin(MOST_ROWS + 1, warms_cache=True)
