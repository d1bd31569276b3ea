import ctypes
import threading
from functools import partial

import numpy as np
import pytest

from greenroom.backends.cpu.dispatch import decide
from greenroom.errors import EngineFault
from greenroom.experts import copy_queue, host_copies, prefill
from greenroom.experts.dispatch import Placement
from greenroom.experts.host_copies import NONE
from greenroom.experts.layout import cache_bytes, host_copy_bytes, layouts, slots_by_size
from greenroom.experts.pcie_governor import TRIAL_EVERY, PcieGovernor
from greenroom.experts.policy import MARGIN
from greenroom.experts.slot_memory import RamSlots
from greenroom.experts.tier import ExpertTier
from greenroom.settings import Settings
from greenroom.weights import paging
from tests.support.feeding import load
from tests.support.tiers import (
    EXPERTS,
    LAYERS,
    USED,
    LateCopies,
    SpoilingSlots,
    ask,
    assert_all_is_as_named,
    resize,
    stream,
    tier_for,
)
from tests.support.tiny import write_tiny

LAST = [EXPERTS - 2, EXPERTS - 1]  # the last to be cached at the start


@pytest.fixture(autouse=True)
def no_saved_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))


def wander(tier, model, steps):
    rng = np.random.default_rng(0)
    for _ in range(steps):
        ask(tier, model, [rng.permutation(EXPERTS)[:USED] for _ in range(LAYERS)])


def test_every_cache_size_is_obeyed_exactly(mixed):
    for slots in range(mixed.expert_count + 1):
        assert sum(slots_by_size(mixed, slots).values()) == slots
        assert np.count_nonzero(tier_for(mixed, expert_cache=slots).table) == slots
        assert len(tier_for(mixed, expert_cache=slots, pcie_frac=0.5).allocator.addresses) == slots
    assert cache_bytes(mixed, mixed.expert_count) == EXPERTS * sum(layout.nbytes for layout in layouts(mixed))


def test_a_full_cache_keeps_no_slot_for_foresight_or_fetches(mixed):
    tier = tier_for(mixed, expert_cache=mixed.expert_count, pcie_frac=0.5, foresight_slots=2, ram_mode="resident")
    wander(tier, mixed, 3)
    assert tier.table.all() and tier.counters.cache_hits == tier.counters.expert_lookups
    assert not len(tier.host_copies.starts)


def test_a_round_counts_every_row(mixed):
    tier = tier_for(mixed, expert_cache=18)
    with tier.step(2) as dispatch:
        for layer in range(LAYERS):
            decide(dispatch, layer, np.int32([LAST, [12, 13]]), None)
    assert tier.counters.expert_lookups == 2 * LAYERS * USED
    tier.synchronize()
    assert tier.table[:, 12:].all()


@pytest.mark.parametrize(("can_fetch", "uses"), [(True, 3), (False, 2)])
def test_while_pcie_is_busy_a_copy_takes_several_uses(mixed, can_fetch, uses):
    tier = tier_for(mixed, expert_cache=36, pcie_frac=0.0, foresight_slots=1, foresight_budget=9, adapt_lag=1)
    tier.allocator.sources[LAST] *= can_fetch
    in_slots = [ask(tier, mixed, LAST, predicted=[0, 1])[0] == Placement.SLOT for _ in range(uses + 1)]
    assert not np.any(in_slots[:uses]) and in_slots[uses].all()


def test_a_prompts_experts_go_on_arriving_while_steps_fetch(mixed):
    tier = tier_for(mixed, expert_cache=36, pcie_frac=0.5, adapt_lag=1, adapt_swaps=2)
    prefill.note_routing(tier, np.broadcast_to(LAST, (LAYERS, 20, USED)))
    prefill.end_prefill(tier)
    for _ in range(4):
        ask(tier, mixed, [0, 1])
    assert tier.table[:, LAST].all()


@pytest.mark.parametrize("lag", [1, 2, 4])
def test_a_swap_counts_from_the_step_that_the_lag_names(mixed, lag):
    tier = tier_for(mixed, executor=LateCopies(), expert_cache=6, adapt_lag=lag)
    assert [(ask(tier, mixed, LAST) == Placement.SLOT).all() for _ in range(6)] == [
        dispatch >= lag for dispatch in range(6)
    ]
    assert tier.counters.swaps == 6 and tier.counters.swap_wait_ms > 0


def test_nowait_goes_on_without_a_slow_copy_and_takes_it_when_it_completes(mixed):
    late = LateCopies()
    tier = tier_for(mixed, executor=late, expert_cache=6, adapt_lag="nowait")
    assert not any(ask(tier, mixed, LAST).any() for _ in range(5))
    while late.queued:
        late.queued[0].run()
    assert (ask(tier, mixed, LAST) == Placement.SLOT).all() and tier.counters.swap_wait_ms == 0


def test_nowait_piles_up_no_swaps_behind_slow_pcie(mixed):
    tier = tier_for(mixed, executor=LateCopies(), expert_cache=24, adapt_lag="nowait", adapt_swaps=2)
    wander(tier, mixed, 30)
    assert 0 < tier.copies.under_way() <= 2 * 2  # the last two rounds'


def test_a_round_copies_no_more_than_it_may(mixed):
    tier = tier_for(mixed, expert_cache=12, adapt_swaps=2, adapt_every=3, adapt_decay=0.1, pcie_frac=0.0)
    wander(tier, mixed, 30)
    assert 10 < tier.counters.swaps <= 2 * 10


def test_experts_that_are_kept_after_a_fetch_do_not_count_against_the_limit(mixed):
    tier = tier_for(mixed, expert_cache=24, adapt_swaps=1, pcie_frac=1.0)
    first, second = (ask(tier, mixed, [0, EXPERTS - 1])[:, 1].tolist() for _ in range(2))
    assert (first, second) == ([Placement.FETCH] * LAYERS, [Placement.SLOT] * LAYERS)
    assert tier.counters.swaps == LAYERS


def test_a_prefill_keeps_an_expert_that_its_last_tokens_did_not_use(mixed):
    tier = tier_for(mixed, expert_cache=18)
    prefill.note_routing(tier, np.broadcast_to(LAST, (1, 1, USED)))
    stream(tier, mixed, 0, [0, 1], tokens=30)
    tier.synchronize()
    assert tier.usage.counts[LAST].max() < MARGIN and tier.table[0, LAST].all()


def test_a_fetched_expert_is_kept_without_another_copy(mixed):
    late = LateCopies()
    tier = tier_for(mixed, executor=late, expert_cache=24, pcie_frac=1.0)
    first, second = (ask(tier, mixed, [0, EXPERTS - 1])[:, 1].tolist() for _ in range(2))
    assert (first, second, late.queued) == ([Placement.FETCH] * LAYERS, [Placement.SLOT] * LAYERS, [])
    assert (tier.counters.swaps, tier.counters.foresight_hits) == (LAYERS, 0)


@pytest.mark.parametrize(("layer", "second"), [(0, Placement.SLOT), (1, Placement.FETCH)])
def test_a_copy_serves_the_next_step_too_if_a_layer_two_further_on_can_take_its_slot(tmp_path, layer, second):
    model = load(write_tiny(tmp_path / "even.gguf", "granitemoe", layers=LAYERS, experts=EXPERTS, used=USED))
    tier = tier_for(model, expert_cache=24, foresight_slots=2, foresight_budget=4, pcie_frac=1.0, adapt_swaps=0)
    routed, wrong = [LAST if each == layer else [0, 1] for each in range(LAYERS)], [EXPERTS - 4, EXPERTS - 3]
    placed = [set(ask(tier, model, routed, wrong)[layer].tolist()) for _ in range(3)]
    assert placed == [{Placement.FETCH}, {second}, {Placement.FETCH}]  # the wrong prefetches have overwritten it
    assert not tier.table[:, wrong + LAST].any()


def test_foresight_keeps_to_its_budget_and_its_counters_add_up(mixed):
    tier = tier_for(mixed, expert_cache=24, foresight_slots=3, foresight_budget=2, pcie_frac=0.3, adapt_swaps=0)
    wander(tier, mixed, 40)
    done = tier.counters
    assert done.foresight_hits > 0 and 40 < done.foresight_copies <= 2 * 40
    assert done.cache_hits + done.foresight_hits + done.pcie_fetches + done.cpu_experts == 40 * LAYERS * USED


def test_foresight_that_has_backed_off_is_measured_only_in_its_trials(mixed, monkeypatch):
    measured, learn = [], PcieGovernor.learn
    monkeypatch.setattr(PcieGovernor, "learn", lambda governor, seen: (measured.append(seen), learn(governor, seen)))
    tier = tier_for(mixed, expert_cache=12, pcie_frac=0.0, foresight_slots=2, foresight_budget=None)
    for _ in range(2):  # once to back off, and once to count
        measured.clear()
        for _ in range(2 * TRIAL_EVERY):
            ask(tier, mixed, [0, 1], predicted=LAST)
    assert [(int(seen.predicted.sum()), seen.predicted_used) for seen in measured] == [(LAYERS - 1, 0)] * 2


def test_the_slots_that_foresight_gives_up_go_to_the_cache(mixed):
    tier = tier_for(mixed, expert_cache=24, pcie_frac=0.0, foresight_slots=6, foresight_budget=None)
    before = tier.describe()["slots"]["cached"]
    rng = np.random.default_rng(0)
    for _ in range(4 * TRIAL_EVERY - 8):
        ask(tier, mixed, rng.permutation(EXPERTS - USED)[:USED], predicted=LAST)
    assert tier.describe()["governor"]["ahead_slots"] == 0 and tier.describe()["slots"]["cached"] >= before + 4


def test_a_static_cache_keeps_its_experts_through_steps_and_prompts(mixed):
    tier = tier_for(mixed, expert_cache=15, adapt_swaps=0, pcie_frac=0.5)
    first = tier.table != 0
    wander(tier, mixed, 5)
    prefill.note_routing(tier, np.full((LAYERS, 5, USED), LAST))
    resize(tier, 0.4)
    resize(tier, 1)
    prefill.end_prefill(tier)
    tier.synchronize()
    assert np.array_equal(tier.table != 0, first)


@pytest.mark.parametrize("kept", [1, 0])
def test_a_prompt_warms_the_cache(mixed, kept):
    tier = tier_for(mixed, expert_cache=6)
    resize(tier, kept)
    resize(tier, 1)
    prefill.note_routing(tier, np.full((LAYERS, 5, USED), LAST))
    prefill.end_prefill(tier)
    tier.synchronize()
    assert [np.flatnonzero(row).tolist() for row in tier.table] == [LAST] * LAYERS


@pytest.mark.parametrize("ram_mode", ["pinned", "resident"])
def test_what_a_prefill_streams_and_wants_is_kept_without_crossing_pcie_again(mixed, ram_mode):
    late = LateCopies()
    tier = tier_for(mixed, executor=late, expert_cache=36, ram_mode=ram_mode, verify=True)
    assert stream(tier, mixed, LAYERS - 1, LAST) == len(LAST) and not late.queued
    assert (ask(tier, mixed, LAST)[-1] == Placement.SLOT).all() and tier.counters.verified_ok == 36 + len(LAST)


def test_a_prefill_keeps_nothing_in_place_of_an_expert_that_it_has_yet_to_run(mixed):
    tier = tier_for(mixed, expert_cache=18)
    for pair in (
        [0, 1],
        [2, 3],
        [4, 5],
    ):  # leaves the last layer's cached experts, of the first one's size, the least wanted
        ask(tier, mixed, [pair, [0, 1], [0, 1]])
    later = tier.table[1:].copy()
    assert stream(tier, mixed, 0, LAST) == len(LAST)
    assert np.array_equal(tier.table[1:], later)


def test_a_prefill_keeps_no_more_than_its_tokens_could_have_swapped(mixed):
    kept = [stream(tier_for(mixed, expert_cache=18, adapt_swaps=1), mixed, 0, LAST, tokens) for tokens in (4, 5, 20)]
    assert kept == [0, 1, 2]


def test_borrowed_slots_are_refilled_at_the_pace_of_the_swaps(mixed):
    tier = tier_for(mixed, expert_cache=15, adapt_swaps=2, adapt_lag=1)
    resize(tier, 0.5)
    assert np.count_nonzero(tier.table) == tier.slots == 7
    resize(tier, 1)
    prefill.note_routing(tier, np.broadcast_to(np.arange(8).reshape(-1, USED), (LAYERS, 8 // USED, USED)))
    prefill.end_prefill(tier)
    assert tier.describe()["copies_under_way"] == 2
    wander(tier, mixed, 10)
    tier.synchronize()
    assert np.count_nonzero(tier.table) == 15


def test_a_shrinking_cache_keeps_the_most_wanted_experts_wherever_they_were(mixed):
    tier = tier_for(mixed, expert_cache=24, adapt_lag=1)
    for _ in range(6):
        ask(tier, mixed, LAST)
    resize(tier, 0.25)
    assert [np.flatnonzero(row).tolist() for row in tier.table] == [LAST] * LAYERS
    assert_all_is_as_named(mixed, tier)


def test_experts_without_a_host_copy_leave_last_run_from_the_file_and_come_back_first(mixed):
    tier = tier_for(mixed, expert_cache=36, ram_mode="resident")
    vram_only = tier.allocator.host_of == NONE
    resize(tier, (np.count_nonzero(vram_only) + 2) / 36)
    assert tier.allocator.table[vram_only].all()
    resize(tier, 0.1)
    assert not tier.allocator.table[vram_only].all()
    assert_all_is_as_named(mixed, tier)
    resize(tier, 1)
    tier.refill()
    tier.synchronize()
    assert tier.allocator.table[vram_only].all()


@pytest.mark.parametrize("pcie_frac", [0, 0.5])
def test_a_cache_that_shrinks_past_its_last_host_copy_goes_on_adapting(mixed, pcie_frac):
    tier = tier_for(mixed, executor=LateCopies(), expert_cache=36, ram_mode="resident", pcie_frac=pcie_frac)
    resize(tier, 0.7)
    tier.refill()
    allocator = tier.allocator
    assert (allocator.host_of[allocator.is_cached] == NONE).all()
    for wanted in LAST, [EXPERTS - 4, EXPERTS - 3], [0, 1]:
        for _ in range(40):
            ask(tier, mixed, wanted)
        assert allocator.is_cached.reshape(LAYERS, EXPERTS)[:, wanted].all()
    resize(tier, 1)
    tier.refill()
    tier.synchronize()
    assert allocator.table[allocator.host_of == NONE].all()
    assert_all_is_as_named(mixed, tier)


def test_past_the_lock_limit_each_layer_has_the_same_share_pinned(mixed):
    class Gpu(SpoilingSlots):
        reaches_pageable_ram, pinned = False, 0

        def pin(self, store):
            self.pinned += store.nbytes
            return store.ctypes.data

    gpu, half = Gpu(), cache_bytes(mixed, mixed.expert_count) / 2
    tier = tier_for(mixed, gpu, ram_mode="pinned", lock_limit=half / 2**30)
    assert gpu.pinned == half and not tier.notices
    assert np.count_nonzero(tier.dispatch.sources, axis=1).tolist() == [EXPERTS // 2] * LAYERS
    assert_all_is_as_named(mixed, tier)


def test_a_full_cache_adapts_while_it_is_shrunk_and_becomes_full_again(mixed):
    tier = tier_for(mixed, expert_cache=mixed.expert_count, adapt_lag=1)
    resize(tier, 0.25)
    assert [(ask(tier, mixed, LAST) == Placement.SLOT).all() for _ in range(4)][::3] == [False, True]
    resize(tier, 1)
    tier.refill()
    tier.synchronize()
    assert tier.table.all() and not tier.has_misses


def test_memory_that_does_not_come_back_is_not_used(mixed):
    memory = SpoilingSlots()
    tier = tier_for(mixed, memory, expert_cache=24)
    resize(tier, 0.5)
    memory.resize = lambda address, size: memory.sizes[address]
    resize(tier, 1)
    assert tier.slots == 12


def test_the_next_start_begins_with_the_experts_that_were_in_demand(mixed):
    tier = tier_for(mixed, expert_cache=6)
    for _ in range(20):
        ask(tier, mixed, LAST)
    tier.close()
    assert tier_for(mixed, expert_cache=6).table[:, LAST].all()


def test_resident_mode_follows_the_conversation_with_fewer_host_copies_than_experts(mixed):
    settings = {"expert_cache": 30, "ram_mode": "resident", "verify": True, "adapt_decay": 0.7}
    tier = tier_for(mixed, **settings)
    assert host_copy_bytes(mixed, Settings(**settings)) < cache_bytes(mixed, mixed.expert_count) * 0.7
    for expert in range(0, EXPERTS, 2):
        assert [ask(tier, mixed, [expert, expert + 1]).all() for _ in range(12)][-1]
    assert_all_is_as_named(mixed, tier)
    assert tier.counters.verified_ok > 30 + tier.counters.swaps  # the write-backs too


def test_an_expert_keeps_its_host_copy_until_it_is_used_again_and_a_next_victim_lacks_one(mixed):
    tier = tier_for(mixed, expert_cache=30, ram_mode="resident", adapt_lag=1)
    incoming = np.arange(LAYERS) * EXPERTS + EXPERTS - 1
    for routed in [0, EXPERTS - 1], [0, 1], [0, 1]:
        ask(tier, mixed, routed)
    assert tier.allocator.is_cached[incoming].all() and (tier.allocator.host_of[incoming] != host_copies.NONE).all()
    for _ in range(3):
        ask(tier, mixed, [0, EXPERTS - 1])
    assert (tier.allocator.host_of[incoming] != host_copies.NONE).all()
    for newcomer in np.repeat(range(EXPERTS - 5, EXPERTS - 1), 3):  # they take the places of the evictable ones
        ask(tier, mixed, [newcomer, EXPERTS - 1])
    assert (tier.allocator.host_of[incoming] == host_copies.NONE).all()


def test_resident_mode_exchanges_host_copies_only_while_the_device_is_busy(mixed):
    tier, changes = tier_for(mixed, expert_cache=30, ram_mode="resident", adapt_decay=0.7), []
    move = tier.host_copies.move
    tier.host_copies.move = lambda *arguments: (changes.append(tier.allocator.in_step), move(*arguments))
    for expert in np.repeat(range(0, EXPERTS, 2), 12):
        ask(tier, mixed, [expert, expert + 1])
    assert len(changes) > 4 and all(changes)


@pytest.mark.parametrize("ram_mode", ["resident", "disk"])
def test_a_write_back_follows_the_end_of_a_step_that_does_not_wait_for_it(mixed, ram_mode):
    """The later of two stages could never end if the host waited for that in the middle of it."""
    marks = []

    class Marking(RamSlots):
        def mark(self):
            return tier.cache.steps

        def copy(self, pieces):
            super().copy_back(pieces)

        def copy_back(self, pieces, after=None):
            marks.append((after, tier.cache.steps))
            super().copy_back(pieces)

    budget = {"ram_cache": cache_bytes(mixed, 30) / 2**30} if ram_mode == "disk" else {}
    chosen = {"expert_cache": 30, "ram_mode": ram_mode, "adapt_decay": 0.7, "adapt_lag": 1, **budget}
    tier = tier_for(mixed, Marking(), LateCopies(), **chosen)
    for expert in np.repeat(range(0, EXPERTS, 2), 12):
        ask(tier, mixed, [expert, expert + 1])
    waits = [awaited_in - started_in for started_in, awaited_in in marks if started_in is not None]
    assert len(waits) > 2 and min(waits) > 0


def test_a_small_write_back_does_not_make_a_step_wait_for_the_burst_before_it(mixed):
    """One thread copies them in order."""
    tier = tier_for(mixed, executor=LateCopies(), expert_cache=30, ram_mode="resident", adapt_swaps=1)
    allocator = tier.allocator
    experts = np.flatnonzero(allocator.is_cached & next(iter(tier.cache.by_size.values())).fits)
    leaving, arriving = experts[allocator.host_of[experts] != NONE], experts[allocator.host_of[experts] == NONE]
    tier.is_frozen = True  # so that the steps start no others
    for part in slice(0, 2), slice(2, 3):
        tier.cache.send(allocator.start_write_back(leaving[part], arriving[part]), False)
    written = []
    for _ in range(8):
        ask(tier, mixed, LAST)
        written.append(np.count_nonzero(allocator.host_of[arriving[:3]] != NONE))
    assert written == [0] * 4 + [3] * 4


def test_a_step_keeps_every_host_copy_that_it_may_read(mixed):
    allocator = (tier := tier_for(mixed, expert_cache=30, ram_mode="resident")).allocator
    of_a_miss = allocator.host_of[~allocator.is_cached][:1]
    arriving = np.flatnonzero(allocator.host_of == host_copies.NONE)[:1]
    with pytest.raises(EngineFault, match="during a decode step"), tier.step(1):
        allocator.start_write_back_to(of_a_miss, arriving)


def test_verify_catches_one_wrong_byte_and_goes_on_refusing(mixed):
    class Flaky(RamSlots):
        spoils = False

        def copy(self, pieces):
            super().copy(pieces)
            if self.spoils:
                ctypes.c_uint8.from_address(int(pieces[-1, 0] + pieces[-1, 2] - 1)).value ^= 1

    memory = Flaky()
    tier = tier_for(mixed, memory, expert_cache=6, verify=True, adapt_lag=1)
    memory.spoils = True
    ask(tier, mixed, LAST)
    for _ in range(2):
        with pytest.raises(EngineFault, match="differed from the file"):
            ask(tier, mixed, LAST)
    assert (tier.counters.verified_ok, tier.counters.verified_bad) == (10, 2)


@pytest.mark.parametrize("copier", [{"pcie_frac": 1.0}, {"foresight_slots": 1, "foresight_budget": 9}])
def test_verify_checks_the_copies_that_a_step_makes_itself(mixed, copier):
    tier = tier_for(mixed, expert_cache=24, adapt_swaps=0, verify=True, **copier)
    with pytest.raises(EngineFault, match="differed from the file"), tier.step(1) as dispatch:
        for layer in range(LAYERS):  # and it copies nothing
            decide(dispatch, layer, np.array([LAST]), np.array([LAST]) if layer + 1 < LAYERS else None)


def test_verify_sees_every_fetch_though_they_outnumber_the_staging_slots(mixed):
    tier = tier_for(mixed, expert_cache=12, adapt_swaps=0, verify=True, pcie_frac=1.0)
    before = tier.counters.verified_ok
    ask(tier, mixed, LAST)
    assert 0 < tier.counters.pcie_fetches == tier.counters.verified_ok - before < LAYERS * USED


@pytest.mark.parametrize(
    ("mode", "slots", "is_released"), [("resident", 24, True), ("mmap", LAYERS * EXPERTS, True), ("mmap", 24, False)]
)
def test_loading_reports_progress_and_lets_go_of_the_file_as_it_goes(mixed, monkeypatch, mode, slots, is_released):
    held, most_held, stages, pieces = set(), [], {}, host_copies.HostCopies.pieces

    def copying(self, experts, targets):
        held.update(mixed.layers[layer].moe.experts.up for layer in experts // EXPERTS)
        most_held.append(len(held))
        return pieces(self, experts, targets)

    monkeypatch.setattr(host_copies.HostCopies, "pieces", copying)
    monkeypatch.setattr(host_copies.paging, "release", held.discard)
    monkeypatch.setattr("greenroom.experts.tier._FIRST_FILL_CHUNK", 4)
    settings = Settings(ram_mode=mode, expert_cache=slots)
    ExpertTier(mixed, settings, RamSlots()).load(lambda stage, done, total: stages.update({stage: done / total}))
    assert (max(most_held), len(held)) == ((1, 0) if is_released else (LAYERS, LAYERS))
    assert stages == {"Filling the expert cache": 1} | ({"Loading experts into RAM": 1} if mode == "resident" else {})


def test_host_copies_let_go_of_the_file_that_they_were_copied_from(mixed, monkeypatch):
    released = set()
    monkeypatch.setattr(host_copies.paging, "release", released.add)
    tier_for(mixed, expert_cache=0, ram_mode="pinned")
    assert released == {matrix for layer in mixed.layers for matrix in layer.moe.experts.matrices}


@pytest.mark.parametrize(("mode", "reads_ahead"), [("mmap", True), ("pinned", False)])
def test_a_copy_from_the_file_asks_for_all_its_pages_first(mixed, monkeypatch, mode, reads_ahead):
    asked = []
    monkeypatch.setattr(host_copies.paging, "read_ahead", asked.extend)
    tier_for(mixed, expert_cache=6, ram_mode=mode)
    assert sum(size for _, _, size in asked) == (cache_bytes(mixed, 6) if reads_ahead else 0)


@pytest.mark.parametrize("mode", ["pinned", "resident"])
def test_memory_that_cannot_be_had_or_pinned_is_done_without_and_named(mixed, mode, monkeypatch):
    class Unlockable(RamSlots):
        reaches_pageable_ram = False

        def pin(self, store):
            return False

    fresh, grants = paging.fresh_pages, iter([True, False, True])
    monkeypatch.setattr(paging, "fresh_pages", lambda size: fresh(size) if next(grants) else None)
    tier = tier_for(mixed, Unlockable(), expert_cache=12, ram_mode=mode, pcie_frac=1.0)
    assert ["no RAM" in tier.notices[0], "page-lock" in tier.notices[1]] == [True, True]
    wander(tier, mixed, 20)
    assert_all_is_as_named(mixed, tier)
    assert tier.counters.pcie_fetches == 0 < tier.counters.swaps


def test_where_ram_runs_out_the_slots_have_theirs_and_host_copies_give_way(mixed, monkeypatch):
    left, fresh = [cache_bytes(mixed, mixed.expert_count)], paging.fresh_pages

    def take(size):
        if fits := size <= left[0]:
            left[0] -= size
        return fits

    class Scarce(RamSlots):
        def allocate(self, size):
            return super().allocate(size if take(size) else 2**62)

    monkeypatch.setattr(paging, "fresh_pages", lambda size: fresh(size) if take(size) else None)
    tier = tier_for(mixed, Scarce(), expert_cache=12, ram_mode="pinned")
    assert tier.slots == 12 and "no RAM" in tier.notices[0]


def test_a_step_copies_from_where_the_gpu_finds_a_host_copy(mixed):
    class Elsewhere(RamSlots):
        reaches_pageable_ram = False

        def pin(self, store):
            return store.ctypes.data + 2**50

    tier = tier_for(mixed, Elsewhere(), expert_cache=12, ram_mode="pinned", pcie_frac=1.0)
    absent = tier.allocator.table == 0
    assert (
        absent.any() and (tier.allocator.sources == (tier.host_copies.addresses[..., 0].ravel() + 2**50) * absent).all()
    )


def test_closing_saves_the_profile_and_reports_a_stuck_copy_that_no_step_waited_for(mixed, monkeypatch, tmp_path):
    memory, began, freed = RamSlots(), threading.Event(), threading.Event()
    tier = tier_for(mixed, memory, expert_cache=6, adapt_lag="nowait")
    monkeypatch.setattr(tier.copies._to_slots, "_timeout_s", 0.01)
    monkeypatch.setattr(memory, "copy", lambda pieces: (began.set(), freed.wait(60)))
    for _ in range(3):
        ask(tier, mixed, LAST)
    assert began.wait(60)
    with pytest.raises(EngineFault, match="did not finish"):
        tier.close()
    freed.set()
    assert any(tmp_path.glob("profiles/*"))


def test_closing_does_not_wait_for_a_write_back_behind_a_step_that_never_ended(mixed, monkeypatch):
    monkeypatch.setattr(copy_queue, "TIMEOUT_S", 2)
    memory, began, freed = RamSlots(), threading.Event(), threading.Event()
    tier = tier_for(mixed, memory, expert_cache=30, ram_mode="resident", adapt_decay=0.7)
    monkeypatch.setattr(memory, "copy", partial(RamSlots.copy_back, memory))
    monkeypatch.setattr(memory, "copy_back", lambda pieces, after: (began.set(), freed.wait(60)))
    for expert in np.repeat(range(0, EXPERTS, 2), 12):
        ask(tier, mixed, [expert, expert + 1])
        if not tier.allocator.slot_leases.are_clear(tier.allocator.slot_of[tier.allocator.host_of == NONE]).all():
            break
    assert began.wait(60)
    memory.is_stuck = True
    try:
        tier.close()  # or it would blame the disk, after as long again
    finally:
        freed.set()


def test_neither_a_step_nor_closing_waits_for_a_stuck_copy(mixed, monkeypatch):
    memory, freed, done = RamSlots(), threading.Event(), []
    tier = tier_for(mixed, memory, expert_cache=6, adapt_lag=1)
    monkeypatch.setattr(copy_queue, "TIMEOUT_S", 0.01)
    monkeypatch.setattr(memory, "copy", lambda pieces: done.append(freed.wait(20)))
    ask(tier, mixed, LAST)
    with pytest.raises(EngineFault, match="did not finish"):
        ask(tier, mixed, LAST)
    tier.close()
    assert not done
    freed.set()
