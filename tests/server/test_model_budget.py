"""The memory that a front's models share, and for how long one stays."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from greenroom.errors import UserError
from greenroom.hardware.description import load_hardware
from greenroom.hub.installed import Installed
from greenroom.planner.memory import ram_budget
from greenroom.server.errors import InvalidField
from greenroom.server.front.budget import Budget, Footprint
from greenroom.server.front.keep_alive import keep_alive_seconds
from greenroom.server.gpu_lock import lock_gpu

PC = load_hardware(Path(__file__).parents[1] / "hardware" / "machines" / "5070-12gb.json")


@pytest.fixture
def model(tiny_granite, monkeypatch):
    monkeypatch.setattr("greenroom.hardware.probe.probe", lambda: PC)
    return Installed("tiny", tiny_granite, 0, 0, "Greenroom", False, None)


def test_models_leave_until_the_ram_suffices_and_no_more(model, monkeypatch):
    budget = Budget({"device": "cpu"}, max_models=9, for_chat=False)
    new = budget.footprint(model, [])
    room = ram_budget(PC) + 2**29 - new.ram_bytes  # with a quarter of the 2 GiB that a plan leaves
    halves = [Footprint(room // 2, False)] * 2
    assert new.ram_bytes > model.path.stat().st_size and budget.in_the_way(new, halves) == []
    assert budget.in_the_way(new, [Footprint(2, False), *halves]) == [0]
    assert budget.in_the_way(new, [Footprint(2, False), Footprint(room + 1, False)]) == [1]

    monkeypatch.setattr("greenroom.hardware.probe.probe", lambda: replace(PC, ram_free_bytes=2**20))
    assert budget.footprint(model, halves) == new  # what they hold is not taken for other programs'
    with pytest.raises(UserError, match="RAM"):
        budget.footprint(model, [])


def test_a_small_embedding_model_fits_beside_one_that_takes_all_that_a_plan_may(model):
    budget = Budget({}, max_models=9, for_chat=False)
    small = budget.footprint(replace(model, embeds=True, size_bytes=50_000_000), [])
    assert budget.in_the_way(small, [Footprint(ram_budget(PC), True)]) == []


def test_the_gpu_holds_one_model_and_not_beside_another_server(model):
    budget = Budget({}, max_models=9, for_chat=True)
    new = budget.footprint(model, [])
    assert new.on_gpu and budget.in_the_way(new, [Footprint(1, False), Footprint(1, True)]) == [1]
    with lock_gpu() as publish:
        publish("http://127.0.0.1:1")
        assert budget.footprint(model, [new]) == new  # its own child has the lock
        with pytest.raises(UserError, match=r"already serving at http://127\.0\.0\.1:1 "):
            budget.footprint(model, [])


def test_keep_alive_is_read_as_ollama_does():
    values = None, 0, 2.5, "30", "1h30m", "1.5s", "250ms", "0s", -1, "-1m", 1e300
    assert [*map(keep_alive_seconds, values)] == [None, 0, 2.5, 30, 5400, 1.5, 0.25, 0, *[math.inf] * 3]
    for value in "5 minutes", "m", True, [], math.nan, "1" * 10**5 + "x":
        with pytest.raises(InvalidField, match="keep_alive"):
            keep_alive_seconds(value)
