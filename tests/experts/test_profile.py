import shutil
from pathlib import Path

import numpy as np
import pytest

from greenroom.experts import profile
from greenroom.experts.profile import load_profile, save_profile
from greenroom.models import load_model
from greenroom.weights.gguf import GgufFile
from tests.support.tiny import write_tiny


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "données de l'app"))
    return tmp_path / "données de l'app" / "profiles"


@pytest.fixture
def model(tiny_granite):
    return load_model(GgufFile(tiny_granite))


@pytest.fixture
def values(model):
    return np.random.default_rng(0).random(model.expert_count, np.float32)


@pytest.fixture
def saved(model, values, folder):
    save_profile(model, values)
    (path,) = folder.iterdir()
    return path


def test_there_is_none_at_first(model, folder):
    assert load_profile(model) is None
    assert not folder.exists()


def test_the_latest_comes_back(model, values, saved, folder):
    np.testing.assert_array_equal(load_profile(model), values, strict=True)
    save_profile(model, values * 2)
    np.testing.assert_array_equal(load_profile(model), values * 2)
    assert list(folder.iterdir()) == [saved]


def test_it_follows_a_model_that_is_moved(tiny_granite, values, saved, tmp_path):
    moved = Path(shutil.copy(tiny_granite, tmp_path / "elsewhere.gguf"))
    np.testing.assert_array_equal(load_profile(load_model(GgufFile(moved))), values)


def test_another_model_of_the_same_shape_does_not_take_it(values, saved, folder, tmp_path):
    other = load_model(GgufFile(write_tiny(tmp_path / "other.gguf", "granitemoe", seed=99)))
    assert load_profile(other) is None
    save_profile(other, values)
    assert load_profile(other) is not None
    (its_own,) = set(folder.iterdir()) - {saved}
    shutil.copy(saved, its_own)
    assert load_profile(other) is None


def test_any_damage_is_ignored(model, saved):
    whole = saved.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for content in *flipped, *(whole[:end] for end in range(len(whole))), whole + b"\0":
        saved.write_bytes(content)
        assert load_profile(model) is None


@pytest.mark.parametrize("content", [b"", b"GRPROFIL", b"\xff" * 999])
def test_a_damaged_one_is_replaced(model, values, saved, content):
    saved.write_bytes(content)
    save_profile(model, values)
    np.testing.assert_array_equal(load_profile(model), values)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_impossible_values_are_ignored(model, values, bad):
    values[3] = bad
    save_profile(model, values)
    assert load_profile(model) is None


@pytest.mark.parametrize("extra", [-1, 1])
def test_the_wrong_size_is_ignored(model, extra):
    save_profile(model, np.ones(model.expert_count + extra, np.float32))
    assert load_profile(model) is None


def test_a_newer_version_is_neither_read_nor_overwritten(model, values, saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(profile, "VERSION", profile.VERSION + 1)
        save_profile(model, values)
    newer = saved.read_bytes()
    assert load_profile(model) is None
    save_profile(model, values * 2)
    assert saved.read_bytes() == newer


def test_a_damaged_version_does_not_pass_for_a_newer_one(model, values, saved):
    sound = saved.read_bytes()
    saved.write_bytes(sound[:9] + b"\x10" + sound[10:])
    save_profile(model, values)
    assert saved.read_bytes() == sound


def test_a_file_in_the_folders_place_is_no_error(model, values, folder):
    folder.parent.mkdir()
    folder.write_text("mine")
    save_profile(model, values)
    assert load_profile(model) is None
    assert folder.read_text() == "mine"


def test_a_failed_save_keeps_the_old_one_and_leaves_nothing(model, values, saved, folder, monkeypatch):
    def refuse(*_):
        raise PermissionError("in use by another process")

    monkeypatch.setattr(Path, "replace", refuse)
    save_profile(model, values * 2)
    np.testing.assert_array_equal(load_profile(model), values)
    assert list(folder.iterdir()) == [saved]
