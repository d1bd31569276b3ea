import re
from dataclasses import asdict, replace
from math import inf
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import replay
from benchmarks.acted.pcs import PCS
from greenroom.errors import UserError
from greenroom.experts.layout import cache_bytes, can_fetch, host_copy_bytes, most_foresight_slots
from greenroom.experts.policy import DecayedLfu
from greenroom.hardware.description import Gpu, Hardware, Holder, load_hardware
from greenroom.hardware.vram_reserve import ELASTIC_RESERVE_BYTES
from greenroom.hub.catalogue import find
from greenroom.models.blocks import FeedForward, Layer, Model, Moe, RmsNorm
from greenroom.models.mixer_blocks import Attention, Rope
from greenroom.planner.cost_model import prompt_tok_s
from greenroom.planner.cuda_memory import (
    fixed_vram_bytes,
    growing_kv_bytes,
    least_prefill_bytes,
    lent_bytes,
    longest_prefill,
    pinned_ram_bytes,
)
from greenroom.planner.hit_rates import expected_hit_rate
from greenroom.planner.placement import placement_of
from greenroom.planner.search import plan
from greenroom.settings import SPECS, Settings
from greenroom.weights.types import TYPES, Tensor

GIB = 1 << 30


def header_only(layers, experts, expert_types=("Q2_0",), context=262_144):
    """A model description without weights. At 48 layers of 512, its experts are Flash-Next's."""

    def tensor(kind, *shape):
        return Tensor("", TYPES[kind], shape, np.empty(0, np.uint8))

    def layer(number):
        kind = expert_types[number % len(expert_types)]
        query, key, value = (tensor("Q8_0", rows, 2560) for rows in (10240, 128, 128))
        mixer = Attention(query, key, value, tensor("Q8_0", 2560, 10240), 80, 1, 128, 1.0, Rope(64, 1e7, False))
        stack = FeedForward(*(tensor(kind, experts, *shape) for shape in ((640, 2560), (640, 2560), (2560, 640))))
        return Layer(norm, mixer, norm, Moe(number, tensor("BF16", experts, 2560), stack, 10))

    norm, head = RmsNorm(tensor("F32", 2560)), tensor("Q5_K", 248_320, 2560)
    return Model("test", "test", context, 1e-6, head, tuple(map(layer, range(layers))), norm, head)


LARGE = header_only(48, 512)
FLASH_NEXT = find("flash-next-q2_0").outline()
MIXED = header_only(7, 64, ("Q2_0", "Q8_0", "Q4_0"))
SMALL = header_only(2, 16, context=1000)
H200_GPU = Gpu("H200", 140 * GIB, 139 * GIB, 50, False, 4800, compute_capability="9.0")
H200 = Hardware("linux", (H200_GPU,), 128 * GIB, 120 * GIB, 60, 16, 16)
A_FIFTH = {"expert_cache": 4900, "pool_workers": 6}
SWAPS_ALONE = {"pcie_frac": 0, "foresight_slots": 0}
SLOW_PCIE = {"link_limit": 6, "adapt_swaps": 20}


def machine(name):
    return load_hardware(Path(__file__).parents[1] / "hardware" / "machines" / f"{name}.json")


def with_gpu(hardware, **changes):
    return replace(hardware, gpus=(replace(hardware.gpus[0], **changes),))


def vram_used(model, chosen):
    fixed, cache = fixed_vram_bytes(model, chosen), cache_bytes(model, chosen.expert_cache)
    if chosen.expert_cache == model.expert_count:
        return sum(fixed.values()) + cache
    lent = fixed["prompt_buffers"] + growing_kv_bytes(model, chosen)
    return sum(fixed.values()) + max(cache - lent, 0)


def host_bytes(model, chosen):
    if chosen.ram_cache:
        return int(chosen.ram_cache * GIB)
    return host_copy_bytes(model, chosen, lent_bytes(model, chosen))


@pytest.mark.parametrize(
    ("name", "reserve_gib", "ram_mode", "workers"),
    [
        ("2060s-8gb-pcie3x8", 1.5, "pinned", 5),
        ("4070-laptop-8gb", 0.5, "pinned", 7),
        ("4080-32gb-ram", 1.5, "resident", 7),
        ("5070-12gb", 1.5, "pinned", 5),
    ],
)
@pytest.mark.parametrize("elastic", [True, False])
def test_the_cache_fills_vram_up_to_the_reserve(name, reserve_gib, ram_mode, workers, elastic):
    hardware = with_gpu(machine(name), has_vram_budget=elastic)
    reserve = ELASTIC_RESERVE_BYTES if elastic else reserve_gib * GIB
    planned = plan(hardware, LARGE, {})
    chosen = planned.settings
    assert (planned.fits, chosen.device, chosen.ram_mode, chosen.pool_workers) == (True, "cuda", ram_mode, workers)
    assert planned.vram_bytes == vram_used(LARGE, chosen)
    assert 0 <= hardware.gpus[0].vram_free_bytes - reserve - planned.vram_bytes < cache_bytes(LARGE, 1)
    assert "prompt_buffers" not in planned.vram_parts
    assert planned.reasons.keys() == {spec.name for spec in SPECS}


@pytest.mark.parametrize("overrides", [{}, {"ram_mode": "resident"}, {"ram_mode": "pinned"}])
def test_a_plan_stays_well_under_the_28_gib_that_windows_pins_of_64(overrides):
    planned = plan(machine("5070-12gb"), LARGE, overrides)
    chosen = planned.settings
    assert planned.fits and host_bytes(LARGE, chosen) > chosen.lock_limit * GIB
    assert 24 * GIB < chosen.lock_limit * GIB + pinned_ram_bytes(LARGE, chosen) < 26 * GIB
    assert plan(replace(machine("5070-12gb"), os="linux"), LARGE, overrides).settings.lock_limit is None


def test_a_gpu_that_holds_every_expert_needs_no_copy_in_ram():
    planned = plan(machine("4090-48gb"), LARGE, {})
    chosen = planned.settings
    assert (chosen.expert_cache, chosen.ram_mode, chosen.max_context, chosen.prefill) == (24_576, "mmap", 65_536, 4096)
    assert planned.ram_bytes - planned.ram_parts["prompt_cache"] < 3 * GIB


def test_a_cache_of_every_expert_lends_nothing_and_one_too_small_lends_what_it_has():
    shape = {"max_context": 16_384, "prefill": 2048}
    whole = plan(H200, LARGE, shape)
    buffers = least_prefill_bytes(LARGE, whole.settings)
    nearly = plan(H200, LARGE, shape | {"vram_limit": (whole.vram_bytes - buffers // 2) / GIB})
    assert (nearly.fits, nearly.settings.expert_cache) == (True, LARGE.expert_count - 1)
    tiny = plan(H200, LARGE, shape | {"expert_cache": 100})
    parts = [each.vram_parts.get("prompt_buffers", 0) for each in (whole, nearly, tiny)]
    assert parts == [buffers, 0, buffers - cache_bytes(LARGE, 100)]


def test_the_span_is_halved_to_keep_the_experts_pinned():
    overrides = A_FIFTH | {"max_context": 32_768, "prefill": 1024, "prompt_cache": 0, "foresight_slots": 2}
    roomy = plan(H200, LARGE, overrides | {"ram_mode": "resident"})
    tight = replace(H200, ram_free_bytes=roomy.ram_bytes + 2 * GIB - 1)
    halved, forced = (plan(tight, LARGE, overrides | span).settings for span in ({}, {"prefill_span": 16_384}))
    assert (roomy.settings.prefill_span, halved.prefill_span) == (16_384, 8192)
    assert (halved.ram_mode, forced.ram_mode) == ("resident", "disk")
    assert roomy.ram_parts["prompt_buffers"] > 16_384 * LARGE.hidden * 4


def test_a_tight_gpu_gets_a_chunk_that_leaves_room_for_a_span():
    def chosen(room_gib):
        bare = plan(H200, LARGE, {"max_context": 16_384, "expert_cache": 0})
        limit = (bare.vram_bytes - bare.vram_parts["prompt_buffers"]) / GIB + room_gib
        return plan(with_gpu(H200, pcie_gb_s=6), LARGE, {"vram_limit": limit}).settings

    tight, roomy = chosen(1.5), chosen(4)
    assert tight.prefill < roomy.prefill == 4096 and longest_prefill(LARGE, tight).span >= 4096


def test_slow_pcie_gets_a_longer_lag():
    chosen = plan(machine("2060s-8gb-pcie3x8"), LARGE, {}).settings
    assert chosen.adapt_lag == "nowait" or chosen.adapt_lag >= 3
    fast = plan(machine("5070-12gb"), LARGE, {}).settings
    names = "adapt_every", "adapt_swaps", "adapt_decay", "adapt_lag"
    assert all(getattr(fast, name) == getattr(Settings(), name) for name in names)


def test_resident_host_copies_take_the_ram_of_the_uncached_and_the_lent_experts_and_little_more():
    planned = plan(replace(H200, ram_free_bytes=34 * GIB), LARGE, A_FIFTH)
    assert (planned.fits, planned.settings.ram_mode, planned.disk_bytes) == (True, "resident", 0)
    outside = cache_bytes(LARGE, 24_576 - 4900) + lent_bytes(LARGE, planned.settings)
    assert 0 < planned.ram_parts["pinned_experts"] - outside < GIB
    assert "mapped_file" not in planned.ram_parts


@pytest.mark.parametrize(
    ("overrides", "share", "slots"),
    [
        (A_FIFTH, None, 2),
        (A_FIFTH | {"ram_mode": "resident"}, None, 2),
        (A_FIFTH | {"ram_mode": "mmap"}, 0, 0),
        (A_FIFTH | {"link_limit": 3}, 0, 0),
        (A_FIFTH | {"link_limit": 8}, 0, 0),
        (A_FIFTH | {"link_limit": 8, "pool_workers": 4}, 0, 0),
        (A_FIFTH | {"link_limit": 8, "pool_workers": 3}, 0, 1),
        (A_FIFTH | {"link_limit": 8.5}, None, 0),
        (A_FIFTH | {"link_limit": 25}, None, 1),
        (A_FIFTH | {"device": "cpu", "ram_mode": "pinned"}, 0, 0),
        ({"expert_cache": 960}, None, 2),
        ({"expert_cache": 959}, None, 1),
        ({"expert_cache": 479}, None, 0),
        ({"expert_cache": 0}, 0, 0),
        ({}, 0, 0),
    ],
)
def test_the_pcie_share_and_foresight_are_governed_where_they_can_pay(overrides, share, slots):
    planned = plan(H200, LARGE, overrides)
    chosen = planned.settings
    assert (planned.fits, chosen.pcie_frac, chosen.foresight_slots) == (True, share, slots)
    assert (chosen.foresight_ahead, chosen.foresight_budget) == ("on", None)


@pytest.mark.parametrize("limit", [0.05, 0.5, 3, 6, 8])
@pytest.mark.parametrize("overrides", [{}, {"adapt_every": 16}, {"device": "cpu"}])
def test_a_round_of_swaps_lands_with_time_to_spare_on_slow_pcie(limit, overrides):
    planned = plan(H200, LARGE, A_FIFTH | overrides | {"link_limit": limit})
    chosen = planned.settings
    copying_s = cache_bytes(LARGE, chosen.adapt_swaps) / (limit * 1e9)
    round_s = min(chosen.adapt_every, chosen.adapt_lag - 1) / planned.expected_decode_tok_s
    assert chosen.adapt_lag >= 3
    assert 0.2 * round_s < copying_s <= (0.5 if chosen.ram_mode == "mmap" else 0.8) * round_s


def test_slow_pcie_is_planned_like_a_given_limit():
    slow = plan(with_gpu(H200, pcie_gb_s=6), LARGE, A_FIFTH | {"link_limit": 100}).settings
    assert replace(slow, link_limit=6) == plan(H200, LARGE, A_FIFTH | {"link_limit": 6}).settings


def test_swaps_get_less_of_pcie_beside_foresight_and_out_of_a_mapped_file():
    assert plan(H200, LARGE, A_FIFTH).settings.adapt_swaps > 0.9 * Settings.adapt_swaps
    overrides = SWAPS_ALONE, {"pcie_frac": 0}, {"ram_mode": "mmap"}
    alone, beside, paged = (
        plan(with_gpu(H200, pcie_gb_s=16), LARGE, A_FIFTH | override).settings.adapt_swaps for override in overrides
    )
    assert alone > beside > paged > 0


@pytest.mark.parametrize(
    ("overrides", "measured"),
    [
        ({}, 349),
        (A_FIFTH, 178),
        (A_FIFTH | {"foresight_slots": 0}, 159),
        (A_FIFTH | SWAPS_ALONE, 122),
        (A_FIFTH | SLOW_PCIE, 104),
    ],
)
def test_the_estimate_is_near_what_an_h200_measured(overrides, measured):
    assert plan(H200, FLASH_NEXT, overrides).expected_decode_tok_s == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(("overrides", "measured"), [(SWAPS_ALONE, 90 / 122), (SLOW_PCIE, 68 / 104)])
def test_a_lag_of_1_is_expected_to_cost_what_it_did_on_an_h200(overrides, measured):
    late, waiting = (
        plan(H200, LARGE, A_FIFTH | overrides | lag).expected_decode_tok_s for lag in ({}, {"adapt_lag": 1})
    )
    assert waiting / late == pytest.approx(measured, rel=0.1)


def test_pcie_speeds_up_a_weak_pool_and_slow_pcie_that_takes_every_miss_does_not():
    def speed(**overrides):
        return plan(H200, LARGE, {"expert_cache": 4900, "pool_workers": 2, **overrides}).expected_decode_tok_s

    assert speed() > speed(pcie_frac=0.25) > speed(pcie_frac=0) > speed(pcie_frac=1, link_limit=6)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("override", "slots"), [({"foresight_slots": 4}, 20), ({"pcie_frac": 0.5}, 1)])
def test_a_cache_too_small_for_an_override_names_the_least_that_would_do(device, override, slots):
    overrides = override | {"device": device}
    with pytest.raises(UserError, match=r"--expert-cache \d+ or more") as refused:
        plan(H200, MIXED, overrides | {"expert_cache": slots})
    least = int(re.search(r"(\d+) or more", str(refused.value))[1])
    assert plan(H200, MIXED, overrides | {"expert_cache": least}).fits
    with pytest.raises(UserError):
        plan(H200, MIXED, overrides | {"expert_cache": least - 1})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_with_every_expert_cached_foresight_and_the_pcie_share_are_accepted_and_idle(device):
    planned = plan(H200, SMALL, {"device": device, "expert_cache": 32, "foresight_slots": 64, "pcie_frac": 1})
    assert (planned.fits, planned.settings.foresight_slots, planned.settings.pcie_frac) == (True, 64, 1)
    assert "every expert is cached" in planned.reasons["foresight_slots"]


def test_a_model_larger_than_ram_runs_from_disk_and_slower():
    small = machine("no-gpu-16gb")
    paging = plan(small, LARGE, {})
    roomy = plan(replace(small, ram_total_bytes=64 * GIB, ram_free_bytes=60 * GIB), LARGE, {})
    assert (paging.fits, paging.settings.device, paging.settings.expert_cache) == (True, "cpu", 0)
    assert "runs from disk" in paging.reasons["ram_mode"]
    assert roomy.disk_bytes == 0
    assert paging.expected_decode_tok_s < roomy.expected_decode_tok_s


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("2060s-8gb-pcie3x8", {}), ("4070-laptop-8gb", {}), ("4090-48gb", A_FIFTH | {"link_limit": 3})],
)
def test_the_expected_hit_rate_is_near_that_of_the_real_policy_on_recorded_routing(name, overrides):
    chosen, trace = plan(machine(name), LARGE, overrides).settings, replay.named_trace("stand-in")
    trace = replace(trace, experts=trace.experts[:400])
    slots, swaps = round(chosen.expert_cache * trace.scale), round(chosen.adapt_swaps * trace.scale)
    replayed = replace(chosen, adapt_swaps=round(swaps / trace.scale))  # the trace has fewer layers, and whole swaps
    for share in {chosen.pcie_frac, 0.0}:  # a governed share may fall to 0
        demand = DecayedLfu(trace.layers, trace.per_layer, chosen.adapt_decay)
        hits, _ = replay.replay_policy(trace, demand, slots, swaps, chosen.adapt_lag, fetches=share != 0)
        expected = expected_hit_rate(LARGE, replace(replayed, pcie_frac=share))
        assert expected == pytest.approx(hits[trace.counted].mean(), abs=0.04)


def prompt_speed(hardware, tokens, **overrides):
    planned = plan(hardware, LARGE, {"max_context": 32_768, "prefill": 2048, "expert_cache": 3000, **overrides})
    placed = placement_of(hardware, LARGE, planned.settings)
    assert planned.expected_prompt_tok_s == pytest.approx(prompt_tok_s(placed, 0, 4096), rel=0.01)
    return prompt_tok_s(placed, 0, tokens)


def test_on_slow_pcie_a_span_speeds_up_a_long_prompt_and_the_cpu_a_short_one():
    slow = with_gpu(machine("4090-48gb"), pcie_gb_s=6)
    by_pcie = 2048 * 6e9 / cache_bytes(LARGE, LARGE.expert_count - 3000)
    assert prompt_speed(slow, 16_384, prefill_span=2048) < by_pcie < prompt_speed(slow, 16_384) / 4
    assert prompt_speed(slow, 16_384) < prompt_speed(slow, 16_384, expert_cache=LARGE.expert_count)
    assert prompt_speed(slow, 512) > 1.3 * prompt_speed(slow, 512, pool_workers=1)
    assert prompt_speed(slow, 16_384) == pytest.approx(prompt_speed(slow, 16_384, pool_workers=1), rel=0.05)


def test_on_fast_pcie_a_long_prompt_is_bound_by_the_gpu():
    def speed(**changes):
        return prompt_speed(with_gpu(machine("5070-12gb"), **changes), 30_000)

    assert speed(pcie_gb_s=28) == pytest.approx(speed(), rel=0.02)
    assert speed(tensor_tflops=120, multiprocessors=96) > 1.1 * speed(tensor_tflops=120) > 1.1**2 * speed()
    assert speed(tensor_tflops=None, multiprocessors=None) == pytest.approx(speed(), rel=0.3)


def test_more_cache_is_never_expected_to_be_slower():
    hardware = machine("4090-48gb")
    speeds = [plan(hardware, LARGE, {"expert_cache": slots}).expected_decode_tok_s for slots in (0, 500, 4900, 24_576)]
    assert speeds == sorted(speeds)
    assert speeds[0] < speeds[-1]


@pytest.mark.parametrize("limit", [8, 12.5, 24])
def test_the_vram_limit_is_filled_and_not_passed(limit):
    assert 0 <= limit * GIB - plan(machine("4090-48gb"), LARGE, {"vram_limit": limit}).vram_bytes < 2 << 20


@pytest.mark.parametrize("name", ["5070-12gb", "no-gpu-16gb"])
def test_a_cache_that_cannot_fit_names_the_most_slots_that_would(name):
    hardware = machine(name)
    refused = plan(hardware, LARGE, {"expert_cache": 24_000})
    assert not refused.fits
    assert refused.settings.expert_cache == 24_000
    slots = int(re.search(r"(\d+) slots would fit", refused.problem)[1])
    assert plan(hardware, LARGE, {"expert_cache": slots}).fits
    assert not plan(hardware, LARGE, {"expert_cache": slots + 1}).fits


def test_a_full_gpu_is_passed_over_only_when_nothing_asked_for_it():
    busy = with_gpu(machine("5070-12gb"), vram_free_bytes=3 * GIB)
    automatic = plan(busy, LARGE, {"device": "auto"})
    assert (automatic.fits, automatic.settings.device) == (True, "cpu")
    assert "RTX 5070 is not used" in automatic.reasons["device"]
    for override in {"device": "cuda"}, {"expert_cache": 10}, {"vram_limit": 2}, {"ram_mode": "pinned"}:
        assert re.search(r"GiB more than .*--device cpu", plan(busy, LARGE, override).problem)


def test_a_context_too_long_for_the_gpu_is_refused_and_not_moved_to_the_cpu():
    hardware, override = machine("2060s-8gb-pcie3x8"), {"max_context": 262_144}
    assert "lower --max-context" in plan(hardware, LARGE, override).problem
    assert plan(with_gpu(hardware, vram_free_bytes=3 * GIB), LARGE, override).settings.device == "cpu"


def test_what_holds_the_gpu_is_named():
    holders = Holder("game.exe", 7 * GIB), Holder("dwm.exe"), Holder("a"), Holder("b")
    shared = with_gpu(machine("5070-12gb"), holders=holders)
    assert "game.exe (7.0 GiB), dwm.exe, a and 1 more" in plan(shared, LARGE, {}).reasons["device"]
    assert "Close game.exe" in plan(with_gpu(shared, vram_free_bytes=3 * GIB), LARGE, {"device": "cuda"}).problem


@pytest.mark.parametrize(
    ("overrides", "name", "step"),
    [({"max_context": 262_144}, "max_context", 1024), ({"prefill": 32_768, "max_context": 65_536}, "prefill", 64)],
)
def test_the_context_or_chunk_that_is_said_to_fit_is_the_largest_that_does(overrides, name, step):
    hardware, overrides = machine("2060s-8gb-pcie3x8"), overrides | {"device": "cuda"}
    most = int(re.search(rf"lower --{name.replace('_', '-')} to (\d+)", plan(hardware, LARGE, overrides).problem)[1])
    assert plan(hardware, LARGE, overrides | {name: most}).fits
    assert not plan(hardware, LARGE, overrides | {name: most + step}).fits


def test_the_vram_limit_that_is_said_to_fit_is_the_least_that_does():
    least = float(re.search(r"--vram-limit to ([\d.]+)", plan(H200, LARGE, {"vram_limit": 2}).problem)[1])
    assert plan(H200, LARGE, {"vram_limit": least}).fits
    assert not plan(H200, LARGE, {"vram_limit": least - 0.1}).fits


def test_windows_commit_limit_counts_vram_and_pinned_experts_but_not_the_file():
    def planned(commit_gib, **overrides):
        return plan(replace(machine("5070-12gb"), commit_free_bytes=commit_gib * GIB), LARGE, overrides)

    assert planned(60) == plan(machine("5070-12gb"), LARGE, {})
    mapped = planned(36)
    assert (mapped.settings.ram_mode, mapped.disk_bytes) == ("mmap", 0) and "page file" in mapped.reasons["ram_mode"]
    assert planned(11).vram_bytes < 8 * GIB and "page file" in planned(11).reasons["vram_limit"]
    assert "page file" in planned(36, ram_mode="resident").problem
    assert "page file" in planned(5, device="cuda").problem


@pytest.mark.parametrize("name", ["2060s-8gb-pcie3x8", "4070-laptop-8gb", "5070-12gb", "4080-32gb-ram"])
def test_the_context_is_ample_and_no_other_context_or_chunk_is_much_faster(name):
    chosen = plan(machine(name), LARGE, {})
    context = chosen.settings.max_context
    assert context >= 16_384 and chosen.settings.prefill >= 1024 and "The default." not in chosen.reasons.values()
    for tokens in 16_384 if context == 16_384 else 2048, 65_536:
        other = plan(machine(name), LARGE, {"max_context": tokens})
        assert other.expected_decode_tok_s <= 1.05 * chosen.expected_decode_tok_s
    ample = plan(machine(name), LARGE, {"max_context": min(context, 32_768)})
    assert chosen.expected_prompt_tok_s >= 0.9 * ample.expected_prompt_tok_s
    for tokens in 512, 2048, 4096:
        other = plan(machine(name), LARGE, {"max_context": context, "prefill": tokens})
        assert other.expected_decode_tok_s <= 1.02 * chosen.expected_decode_tok_s


def test_the_chunk_and_the_context_give_way_to_caching_every_expert_and_to_staying_off_the_disk():
    whole = plan(H200, LARGE, {})
    shapes = [plan(H200, LARGE, {"vram_limit": whole.vram_bytes / GIB - less}).settings for less in (0.1, 0.9)]
    assert [(each.expert_cache, each.max_context) for each in shapes] == [(24_576, 65_536), (24_576, 32_768)]
    assert shapes[0].prefill == 2048
    roomy = plan(H200, LARGE, {"device": "cpu", "parallel": 1})
    weights = roomy.ram_bytes - roomy.ram_parts["prompt_cache"]
    tight = plan(replace(H200, ram_free_bytes=weights + 19 * GIB // 10), LARGE, {"device": "cpu"})
    assert (roomy.settings.max_context, tight.settings.max_context, tight.disk_bytes) == (65_536, 32_768, 0)


def test_further_replies_take_no_memory_from_the_weights_or_the_prompt_cache():
    for hardware in H200, machine("5070-12gb"), machine("no-gpu-16gb"), replace(H200, gpus=()):
        planned, alone = plan(hardware, LARGE, {}), plan(hardware, LARGE, {"parallel": 1})
        assert replace(planned.settings, parallel=1) == alone.settings and planned.vram_parts == alone.vram_parts
        assert planned.settings.parallel == (1 if alone.disk_bytes else 4)
        assert planned.ram_bytes <= hardware.ram_free_bytes


@pytest.mark.parametrize(
    ("name", "mode", "remedy"),
    [
        ("4080-32gb-ram", "pinned", "--ram-mode resident or disk"),
        ("no-gpu-16gb", "pinned", "--ram-mode resident or disk"),
        ("no-gpu-16gb", "resident", "--ram-mode disk"),
    ],
)
def test_host_copies_that_ram_cannot_hold_do_not_fit(name, mode, remedy):
    assert remedy in plan(machine(name), LARGE, {"ram_mode": mode}).problem


def test_the_reference_backend_is_planned_on_the_cpu_without_a_cache():
    chosen = plan(machine("4090-48gb"), SMALL, {"backend": "reference"}).settings
    assert (chosen.device, chosen.expert_cache, chosen.max_context) == ("cpu", 0, 1000)


@pytest.mark.parametrize(
    ("name", "overrides", "words"),
    [
        ("5070-12gb", {"expert_cache": 33}, "Give 32"),
        ("5070-12gb", {"max_context": 1001}, "at most 1000"),
        ("5070-12gb", {"backend": "reference", "device": "cuda"}, "CPU only"),
        ("5070-12gb", {"backend": "reference", "expert_cache": 1}, "no expert cache"),
        ("5070-12gb", {"backend": "reference", "ram_mode": "pinned"}, "Leave out --ram-mode"),
        ("5070-12gb", {"backend": "reference", "pcie_frac": 0.5}, "Leave out --pcie-frac"),
        ("5070-12gb", {"backend": "reference", "foresight_slots": 1}, "Leave out --foresight-slots"),
        ("5070-12gb", {"backend": "reference", "verify": True}, "Leave out --verify"),
        ("5070-12gb", {"backend": "reference", "link_limit": 6}, "Leave out --link-limit"),
        ("5070-12gb", {"expert_cache": 12, "foresight_slots": 9}, r"Give at most \d, or"),
        ("5070-12gb", {"cpu_isa": "avx512"}, "scalar or avx2"),
        ("5070-12gb", {"pool_workers": 0}, "--pool-workers"),
        ("5070-12gb", {"expert_cache": 2.5}, "whole number"),
        ("5070-12gb", {"cache": 1}, "no setting"),
        ("no-gpu-16gb", {"device": "cuda"}, "needs a usable NVIDIA GPU"),
        ("no-gpu-16gb", {"foresight_slots": 1}, "give --expert-cache"),
    ],
)
def test_impossible_overrides_are_refused(name, overrides, words):
    with pytest.raises(UserError, match=words):
        plan(replace(machine(name), cpu_isas=("scalar", "avx2")), SMALL, overrides)


@st.composite
def pcs(draw):
    """Mostly of sizes that are sold, and mostly idle: there the large model is near one limit or another."""

    def memory(*usual):
        total = draw(st.sampled_from(usual) | st.sampled_from(usual) | st.integers(2, 256)) * GIB
        return total, total * (100 - draw(st.integers(0, 25) | st.integers(0, 25) | st.integers(0, 100))) // 100

    pcie = draw(st.sampled_from([3, 6.2, 8, 12.5, 25, 50]))
    gpus = (Gpu("GPU", *memory(8, 12, 16, 24, 48), pcie, draw(st.booleans()), has_vram_budget=draw(st.booleans())),)
    gpus *= draw(st.sampled_from([1, 1, 1, 0]))  # several are in test_several_gpus.py
    cores, system = draw(st.integers(1, 300)), draw(st.sampled_from(["windows", "linux"]))
    hardware = Hardware(system, gpus, *memory(48, 32, 64, 16), 40, cores, cores)
    commit = draw(st.integers(30, 70) | st.integers(0, 200)) * GIB
    return replace(hardware, commit_free_bytes=commit) if system == "windows" else hardware


@st.composite
def plan_inputs(draw):
    hardware, model = draw(pcs()), draw(st.sampled_from([LARGE, MIXED, SMALL]))
    optional = {
        "device": st.sampled_from(["cpu", "cuda"] if hardware.gpus else ["cpu"]),
        "vram_limit": st.floats(0.25, 100),
        "expert_cache": st.integers(0, model.expert_count),
        "max_context": st.integers(8, model.context),
        "prefill": st.integers(1, 8192),
        "prefill_span": st.integers(1, 65_536),
        "adapt_lag": st.sampled_from([1, 2, "nowait"]),
        "adapt_swaps": st.integers(0, 500),
        "ram_mode": st.sampled_from(["pinned", "resident", "disk", "mmap"]),
        "link_limit": st.floats(0.05, 100),
        "kv": st.just("int8"),
        "prompt_cache": st.floats(0, 40),
    }
    overrides = draw(st.fixed_dictionaries({}, optional=optional))
    if can_fetch(model, slots := overrides.get("expert_cache", 0)):
        most = min(64, most_foresight_slots(model, slots))
        copies = {"pcie_frac": st.floats(0, 1), "foresight_slots": st.integers(0, most)}
        overrides |= draw(st.fixed_dictionaries({}, optional=copies))
    return hardware, model, overrides


def vram_to_spare(gpu):
    reserve_gib = 0.5 if not gpu.drives_display else 1.5 if gpu.vram_total_bytes <= 16 * GIB else 1
    return gpu.vram_free_bytes - (ELASTIC_RESERVE_BYTES if gpu.has_vram_budget else reserve_gib * GIB)


def assert_within_free_memory(hardware, model, planned):
    """What the engine would allocate comes from the settings, and not from the plan's own sums."""
    chosen, on_gpu = planned.settings, planned.settings.device == "cuda"
    vram, allocated = vram_used(model, chosen) * on_gpu, host_bytes(model, chosen) + int(chosen.prompt_cache * GIB)
    if on_gpu:
        allocated += pinned_ram_bytes(model, chosen)
        assert vram <= min(vram_to_spare(hardware.gpus[0]), (chosen.vram_limit or 1000) * GIB)
    else:
        kv = sum(layer.mixer.key.rows + layer.mixer.value.rows for layer in model.layers) * chosen.max_context
        allocated += kv * (2 if chosen.kv == "f16" else 1) + cache_bytes(model, chosen.expert_cache)
    assert vram == planned.vram_bytes
    assert allocated < planned.ram_bytes - planned.ram_parts.get("mapped_file", 0)
    assert planned.ram_bytes <= max(hardware.ram_free_bytes - 2 * GIB, hardware.ram_free_bytes * 7 / 8 + 1)
    if hardware.commit_free_bytes is not None:
        assert planned.ram_bytes - planned.ram_parts.get("mapped_file", 0) + vram <= hardware.commit_free_bytes


@settings(max_examples=100, derandomize=True, deadline=None)
@given(pcs())
def test_no_plan_exceeds_free_memory_and_a_gpu_with_room_is_filled(hardware):
    planned = plan(hardware, LARGE, {})
    chosen, gpu = planned.settings, hardware.usable_gpu
    commit = inf if hardware.commit_free_bytes is None else hardware.commit_free_bytes
    if gpu and 7 * GIB < vram_to_spare(gpu) < commit - 5 * GIB and hardware.ram_free_bytes > 5 * GIB:
        assert (planned.fits, chosen.device) == (True, "cuda")
        unused = vram_to_spare(gpu) - planned.vram_bytes
        assert unused < cache_bytes(LARGE, 1) or chosen.expert_cache >= LARGE.expert_count - 1
    if not planned.fits:
        return
    assert_within_free_memory(hardware, LARGE, planned)
    pinned = host_bytes(LARGE, chosen) if chosen.lock_limit is None else chosen.lock_limit * GIB
    assert hardware.os == "linux" or pinned <= hardware.ram_total_bytes * 0.4
    if chosen.device == "cuda" and (gpu.pcie_gb_s <= 8 or chosen.expert_cache == LARGE.expert_count):
        assert chosen.pcie_frac == 0 and chosen.adapt_lag >= 2
    if chosen.ram_mode == "mmap":
        assert chosen.foresight_slots == 0


@settings(max_examples=100, derandomize=True, deadline=None)
@given(plan_inputs())
def test_no_plan_bends_an_override_or_exceeds_free_memory_for_it(situation):
    hardware, model, overrides = situation
    try:
        planned = plan(hardware, model, overrides)
    except UserError as refusal:  # the one override here that a PC may be unable to meet
        assert overrides.get("pcie_frac") and "needs experts in pinned memory" in str(refusal)
        return
    chosen = planned.settings
    assert overrides.items() <= asdict(chosen).items()
    assert all(spec.check(value) == value for spec in SPECS if (value := getattr(chosen, spec.name)) is not None)
    if not planned.fits:
        assert "more" in planned.problem
        return
    assert planned.expected_decode_tok_s > 0 and planned.expected_prompt_tok_s > 0
    assert chosen.expert_cache <= model.expert_count
    assert chosen.max_context <= model.context
    assert_within_free_memory(hardware, model, planned)


def test_a_pcie_share_that_cannot_be_fetched_is_refused():
    hardware, overrides = machine("5070-12gb"), {"ram_mode": "mmap", "foresight_slots": 1}
    assert plan(hardware, LARGE, overrides).settings.foresight_ahead == "off"
    with pytest.raises(UserError, match="needs experts in pinned memory"):
        plan(hardware, LARGE, overrides | {"pcie_frac": 0.5})


def test_foresight_fills_the_time_that_a_slower_step_leaves_pcie_idle():
    def slots(pcie_gb_s, **changes):
        hardware = with_gpu(machine("5070-12gb"), pcie_gb_s=pcie_gb_s, **changes)
        return plan(hardware, LARGE, {"expert_cache": 3000}).settings.foresight_slots

    assert slots(14, vram_gb_s=150) > slots(14, vram_gb_s=300) > slots(14) > 0
    assert slots(28) > slots(6) > slots(1) == 0


def test_a_ram_cache_of_every_uncached_expert_takes_over_where_resident_copies_just_do_not_fit():
    def planned(free_gib):
        hardware = replace(machine("4080-32gb-ram"), ram_free_bytes=int(free_gib * GIB))
        return plan(hardware, LARGE, {"max_context": 16_384, "prefill": 2048})

    in_memory = [each for tenths in range(256, 276, 2) if not (each := planned(tenths / 10)).disk_bytes]
    assert {each.settings.ram_mode for each in in_memory} == {"disk", "resident"}
    assert len({(each.settings.foresight_slots, each.expected_decode_tok_s) for each in in_memory}) == 1


@pytest.mark.parametrize(
    ("name", "slots", "decode", "prompts"),
    [
        ("5070", 5006, 76.1, {}),
        ("5070", 4447, None, {512: 477, 1024: 821, 4096: 2749, 30_000: 2909}),
        ("4060ti", 8253, None, {512: 320, 16_000: 1816}),
        ("4090-48", 24_576, 135.2, {512: 3426, 4096: 6122}),
    ],
)
def test_the_estimates_are_near_what_the_acted_pcs_measured(name, slots, decode, prompts):
    pc, given = PCS[name], {"prompt_cache": 0, "max_context": 32_768, "expert_cache": slots}
    planned = plan(pc.described(), FLASH_NEXT, given | {"link_limit": pc.link_gb_s})
    assert decode is None or planned.expected_decode_tok_s == pytest.approx(decode, rel=0.15)
    placed = placement_of(pc.described(), FLASH_NEXT, planned.settings)
    assert {n: prompt_tok_s(placed, 0, n) for n in prompts} == pytest.approx(prompts, rel=0.15)
