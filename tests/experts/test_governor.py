"""The governor, fed made-up measurements of PCIe and thread pools of known speed."""

import numpy as np
import pytest

from greenroom.experts.dispatch import Timestamp
from greenroom.experts.layout import layouts
from greenroom.experts.pcie_governor import TRIAL_EVERY, Measurement, PcieGovernor
from greenroom.settings import Settings
from tests.support.tiers import LAYERS


def after_measuring(model, pcie_ns, pool_ns, idle_ns, used, governor=None, **given):
    """Each is the time for one expert. In every layer one is fetched, one is prefetched and one runs on the CPU.

    `pcie_ns` may have one for each layer.
    """
    settings = Settings(**{"device": "cuda", "expert_cache": 24, "pcie_frac": None, "foresight_slots": 2} | given)
    governor = governor or PcieGovernor(model, settings, can_copy=True)
    sizes = np.array([layout.nbytes for layout in layouts(model)])
    scale, timeline, now = sizes / sizes.mean(), np.zeros((LAYERS, len(Timestamp)), np.int64), 10**9
    for layer, copy_ns in enumerate(np.array(pcie_ns) * scale):
        timeline[layer] = now + np.array([0, 0, copy_ns, -copy_ns, 0])
        now += copy_ns + idle_ns
    ones = np.ones(LAYERS, np.int64)
    for _ in range(80):
        governor.learn(Measurement(timeline, ones, ones, used * LAYERS, ones, pool_ns * LAYERS, 4, 0))
    return governor


@pytest.mark.parametrize(("pcie_ns", "share"), [(30_000, 0.6), (255_000, 0.15)])
def test_the_share_follows_the_rates(mixed, pcie_ns, share):
    assert after_measuring(mixed, pcie_ns, 45_000, 60_000, 1).share == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(
    ("pcie_ns", "idle_ns", "used", "slots"),
    [(30_000, 60_000, 0.8, 2), (30_000, 30_000, 0.8, 1), (30_000, 60_000, 0.1, 0), (230_000, 60_000, 0.9, 0)],
    ids=["good", "little idle time", "poor predictions", "slow pcie"],
)
def test_look_ahead_gets_only_the_copies_that_pay(mixed, pcie_ns, idle_ns, used, slots):
    assert after_measuring(mixed, pcie_ns, 45_000, idle_ns, used).ahead.tolist() == [0, slots, slots]


@pytest.mark.parametrize(
    ("given", "idle_ns", "slots"),
    [({}, 33_000, 1), ({}, 20_000, 0), ({"device": "cpu"}, 33_000, 0), ({"pcie_frac": 0}, 22_500, 0)],
)
def test_a_prefetch_may_end_a_little_late_where_a_gpu_fetches(mixed, given, idle_ns, slots):
    assert after_measuring(mixed, 50_000, 40_000, idle_ns, 0.8, **given).ahead.tolist() == [0, slots, slots]


@pytest.mark.parametrize(("given", "slots"), [({}, 1), ({"pcie_frac": 0}, 0), ({"device": "cpu"}, 0)])
@pytest.mark.parametrize("unslowed", range(LAYERS))
def test_swaps_that_slow_pcie_do_not_stop_the_prefetches_of_a_gpu_that_fetches(mixed, given, slots, unslowed):
    def ahead(pcie_ns):
        return after_measuring(mixed, pcie_ns, 40_000, 45_000, 0.8, **given).ahead.max()

    partly = [50_000 if layer == unslowed else 120_000 for layer in range(LAYERS)]
    assert [ahead(50_000), ahead(partly), ahead(120_000)] == [1, slots, 0]


def test_foresight_that_has_backed_off_is_tried_now_and_then_and_can_return(mixed):
    governor = after_measuring(mixed, 30_000, 45_000, 60_000, 0)
    assert not governor.recent.any()
    assert sum(governor.ahead_slots_for(dispatch).any() for dispatch in range(4 * TRIAL_EVERY)) == 4
    assert after_measuring(mixed, 30_000, 45_000, 60_000, 0.9, governor).ahead.any()


def test_given_settings_are_left_alone(mixed):
    governor = after_measuring(mixed, 230_000, 45_000, 60_000, 0, pcie_frac=0.75, foresight_budget=3)
    assert {governor.share_for(dispatch) for dispatch in range(2 * TRIAL_EVERY)} == {0.75}
    assert {int(governor.ahead_slots_for(dispatch).sum()) for dispatch in range(5)} == {3}
