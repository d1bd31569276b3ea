"""The cache gives VRAM to other programs and takes it back, and no logit changes."""

import subprocess
import sys
import time

import numpy as np
import pytest

from greenroom.backends.cuda import elastic_cache
from greenroom.backends.cuda.driver import CudaGpu
from greenroom.experts.layout import cache_bytes
from greenroom.generation.inputs import embed
from greenroom.hardware.vram_reserve import ELASTIC_RESERVE_BYTES
from greenroom.planner import cuda_memory
from tests.backends.cuda.test_backend import small, some_tokens
from tests.backends.cuda.test_prefill import opened_on
from tests.support.feeding import decode_logits, prefill_logits

PLENTY = 2**40


@pytest.fixture
def model(tmp_path):
    return small(tmp_path, "granitemoe", {"blk.1.ffn_up_exps": "Q4_0"}, layers=3, experts=40, width=32)


@pytest.fixture
def to_scale(monkeypatch):
    """A tiny model's cache is far smaller than the real margins, or than a prefill's buffers."""
    for name, value in {"POLL_S": 0.005, "SLACK_BYTES": 0, "HEADROOM_BYTES": 0, "HEADROOM_S": 0}.items():
        monkeypatch.setattr(elastic_cache, name, value)
    monkeypatch.setattr(cuda_memory, "_chunk_bytes", lambda *_: 1000)


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Budget:
    """Stands for a GPU with `room` for the cache and a prefill's buffers."""

    def __init__(self, gpu):
        self.room, self.held, self.peak = PLENTY, {}, 0
        resize, set_aside = gpu.resize, gpu.set_aside
        gpu.resize = lambda address, size: (resize(address, size), self.note(address, size))[0]
        gpu.set_aside = lambda size: (set_aside(size), self.note("aside", size))
        gpu.spare_vram = lambda: self.room - self.used + ELASTIC_RESERVE_BYTES

    @property
    def used(self):
        return sum(self.held.copy().values())

    def note(self, holder, size):
        self.held[holder] = size
        self.peak = max(self.peak, self.used)

    def follow(self, backend, stage=0):
        tier = backend.stages[stage].tier
        self.held |= {tier._starts[size]: size * each.capacity for size, each in tier.cache.by_size.items()}


@pytest.mark.parametrize(("slots", "ram_mode"), [(90, "pinned"), (90, "resident"), (120, "mmap")])
def test_the_cache_follows_an_injected_budget_with_the_same_logits(new_gpu, model, to_scale, slots, ram_mode):
    tokens, budget, whole = some_tokens(model, 26), Budget(gpu := new_gpu()), cache_bytes(model, slots)
    copies = {} if ram_mode == "mmap" else {"pcie_frac": 0.5, "foresight_slots": 1}

    def run():
        prefilled = prefill_logits(backend, model, tokens, [18])
        return np.vstack([prefilled, decode_logits(backend, model, tokens, rows=2, start=18)]).tobytes()

    with opened_on(gpu, model, expert_cache=slots, ram_mode=ram_mode, prefill=9, verify=True, **copies) as backend:
        budget.follow(backend)
        before = run()
        budget.room = whole // 2
        eventually(lambda: budget.used <= budget.room)  # while idle
        assert 0 < backend.cache_slots <= slots // 2
        budget.peak, on_cpu = 0, backend.counters.cpu_experts
        assert run() == before and budget.peak <= budget.room and backend.counters.cpu_experts > on_cpu
        budget.room = 0  # even so, it keeps what a prompt needs
        eventually(lambda: budget.used < whole // 3)
        assert run() == before
        budget.room = PLENTY
        eventually(lambda: backend.cache_slots == slots)
        assert run() == before and backend.counters.verified_bad == 0


def test_the_cache_shrinks_between_the_layers_of_a_prefill(new_gpu, model, to_scale):
    tokens, budget, slots = some_tokens(model, 27), Budget(gpu := new_gpu()), []

    def squeeze(done):
        slots.append(backend.cache_slots)
        if len(slots) == 1:
            budget.room = budget.used - cache_bytes(model, 60)
            eventually(lambda: backend.stages[0].elastic.is_due)

    with opened_on(gpu, model, expert_cache=90, ram_mode="pinned", prefill=9) as backend:
        budget.follow(backend)
        before = prefill_logits(backend, model, tokens, [27])
        squeezed = backend.prefill(embed(model, tokens, 0, 27), squeeze)() * np.float32(model.logit_scale)
    assert squeezed.tobytes() == before.tobytes() and slots[0] == 90 and slots[1] <= 30


@pytest.mark.parametrize("is_readable", [False, True])
def test_a_prefill_borrows_from_the_cache_and_keeps_to_the_plan(new_gpu, model, to_scale, is_readable):
    """Without a budget the plan is the limit, and with `--vram-limit` it is although the GPU has more."""
    budget = Budget(gpu := new_gpu())
    if not is_readable:
        gpu.spare_vram = lambda: None
    with opened_on(gpu, model, expert_cache=90, ram_mode="pinned", vram_limit=0.25 if is_readable else None) as backend:
        budget.follow(backend)
        backend.prefill(embed(model, some_tokens(model, 9), 0, 9))
        assert backend.cache_slots < 90 and budget.peak <= cache_bytes(model, 90)
        backend.end_prefill()
        assert backend.cache_slots == 90


HOG = """
import sys, torch
held = []
for line in sys.stdin:
    held.append(torch.empty(torch.cuda.mem_get_info()[0] - int(line), dtype=torch.uint8, device="cuda"))
    print(flush=True)
"""


@pytest.mark.gpu
def test_a_competing_process_gets_vram_and_gives_it_back(tmp_path):
    model = small(tmp_path, "granitemoe", "F32", layers=3, experts=40, hidden=1024, width=1024)
    tokens, gpu = some_tokens(model, 26), CudaGpu()

    def run():
        return np.vstack(
            [prefill_logits(backend, model, tokens, [18]), decode_logits(backend, model, tokens, start=18)]
        )

    with opened_on(gpu, model, expert_cache=110, ram_mode="resident") as backend:
        before = run()
        with subprocess.Popen([sys.executable, "-c", HOG], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hog:
            hog.stdin.write(b"%d\n" % (128 * 2**20))
            hog.stdin.flush()
            assert hog.stdout.readline() == b"\n"
            began = time.monotonic()
            while backend.cache_slots > 70:  # while it is busy
                decode_logits(backend, model, tokens[:8])
                assert time.monotonic() < began + 30
            print(f"It shrank to {backend.cache_slots} slots in {time.monotonic() - began:.2f} s")
            with backend.stages[0].elastic.working():  # an idle cache's thread drops the slots before their VRAM
                assert gpu.spare_vram() > ELASTIC_RESERVE_BYTES
            assert run().tobytes() == before.tobytes()
        eventually(lambda: backend.cache_slots == 110)
        assert run().tobytes() == before.tobytes()
