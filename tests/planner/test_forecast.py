"""The figures that `bench` sets beside its own, on a PC with a GPU."""

from dataclasses import replace
from pathlib import Path

import pytest

from greenroom.hardware.description import Disk, load_hardware
from greenroom.hub.catalogue import find
from greenroom.planner import forecast
from greenroom.planner.placement import placement_of
from greenroom.planner.search import plan

PC = load_hardware(Path(__file__).parents[1] / "hardware" / "machines" / "5070-12gb.json")
FLASH_NEXT = find("flash-next-q2_0").outline()
GIB = 1 << 30


def test_a_long_context_costs_hits_and_speed_and_a_short_one_is_the_plans_figure():
    chosen = plan(PC, FLASH_NEXT, {"max_context": 32_768})
    placed = placement_of(PC, FLASH_NEXT, chosen.settings)
    short, long = (forecast.decode_tok_s_after(placed, 0, tokens) for tokens in (100, 32_000))
    assert long < short == pytest.approx(chosen.expected_decode_tok_s, rel=0.03)
    assert 0.5 < forecast.cache_hit_rate_after(placed, 32_000) < forecast.cache_hit_rate_after(placed, 100) < 1


def test_a_start_waits_for_the_disk_only_if_the_file_has_no_room_beside_the_host_copies():
    settings = replace(plan(PC, FLASH_NEXT, {}).settings, ram_mode="pinned")

    def start_s(free_gib, disk_gb_s):
        pc = replace(PC, ram_free_bytes=free_gib * GIB, disk=Disk(disk_gb_s, 100))
        return forecast.first_token_s(placement_of(pc, FLASH_NEXT, settings), 0, 16)

    assert start_s(120, 0.5) == start_s(120, 5) < 10
    assert start_s(36, 0.5) > 30 / 0.5 > start_s(36, 5) > start_s(120, 5)


def test_a_slow_python_lengthens_a_start_unless_the_disk_is_slower_still():
    settings = replace(plan(PC, FLASH_NEXT, {}).settings, ram_mode="pinned")

    def slowdown(free_gib):
        placed = placement_of(replace(PC, ram_free_bytes=free_gib * GIB, disk=Disk(0.5, 100)), FLASH_NEXT, settings)
        return forecast.first_token_s(placed, 0, 16, import_s=1.5) / forecast.first_token_s(placed, 0, 16, import_s=0.5)

    assert slowdown(36) < 1.05 and 2 < slowdown(120) < 3
