"""More of anything must not make a PC worse off."""

import random
from dataclasses import replace

import pytest

from greenroom.hardware.description import Disk, Gpu, Hardware
from greenroom.hub.catalogue import ENTRIES, STARTER
from greenroom.planner.memory import GIB
from greenroom.planner.recommend import offered_entries
from greenroom.planner.search import plan
from tests.planner.test_long_context_and_mtp import FLASH_NEXT, with_mtp_layer

MODELS = [*(entry.outline() for entry in ENTRIES), *[with_mtp_layer(FLASH_NEXT)] * 3]
OF_A_GPU = "vram", "vram_gb_s", "pcie_gb_s"
UPGRADES = *OF_A_GPU, "ram", "ram_gb_s", "cpu", "disk", "second_gpu"


def random_gpu(draw):
    vram = int(draw.choice([2, 4, 6, 8, 8, 12, 16, 24, 32]) * draw.uniform(0.9, 1) * GIB)
    pcie, vram_gb_s = draw.choice([3, 6.2, 7.5, 7.9, 12.5, 25, 50]), draw.uniform(200, 1000)
    return Gpu("GPU", vram, vram - GIB // 2, pcie, True, vram_gb_s, has_vram_budget=draw.random() < 0.8)


def random_pc(draw, gpus):
    ram, cores, system = draw.choice([8, 16, 16, 32, 32, 48, 64, 96]) * GIB, draw.choice([4, 8, 16]), draw.random()
    free, disk = int(ram * draw.uniform(0.5, 0.9)), Disk(draw.choice([0.1, 0.5, 2, 3.5, 7]), draw.uniform(50, 500))
    pc = Hardware("linux", tuple(random_gpu(draw) for _ in range(gpus)), ram, free, draw.uniform(20, 80), cores, cores)
    pc = replace(pc, disk=disk)
    return pc if system < 0.5 else replace(pc, os="windows", commit_free_bytes=free + draw.choice([2, 8, 32]) * GIB)


def with_more(draw, pc, what, factor):
    if what == "ram":
        more = int(pc.ram_free_bytes * (factor - 1))
        sizes = "ram_total_bytes", "ram_free_bytes", "commit_free_bytes"
        return replace(pc, **{name: size + more for name in sizes if (size := getattr(pc, name))})
    if what == "ram_gb_s":
        return replace(pc, ram_gb_s=pc.ram_gb_s * factor)
    if what == "cpu":
        return replace(pc, python_us=pc.python_us / factor, thread_gb_s=pc.thread_gb_s * factor)
    if what == "disk":
        return replace(pc, disk=replace(pc.disk, read_gb_s=pc.disk.read_gb_s * factor))
    if what == "second_gpu":
        return replace(pc, gpus=(*pc.gpus, random_gpu(draw))[:: draw.choice([1, -1])])
    gpu = draw.choice(pc.gpus)
    if what == "vram":
        more = int(gpu.vram_total_bytes * (factor - 1))
        changes = {"vram_total_bytes": gpu.vram_total_bytes + more, "vram_free_bytes": gpu.vram_free_bytes + more}
    else:
        changes = {what: getattr(gpu, what) * factor}
    return replace(pc, gpus=tuple(replace(gpu, **changes) if each is gpu else each for each in pc.gpus))


def pairs(what, count, seed=0):
    draw = random.Random(f"{what}{seed}")
    for _ in range(count):
        gpus = 1 if what == "second_gpu" else draw.choice([0 + (what in OF_A_GPU), *[1] * 8, 2])
        pc = random_pc(draw, gpus)
        if what == "cpu":
            pc = replace(pc, python_us=draw.uniform(5, 30), thread_gb_s=draw.uniform(3, 30))
        yield draw, pc, with_more(draw, pc, what, draw.choice([1.005, 1.02, 1.1, 1.3, 2]))


def planned_for_both(draw, pc, better):
    model = draw.choice(MODELS)
    given = {"max_context": min(draw.choice([4096, 16384, 32768, 131_072]), model.context)}
    before, after = plan(pc, model, given), plan(better, model, given)
    if not after.fits:  # a GPU that lacks room only for a given context is refused, and not silently left idle
        after = plan(better, model, given | {"device": "cpu"})
        assert not before.fits or before.settings.device == "cpu", (pc, better, model.name, given)
    return before, after, (pc, better, model.name, given)


@pytest.mark.parametrize("what", UPGRADES)
def test_more_never_gets_a_weaker_smartest_choice(what):
    seen = set()
    for _, pc, better in pairs(what, 8):
        before, after = offered_entries(pc), offered_entries(better)
        assert set(before) <= set(after), (pc, better)
        smartest = [ENTRIES.index(next(iter(offered), STARTER)) for offered in (before, after)]
        assert smartest[1] <= smartest[0], (pc, better)
        seen.update(smartest)
    assert len(seen) >= 2


@pytest.mark.parametrize("what", UPGRADES)
def test_more_never_gets_a_slower_plan_for_the_same_model_and_context(what):
    gains = 0
    for drawn in pairs(what, {"second_gpu": 10, "pcie_gb_s": 50}.get(what, 30)):
        before, after, case = planned_for_both(*drawn)
        assert after.expected_decode_tok_s >= before.expected_decode_tok_s, case
        gains += after.expected_decode_tok_s > before.expected_decode_tok_s
    assert gains >= 3
