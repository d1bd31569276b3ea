"""Files of commit 541669e open whole. Its code wrote them, except the hand-written description of a PC with a GPU."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from greenroom.experts.profile import load_profile
from greenroom.hardware.description import load_hardware
from greenroom.hardware.probe import probe
from greenroom.hub.folders import folder_of
from greenroom.hub.resolve import ready_path
from greenroom_app.state.chat.database import Database
from greenroom_app.state.chat.export import as_json, as_markdown
from greenroom_app.state.settings.store import SettingsStore
from tests.released.interface import MODEL, STORED
from tests.support.commands import greenroom_json
from tests.support.feeding import load


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    return shutil.copytree(STORED / "home", tmp_path / "home")


def stored(name):
    return (STORED / name).read_text(encoding="utf-8")


def test_settings():
    values, store = json.loads(stored("home/settings.json")), SettingsStore()
    del values["version"]
    assert not store.problem
    assert {key: store.get(key) for key in values} == values


def test_chats_open_and_export_as_they_did(home):
    database = Database(home)
    (entry,) = database.entries("cafe 4")
    chat = database.load(entry.id)
    assert (as_json(chat), as_markdown(chat), database.remarks) == (stored("chat.json"), stored("chat.md"), [])


def test_an_expert_profile(home):
    (file,) = (home / "profiles").iterdir()
    uses = np.frombuffer(file.read_bytes()[-32:], "<f4")  # 2 layers of 4 experts
    assert uses.any()
    assert np.array_equal(load_profile(load(MODEL)), uses)


def test_the_measured_speed_of_the_ram(home):
    pc, record = probe(), stored("home/speeds.json")
    here = f"{pc.ram_total_bytes / 2**30:.0f} GiB of RAM, {pc.performance_cores} cores"
    (home / "speeds.json").write_text(record.replace("24 GiB of RAM, 2 cores", here))
    assert [probe().ram_gb_s] == list(json.loads(record)["values"].values())


@pytest.mark.parametrize("name", ["probe.json", "5070-12gb.json"])
def test_a_hardware_description(name):
    old = json.loads(stored(name))
    new = json.loads(json.dumps(load_hardware(STORED / name).to_json()))
    assert all(gpu.items() <= same.items() for gpu, same in zip(old.pop("gpus"), new["gpus"], strict=True))
    old.pop("sources", None)  # derived from the rest
    assert old.items() <= new.items()


def test_the_folder_that_a_model_was_pulled_to():
    assert folder_of("granite") == Path("/games/models")


def test_a_converted_model_is_found_and_gives_the_same_logits(home, tmp_path):
    (home / "models").mkdir()
    converted = shutil.copy(MODEL, home / "models" / "owner--tiny-Q8_0.v1.gguf")
    assert ready_path("owner/tiny") == converted
    flags = "--prompt", "Name three rivers.", "--max-tokens", 2, "--temperature", 0, "--device", "cpu"
    greenroom_json("generate", converted, *flags, "--save-logits", tmp_path / "logits.npy")
    assert np.array_equal(np.load(tmp_path / "logits.npy"), np.load(STORED / "logits.npy"))
