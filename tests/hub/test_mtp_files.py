"""A model's MTP file: pulled with it from a local hub, added later, or found on this PC."""

import pytest

from greenroom.errors import UserError
from greenroom.generation.engine import Engine
from greenroom.hub import catalogue, http_download
from greenroom.hub.discover import find_local_models
from greenroom.hub.mtp_files import load_with_mtp
from greenroom.hub.pull import obtain_model, pull_model
from greenroom.progress import silent
from greenroom.settings import Settings
from greenroom.weights.gguf import GgufFile
from tests.support.hub import local_hub, use_hub
from tests.support.mtp_catalogue import MODEL, MTP_FILE, entry_with_mtp, files_with_mtp
from tests.support.tiny import write_tiny


@pytest.fixture(scope="module")
def files(tiny_qwen, tmp_path_factory):
    return files_with_mtp(tiny_qwen, tmp_path_factory.mktemp("mtp"))


@pytest.fixture
def hub(files, tiny_qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "ENTRIES", (entry_with_mtp(tiny_qwen, files),))
    monkeypatch.setattr(http_download, "RETRY_SECONDS", (0, 0))
    with local_hub(dict(files)) as server:
        use_hub(server.socket, tmp_path, monkeypatch)
        yield server


def offered(path):
    mtp = load_with_mtp(GgufFile(path)).mtp
    return mtp and mtp.path


def test_the_mtp_file_comes_with_the_model_once_and_serves_other_files_of_it(hub, files, tiny_qwen, tmp_path):
    stages = set()
    pulled = pull_model("tiny", lambda stage, done, total: stages.add(stage), tmp_path / "D")
    assert (pulled.path, pulled.mtp) == (tmp_path / "D" / "tiny" / MODEL, tmp_path / "D" / "tiny-draft" / MTP_FILE)
    assert {"Downloading", "Draft layer: Downloading"} <= stages
    assert offered(pulled.path) == offered(tiny_qwen) == pulled.mtp
    assert pull_model("tiny", silent) == pulled
    assert hub.sent == {name: len(data) for name, data in files.items()}
    assert [found.path for found in find_local_models()] == [pulled.path]


@pytest.mark.parametrize("fault", ["missing", "not a model"])
def test_an_mtp_file_that_fails_leaves_the_model_usable_and_can_be_added_later(hub, files, fault):
    hub.files[MTP_FILE] = b"<html>"
    if fault == "missing":
        del hub.files[MTP_FILE]
    pulled = pull_model("tiny", silent)
    assert "runs without its MTP layer" in pulled.mtp_problem
    assert (pulled.mtp, offered(pulled.path)) == (None, None)

    hub.files[MTP_FILE] = files[MTP_FILE]
    hub.asked.clear()
    assert obtain_model("tiny", silent) == pulled.path and not hub.asked  # a start does not wait for the hub
    assert pull_model("tiny", silent).mtp == offered(pulled.path) is not None
    assert hub.sent[MODEL] == len(files[MODEL])


def test_a_first_start_by_name_brings_the_mtp_file(hub):
    assert offered(obtain_model("tiny", silent))


def test_an_mtp_file_beside_the_model_is_taken_unless_it_is_damaged(hub, files, tmp_path):
    (tmp_path / MODEL).write_bytes(files[MODEL])
    (tmp_path / MTP_FILE).write_bytes(files[MTP_FILE])
    assert offered(tmp_path / MODEL) == tmp_path / MTP_FILE
    (tmp_path / MTP_FILE).write_bytes(bytes(len(files[MTP_FILE])))
    assert offered(tmp_path / MODEL) is None


def test_a_hole_in_the_mtp_file_is_refused_where_it_would_be_used(hub, files):
    pulled = pull_model("tiny", silent)
    pulled.mtp.write_bytes(files[MTP_FILE][:-5000] + bytes(1000) + files[MTP_FILE][-4000:])
    assert f"{MTP_FILE} is damaged" in pull_model("tiny", silent).mtp_problem
    with pytest.raises(UserError, match=f"{MTP_FILE} is damaged"):
        Engine(GgufFile(pulled.path), Settings(draft=str(pulled.mtp)))


def test_a_layer_in_the_file_is_offered_and_another_model_gets_no_download(hub, tmp_path, tiny_granite):
    own = write_tiny(tmp_path / "mtp.gguf", "qwen35moe", mtp=True)
    assert pull_model(str(own), silent).mtp == own
    other = pull_model(str(tiny_granite), silent)
    assert (other.mtp, other.mtp_problem, hub.asked) == (None, None, [])
