"""The wizard and the Models page with real `pull`, `plan` and `serve` processes, and a hub on loopback."""

import psutil
import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QMessageBox

from greenroom.hub import demo
from greenroom.hub.catalogue import STARTER
from greenroom.hub.http_download import RANGE_BYTES
from greenroom_app.state.engine.model_choice import DEMO_CHOICE, STARTER_CHOICE, ModelChoice
from greenroom_app.state.models.download import DownloadState
from tests.support import hub as hubs
from tests.support.window_driver import visible_text
from tests.support.wizard_driver import machine

WEIGHTS = "model.safetensors"
LARGE = ModelChoice(hubs.REPOSITORY)
NO_GPU = machine("no-gpu-16gb")


@pytest.fixture
def starter_hub(hub, safetensors_files, monkeypatch):
    """Serves a tiny checkpoint under the starter's name, and goes silent within the weights' first range."""
    monkeypatch.setattr(hubs, "REPOSITORY", STARTER.repository)
    hub.files, hub.early = safetensors_files, RANGE_BYTES[0] // 2
    hub.faults[WEIGHTS] = [("stall", hub.early)]
    return hub


def fetched(folder):
    return sum(path.stat().st_size for path in folder.rglob(f"{WEIGHTS}.part"))


def start_download(user, choice):
    """On a drive that is large enough for the tiny files, whatever the catalogue says."""
    user.go_to_models()
    user.wizard.setup.pick(choice)
    user.wizard.setup.fetch()
    return user.wizard.setup.download


def test_enter_alone_leads_to_a_reply_and_moving_swap_counters_even_offline(open_app, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("greenroom_app.state.models.library.free_bytes", lambda folder: 10**12)
    user = open_app(None, "--device", "cpu", "--expert-cache", "16")
    user.read("measured")
    for offer in "Continue", "Continue", "Download":
        user.enter(offer)
    user.read("The site that holds the models cannot be reached")
    user.enter("Try the demo")
    user.read("16 slots")
    assert "Memory (RAM)" in user.sees and "tok/s" in user.sees
    user.enter("Load the model")
    user.wait(lambda: user.wizard is None)

    assert user.launcher.store.get("wizard_done") and user.launcher.choice == DEMO_CHOICE
    user.wait(lambda: "No connection" in user.window.models.download_bar.text.text())  # it may be trying again just now
    user.qtbot.keyClicks(user.window.focusWidget(), "Hello")
    user.key(Qt.Key.Key_Return)
    user.wait(lambda: demo.REPLY.split(".")[0][-20:] in visible_text(user.window.chat))
    user.wait(lambda: user.launcher.history.stats["counters"]["swaps"] > 0)

    user.go("Models")
    user.press("Run the set-up again")
    engine = user.engine.process_id
    assert "Welcome" in user.sees and not user.buttons("Measure again")
    user.key(Qt.Key.Key_Escape)
    assert user.wizard is None and user.engine.process_id == engine


def test_a_pause_a_restart_and_a_full_disk_lose_nothing(open_app, starter_hub, tmp_path):
    hub, folder = starter_hub, tmp_path / "my modèls"
    user = open_app(NO_GPU)
    user.library.choose_folder(folder)
    download = start_download(user, STARTER_CHOICE)
    user.wait(lambda: fetched(folder) == hub.early)
    child = psutil.Process(download.process_id)
    user.press("Pause")
    user.wait(lambda: not child.is_running())
    assert "Paused" in user.sees

    hub.faults[WEIGHTS] = [("stall", 1000)]
    user.enter("Resume")
    user.wait(lambda: fetched(folder) == hub.early + 1000)
    child = psutil.Process(download.process_id)
    user.quit()
    assert not child.is_running()

    user = open_app(NO_GPU)
    assert "Getting the model" in user.sees
    if hasattr(psutil, "RLIMIT_FSIZE"):  # writes then fail as they do on a full disk
        user.wait(lambda: user.wizard.setup.download.process_id)
        psutil.Process(user.wizard.setup.download.process_id).rlimit(psutil.RLIMIT_FSIZE, (hub.early + 1000,) * 2)
        user.read("The folder cannot be written: ")
        assert fetched(folder) == hub.early + 1000
        hub.sent[WEIGHTS] = hub.early + 1000  # what could not be written has to come again
        user.enter("Resume")
    user.read(f"The plan for {STARTER.title}")
    assert hub.sent[WEIGHTS] == len(hub.files[WEIGHTS])
    assert next(folder.rglob(WEIGHTS)).read_bytes() == hub.files[WEIGHTS]
    assert user.launcher.store.get("downloads") is None and user.window.models.download_bar.isHidden()


def test_the_starter_fills_the_wait_and_the_large_model_is_offered_when_it_has_come(open_app, starter_hub, monkeypatch):
    hub = starter_hub
    monkeypatch.setattr(hubs, "REPOSITORY", LARGE.name)
    user = open_app(NO_GPU, "--device", "cpu")
    large = start_download(user, LARGE)
    user.wait(lambda: hub.sent[WEIGHTS])
    assert "is a small model" in user.sees
    monkeypatch.setattr(hubs, "REPOSITORY", STARTER.repository)
    user.enter("Chat with the small model meanwhile")
    user.enter("Load the model")
    user.wait(lambda: user.wizard is None)
    assert user.launcher.choice == STARTER_CHOICE and large.state is DownloadState.RUNNING
    assert f"Getting {LARGE.title}" in user.sees

    monkeypatch.setattr(hubs, "REPOSITORY", LARGE.name)
    hub.finished.set()  # which drops the silent connection
    user.read(f"{LARGE.title} is ready")
    assert hub.sent[WEIGHTS] == 2 * len(hub.files[WEIGHTS])
    user.press("Switch to it")
    assert user.launcher.store.get("model") == LARGE.name and user.window.models.download_bar.isHidden()


def test_a_damaged_download_is_explained_and_the_models_page_can_discard_another(open_app, starter_hub, tmp_path):
    hub = starter_hub
    hub.faults[WEIGHTS] = [("flip", hub.early)]
    user = open_app(NO_GPU)
    user.wizard.setup.finish()
    user.launcher.release()
    user.go("Models")
    user.wait(lambda: user.buttons(f"Download: {STARTER.title}"))
    user.press(f"Download: {STARTER.title}")
    user.read("damaged on its way")
    hub.faults[WEIGHTS] = [("stall", hub.early)]
    user.press("Try again")
    user.wait(lambda: fetched(tmp_path) == hub.early)
    user.press("Pause")
    user.press("Discard…")
    user.press("Discard", user.window.findChild(QMessageBox))
    user.wait(lambda: not list(tmp_path.rglob(f"{WEIGHTS}.part")))
    assert user.buttons(f"Download: {STARTER.title}") and user.launcher.store.get("downloads") is None
