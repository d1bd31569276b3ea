from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from greenroom.hardware.description import load_hardware
from greenroom.hub.catalogue import find
from greenroom.planner.tuning import alternatives, search
from greenroom.progress import silent

OPTIONS = [{"pool_workers": 6}, {"pcie_frac": 0.0}, {"adapt_lag": "nowait"}, {"adapt_swaps": 80}, {"pool_workers": 3}]


def options(name, overrides, **changes):
    hardware = replace(load_hardware(Path(__file__).parents[1] / "hardware" / "machines" / f"{name}.json"), **changes)
    return alternatives(hardware, find("flash-next-q2_0").outline(), overrides)


def pc(factors, drift=1.0, lucky=None):
    """Each setting multiplies the speed by its factor, and each timing by `drift`. The timing `lucky` is a fluke."""
    timings = count()

    def tok_s(changes):
        speed = 50 * drift ** (number := next(timings)) * (1.5 if number == lucky else 1)
        for change in changes.items():
            speed *= factors.get(change, 1)
        return speed

    return tok_s


def test_only_settings_that_matter_and_were_not_given_are_tried():
    def names(*arguments):
        return {name for option in options(*arguments) for name in option}

    for name in "5070-12gb", "2060s-8gb-pcie3x8":
        assert names(name, {}) == {"pool_workers", "pcie_frac", "foresight_slots", "adapt_lag", "adapt_swaps"}
    assert names("5070-12gb", {"pool_workers": 4, "ram_mode": "mmap"}) == {"adapt_lag", "adapt_swaps"}
    assert names("no-gpu-16gb", {}) == {"pool_workers"}
    assert names("4090-48gb", {}) == set()
    assert options("5070-12gb", {}, physical_cores=14)[0] == {"pool_workers": 13}


@pytest.mark.parametrize("drift", [0.98, 1, 1.02])
def test_gains_above_3_percent_are_kept_and_add_up_while_the_pc_drifts(drift):
    factors = {("pool_workers", 6): 1.06, ("pool_workers", 3): 1.2, ("adapt_swaps", 80): 1.1, ("pcie_frac", 0.0): 1.02}
    tuned = search(OPTIONS, pc(factors, drift), lambda: True, silent)
    assert tuned.settings == {"pool_workers": 3, "adapt_swaps": 80}
    assert tuned.gain == pytest.approx(0.32, abs=0.005)
    assert [trial.gain for trial in tuned.tried] == pytest.approx([0.06, 0.02, 0, 0.1, 0.2], abs=0.005)


@pytest.mark.parametrize("lucky", [None, *range(9)])
@pytest.mark.parametrize("drift", [0.9, 1.1])
def test_neither_drift_nor_a_fluke_passes_for_a_gain(drift, lucky):
    tuned = search(OPTIONS, pc({}, drift, lucky), lambda: True, silent)
    assert (tuned.settings, tuned.gain) == ({}, 0)


def test_when_time_is_up_the_best_so_far_is_confirmed_and_the_rest_are_named():
    reports = []
    tuned = search(OPTIONS, pc({("pcie_frac", 0.0): 1.1}), lambda: False, lambda *report: reports.append(report[1:]))
    assert (tuned.settings, tuned.untried) == ({"pcie_frac": 0.0}, OPTIONS[2:])
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1]
