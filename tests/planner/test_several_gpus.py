from dataclasses import asdict, replace

import pytest

from greenroom.errors import UserError
from greenroom.hardware.description import Disk, Gpu, Hardware
from greenroom.planner.search import plan
from greenroom.planner.stages import split_stages
from tests.planner.test_long_context_and_mtp import FLASH_NEXT
from tests.planner.test_planner import GIB, LARGE, SMALL, host_bytes, vram_to_spare, vram_used


def gpu(name, gib, vram_gb_s, pcie_gb_s):
    return Gpu(name, gib * GIB, (gib - 1) * GIB, pcie_gb_s, False, vram_gb_s, has_vram_budget=True)


RTX_5070, RTX_3060, RTX_3090 = gpu("5070", 12, 672, 28), gpu("3060", 12, 360, 6), gpu("3090", 24, 936, 25)


def pc(*gpus, ram_gib=32, **changes):
    hardware = Hardware("linux", gpus, ram_gib * GIB, (ram_gib - 6) * GIB, 42, 6, 6, disk=Disk(3.5, 100))
    return replace(hardware, **changes)


@pytest.mark.parametrize(
    "hardware",
    [
        pc(RTX_5070, RTX_5070),
        pc(RTX_5070, RTX_3060, ram_gib=16),
        pc(gpu("4080", 16, 717, 25), RTX_5070, os="windows", commit_free_bytes=48 * GIB),
        pc(RTX_5070, RTX_5070, RTX_5070, ram_gib=16),
    ],
)
def test_the_layers_are_split_within_each_cards_memory_and_the_ram(hardware):
    planned = plan(hardware, FLASH_NEXT, {})
    stages = split_stages(FLASH_NEXT, planned.settings)
    assert planned.fits and len(stages) == len(hardware.gpus) and "Together" in planned.reasons["device"]
    assert planned.expected_decode_tok_s > plan(hardware, FLASH_NEXT, {"device": "cuda"}).expected_decode_tok_s
    for stage, shown in zip(stages, planned.gpus, strict=True):
        assert (shown.index, shown.layers) == (stage.gpu, len(stage.model.layers))
        used = vram_used(stage.model, stage.settings)
        assert sum(shown.vram_parts.values()) == used <= vram_to_spare(hardware.gpus[stage.gpu])
    in_ram = sum(host_bytes(stage.model, stage.settings) for stage in stages) + planned.settings.prompt_cache * GIB
    assert in_ram + 2 * GIB < planned.ram_bytes < hardware.ram_free_bytes - GIB
    assert planned.ram_bytes - planned.ram_parts.get("mapped_file", 0) + planned.vram_bytes < (
        hardware.commit_free_bytes or 2**50
    )


def test_each_card_gets_the_settings_of_its_own_link_and_the_faster_one_more_layers():
    planned = plan(pc(RTX_5070, RTX_3060, ram_gib=16), FLASH_NEXT, {})
    fast, slow = sorted(split_stages(FLASH_NEXT, planned.settings))
    assert len(fast.model.layers) > len(slow.model.layers)
    assert (fast.settings.pcie_frac, slow.settings.pcie_frac) == (None, 0)
    assert fast.settings.adapt_swaps > slow.settings.adapt_swaps and "cuda:1: At 6 GB/s" in planned.reasons["pcie_frac"]


@pytest.mark.parametrize(
    ("second", "words"),
    [(gpu("1650", 4, 128, 3), "would not speed up the whole"), (gpu("riser", 12, 672, 0.05), "would not speed up")],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_card_that_would_slow_the_whole_is_left_out_with_the_reason(second, words, order):
    gpus = (gpu("4090", 48, 1008, 25), second)[::order]
    planned = plan(pc(*gpus, ram_gib=64), FLASH_NEXT, {})
    used, unused = planned.gpus
    assert (planned.settings.gpus, used.layers, unused.layers) == ((gpus.index(second) ^ 1,), 48, 0)
    assert words in unused.reason and f"{second.name} (cuda:{unused.index}) is left out" in planned.reasons["device"]


def test_the_one_card_that_reads_from_disk_gets_the_whole_ram_cache():
    given = {"per_gpu": "ram-mode=pinned:disk", "tensor_split": "1,3"}
    settings = plan(pc(RTX_5070, RTX_5070, ram_gib=32), FLASH_NEXT, given).settings
    assert settings.ram_mode == "disk"
    assert [stage.settings.ram_cache for stage in split_stages(FLASH_NEXT, settings)] == [0, settings.ram_cache]


def test_a_card_whose_link_would_hold_up_every_long_prompt_is_left_out():
    planned = plan(pc(RTX_5070, gpu("riser", 4, 672, 0.1), ram_gib=16), FLASH_NEXT, {})
    assert planned.settings.device == "cuda" and "too slow a link" in planned.gpus[1].reason


@pytest.mark.parametrize(
    "overrides",
    [
        {"device": "cuda:1"},
        {"device": "cuda:1,cuda:0"},
        {"device": "cuda:0,cuda:1", "tensor_split": "1,2", "ram_cache": 5, "expert_cache": 3001},
        {"tensor_split": "2,1", "lock_limit": 3.3, "ram_mode": "resident"},
    ],
)
def test_given_cards_and_totals_are_obeyed(overrides):
    planned = plan(pc(RTX_3090, RTX_3060), LARGE, overrides)
    assert planned.fits and overrides.items() <= asdict(planned.settings).items()
    assert sum(each.layers for each in planned.gpus) == 48


def test_values_for_each_card_are_obeyed_and_the_others_planned():
    planned = plan(pc(RTX_5070, RTX_5070), LARGE, {"per_gpu": "expert-cache=900:auto,vram-limit=auto:6"})
    first, second = split_stages(LARGE, planned.settings)
    assert first.settings.expert_cache == 900 and 5.99 * GIB < vram_used(second.model, second.settings) <= 6 * GIB


def test_two_stages_on_one_card_share_its_vram():
    planned = plan(pc(RTX_3090), LARGE, {"device": "cuda:0,cuda:0"})
    assert planned.fits and 0 <= vram_to_spare(RTX_3090) - planned.vram_bytes < GIB / 100


def test_a_size_for_the_cache_keeps_its_meaning_of_one_card():
    planned = plan(pc(RTX_5070, RTX_5070), LARGE, {"expert_cache": 3000})
    assert planned.settings.device == "cuda" and "--expert-cache is taken" in planned.gpus[1].reason


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"device": "cuda:0,cuda:2"}, r"names cuda:2, but this PC can use only cuda:0 \(5070\) and cuda:1"),
        ({"device": "cpu", "tensor_split": "1,1"}, "divide a model among GPUs"),
        ({"device": "cuda:0,cuda:1", "tensor_split": "1,1,1"}, "2, not 3"),
        ({"device": "cuda:0,cuda:1,cuda:1"}, "cannot be split over 3"),
        ({"device": "cuda:1", "backend": "reference"}, "CPU only"),
    ],
)
def test_impossible_lists_are_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        plan(pc(RTX_5070, RTX_3060, replace(RTX_3060, usable=False)), SMALL, overrides)


def test_a_card_too_full_for_its_layers_is_named():
    full = replace(RTX_3060, vram_free_bytes=GIB)
    assert "The 3060 has" in plan(pc(RTX_5070, full), LARGE, {"device": "cuda:0,cuda:1"}).problem
