"""No timing puts other bytes in a slot than its expert's, and it is the leases that see to it."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from greenroom.experts import prefill
from greenroom.experts.allocator import Leases, Role, SlotAllocator
from greenroom.experts.dispatch import Placement
from greenroom.experts.host_copies import NONE
from greenroom.experts.layout import layouts
from tests.support.tiers import (
    EXPERTS,
    LAYERS,
    USED,
    Cancelled,
    LateCopies,
    ask,
    assert_all_is_as_named,
    mixed_model,
    resize,
    stream,
    tier_for,
)

SEEDS = st.integers(0, 2**16)
OPTIONS = {  # leases have most to do where host copies move and copies may be late, so those values come more often
    "expert_cache": [12, 18, 30, 47],
    "ram_mode": ["resident", "resident", "resident", "pinned", "mmap"],
    "adapt_lag": [1, 2, 5, "nowait", "nowait"],
    "adapt_every": [1, 2],
    "adapt_swaps": [0, 2, 50, 50],
    "pcie_frac": [0.0, 0.5, None],
    "foresight_slots": [0, 1, 3],
    "foresight_ahead": ["off", "on"],
    "foresight_budget": [2, 9],
}


def some_routing(rng, topic):
    return np.array([(topic + rng.permutation(7)[:USED]) % EXPERTS for _ in range(LAYERS)])


def drive_at_random(model):
    seen = set()

    class Tier(RuleBasedStateMachine):
        was_shrunk = False

        @initialize(seed=SEEDS)
        def start(self, seed):
            self.rng = np.random.default_rng(seed)
            self.chosen = {name: values[self.rng.integers(len(values))] for name, values in OPTIONS.items()}
            self.copies = LateCopies()
            self.tier = tier_for(model, executor=self.copies, adapt_decay=0.6, **self.chosen)

        @rule(topic=st.integers(0, EXPERTS), count=st.integers(1, 6))
        def steps(self, topic, count):
            for _ in range(count):
                ask(self.tier, model, some_routing(self.rng, topic), some_routing(self.rng, topic))
                self.copies_complete(self.rng.integers(0, 9, self.rng.integers(3)).tolist())

        @rule(topic=st.integers(0, EXPERTS), count=st.integers(2, 8))
        def steps_overtake_their_copies(self, topic, count):
            routed = some_routing(self.rng, topic)
            for _ in range(count):
                ask(self.tier, model, routed)
            self.copies_complete([0] * len(self.copies.queued))  # the newest first

        @rule(layer=st.integers(0, LAYERS - 1))
        def cancelled_step(self, layer):
            with suppress(Cancelled):
                ask(self.tier, model, some_routing(self.rng, 0), cancel_at=layer)

        @rule(which=st.lists(SEEDS, min_size=1, max_size=3))
        def copies_complete(self, which):
            for number in which:
                if self.copies.queued:
                    self.copies.queued[-1 - number % len(self.copies.queued)].run()

        @rule(share=st.floats(0, 1), topic=st.integers(0, EXPERTS), ends=st.booleans())
        def prompt(self, share, topic, ends):
            resize(self.tier, share)
            self.was_shrunk = True
            seen.add("borrowing")
            prefill.note_routing(self.tier, some_routing(self.rng, topic)[:, None])
            if ends:
                resize(self.tier, 1)
                prefill.end_prefill(self.tier)
                self.was_shrunk = False

        @rule(layer=st.integers(0, LAYERS - 1), topic=st.integers(0, EXPERTS))
        def streamed_layer(self, layer, topic):
            if self.tier.adapts and stream(self.tier, model, layer, some_routing(self.rng, topic)[layer]):
                seen.add("keeping")

        @invariant()
        def every_place_holds_its_expert(self):
            assert_all_is_as_named(model, self.tier)

        @invariant()
        def an_expert_outside_the_cache_has_a_host_copy(self):
            allocator = self.tier.allocator
            may_use_file = self.chosen["ram_mode"] == "mmap" or self.was_shrunk
            assert may_use_file or (allocator.host_of[~allocator.is_cached] != NONE).all()
            if (allocator.host_of[self.tier.host_copies.first_experts] == NONE).any():
                seen.add("exchanges")
            seen.update(name for name, count in vars(self.tier.counters).items() if count)

    quick = settings(
        max_examples=150,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Tier, settings=quick)
    assert seen >= {"swaps", "exchanges", "foresight_copies", "foresight_hits", "pcie_fetches", "borrowing", "keeping"}


def replay_the_race(model):
    """A Foresight copy is queued, an exchange wants that expert's host copy, and only then does the copy run."""
    copies = LateCopies()
    foresight = {"foresight_slots": 1, "foresight_ahead": "off", "foresight_budget": 9}
    tier = tier_for(model, executor=copies, expert_cache=12, ram_mode="resident", adapt_every=2, **foresight)
    allocator, late = tier.allocator, EXPERTS - 1
    ask(tier, model, [0, 1])
    ask(tier, model, [0, late])  # no round of swaps follows this step, so the miss is left to Foresight
    assert allocator.role[allocator.slot_of[late]] == Role.PREFETCHED
    host_copies = allocator.host_of.copy()
    for _ in range(8):  # it joins the cache and becomes the most wanted, whose host copy an exchange takes first
        ask(tier, model, [0, late])
    assert allocator.is_cached[late] and not tier.table[0, late]
    tier.synchronize()
    assert_all_is_as_named(model, tier)
    assert tier.table[0, late]
    for _ in range(8):
        ask(tier, model, [0, late])
    assert host_copies[late] != NONE and allocator.host_of[late] == NONE, "the exchange was only put off"
    assert_all_is_as_named(model, tier)


def refill_a_slot_early(model):
    """An expert loses its slot before its copy has run, another wants a slot, and the older copy runs last."""
    copies = LateCopies()
    tier = tier_for(model, executor=copies, expert_cache=12, adapt_swaps=0)
    allocator, slots = tier.allocator, tier.cache.by_size[layouts(model)[0].nbytes].slots
    allocator.evict(np.array(slots[:2]))
    for expert in EXPERTS - 1, EXPERTS - 2:
        slot = allocator.free(slots)[:1]
        tier.copies.add(allocator.start_filling(slot, np.array([expert]), Role.CACHED), 0, awaited=False)
        if expert == EXPERTS - 1:
            allocator.evict(slot)
    tier.copies.start_all()
    for copy in copies.queued[::-1]:
        copy.run()
    tier.synchronize()
    assert tier.table[0, EXPERTS - 2] and not tier.table[0, EXPERTS - 1]
    assert_all_is_as_named(model, tier)


SCENARIOS = [drive_at_random, replay_the_race, refill_a_slot_early]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_slot_holds_only_its_expert(mixed, scenario):
    scenario(mixed)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_without_leases_it_does_not(mixed, scenario, monkeypatch):
    monkeypatch.setattr(Leases, "take", lambda self, places: None)
    monkeypatch.setattr(Leases, "give_back", lambda self, places: None)
    monkeypatch.setattr(SlotAllocator, "_require", lambda *_: None)  # or it may notice before any bytes are spoilt
    with pytest.raises(AssertionError, match="other bytes"):
        scenario(mixed)


@pytest.mark.parametrize("ram_mode", ["pinned", "resident"])
def test_no_copy_is_overwritten_before_its_second_use(tmp_path, ram_mode):
    model, rng, second_uses = mixed_model(tmp_path, layers=8), np.random.default_rng(0), 0
    chosen = {"expert_cache": 56, "foresight_slots": 3, "foresight_budget": 24, "pcie_frac": 0.5}
    tier = tier_for(model, executor=LateCopies(), ram_mode=ram_mode, **chosen)
    for step in range(200):
        routed, predicted = (np.array([rng.permutation(9)[:USED] for _ in range(8)]) for _ in range(2))
        had_slot = tier.table[np.arange(8)[:, None], routed] != 0
        with suppress(Cancelled):
            placement = ask(tier, model, routed, predicted, rng.integers(8) if step % 11 == 0 else None)
            is_unforeseen = (routed[..., None] != predicted[:, None]).all(-1)
            second_uses += np.count_nonzero((placement == Placement.SLOT) & ~had_slot & is_unforeseen)
        if step % 37 == 0:
            resize(tier, rng.random())
            resize(tier, 1)
            prefill.end_prefill(tier)
    assert second_uses > 100
    assert_all_is_as_named(model, tier)
