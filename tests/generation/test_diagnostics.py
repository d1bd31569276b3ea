import gc
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from greenroom.errors import EngineFault
from greenroom.generation.diagnostics import KEPT
from greenroom.generation.engine import Engine
from greenroom.generation.sampling import GREEDY
from greenroom.settings import Settings
from greenroom.weights.gguf import GgufFile
from tests.support.scripted import ScriptedBackend

SETTINGS = Settings(max_context=40, prefill=8, short_read=12)


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "données de Zoë"))
    return tmp_path / "données de Zoë"


@pytest.fixture
def backend(monkeypatch):
    return ScriptedBackend(monkeypatch, [5, None])


@pytest.fixture
def fail(tiny_granite, backend):
    """Runs a request into its fault, and returns the message."""

    def run(prompt=(1, 2)):
        with pytest.raises(EngineFault) as caught, Engine(GgufFile(tiny_granite), SETTINGS) as engine:
            list(engine.generate(prompt, 5, GREEDY))
        return str(caught.value)

    return run


def named_in(message):
    return Path(message.rpartition("Diagnostics are in ")[2])


def dump_of(message):
    return json.loads(named_in(message).read_text(), parse_constant=pytest.fail)


def test_a_fault_while_loading_leaves_a_dump_too(fail, monkeypatch):
    monkeypatch.setattr("greenroom.generation.engine.open_backend", raising(EngineFault("No kernel image.")))
    dump = dump_of(fail())
    assert (dump["error"], dump["settings"]["max_context"]) == ("No kernel image.", 40)


def test_no_finalizer_can_run_while_the_threads_are_listed(fail, monkeypatch):
    """That of an old engine's copy thread joins it, which would never end there."""
    could_collect, frames = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: could_collect.append(gc.isenabled()) or frames())
    fail()
    assert could_collect == [False] and gc.isenabled()


def raising(error):
    def call(*arguments):
        raise error

    return call


def test_the_dump_holds_the_state_and_not_the_prompt(fail, backend, home):
    backend.counters.swaps = 7
    message = fail([271, 281, 291])
    dump = dump_of(message)
    assert named_in(message).parent == home / "diagnostics"
    assert dump["format"] == 1 and "not finite" in dump["error"] and message.startswith(dump["error"])
    assert (dump["settings"]["max_context"], dump["counters"]["swaps"], dump["backend"]) == (40, 7, {"calls": 2})
    assert dump["versions"]["numpy"] == np.__version__
    stacks = {thread["name"]: "\n".join(thread["stack"]) for thread in dump["threads"]}
    assert "test_the_dump_holds_the_state" in stacks["MainThread"]
    assert "271, 281" not in json.dumps({**dump, "threads": None})


def test_a_real_backend_is_described(tiny_granite, monkeypatch):
    with Engine(GgufFile(tiny_granite), Settings(max_context=40, expert_cache=8)) as engine:
        monkeypatch.setattr("greenroom.generation.sampling.Sampler.sample", raising(EngineFault("Stalled.")))
        with pytest.raises(EngineFault) as caught:
            next(engine.generate([1, 2], 5, GREEDY))
    dump = dump_of(str(caught.value))
    assert dump["backend"] and "unavailable" not in dump["backend"]
    assert dump["counters"]["expert_lookups"] > 0


def test_only_the_newest_dumps_are_kept(fail, home):
    (home / "diagnostics").mkdir(parents=True)
    (notes := home / "diagnostics" / "my notes.json").write_text("{}")
    paths = [named_in(fail()) for _ in range(KEPT + 2)]
    assert set(notes.parent.iterdir()) == {notes, *paths[-KEPT:]}


def test_a_backend_that_cannot_describe_itself_costs_only_that_part(fail, backend):
    backend.describe = raising(RuntimeError("the device is gone"))
    dump = dump_of(fail())
    assert "not finite" in dump["error"] and dump["backend"] == {"unavailable": "RuntimeError: the device is gone"}


def test_values_that_json_lacks_become_text(fail, backend):
    backend.describe = lambda: {"rate": float("nan"), "slots": np.int64(3)}
    assert dump_of(fail())["backend"] == {"rate": "NaN", "slots": "3"}


def test_a_dump_that_cannot_be_written_does_not_hide_the_fault(fail, home):
    home.write_text("a file where the folder should be")
    message = fail()
    assert "not finite" in message and "could not be saved" in message


def test_failures_in_cleaning_up_do_not_hide_the_fault(fail, backend):
    backend.prefill = raising(EngineFault("Stalled."))
    backend.end_prefill = backend.close = raising(EngineFault("Still stalled."))
    assert dump_of(fail([1] * 30))["error"] == "Stalled."
