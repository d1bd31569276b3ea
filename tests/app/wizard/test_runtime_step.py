"""The step that fetches the GPU's software, with real commands in an environment like the Windows installer's."""

import sys

import pytest

from greenroom.runtime.index import wheel_name
from greenroom_app.state.setup.flow import Step
from greenroom_app.state.setup.runtime_download import REMINDER
from tests.support.runtimes import SYMLINKS, Installation, local_index, torch_wheel

pytestmark = pytest.mark.skipif(not SYMLINKS, reason="tests/installer/wine_run.py has the real installation")


@pytest.fixture
def index(hub, tmp_path, monkeypatch):
    pc = Installation(tmp_path / "engine")
    pc.plug_in()
    monkeypatch.setattr(sys, "executable", str(pc.python))
    with local_index(wheel_name("cu130"), torch_wheel()) as server:
        monkeypatch.setenv("GREENROOM_TORCH_INDEX", server.url)
        yield server


def test_a_model_is_recommended_only_after_the_download_and_a_new_probe(index, open_app):
    index.faults[index.file] = [(None, None), ("flip", 200_000)]
    user = open_app()
    user.enter("Continue")  # before the probe has answered
    user.enter("Download")
    user.read("did not arrive intact")
    user.wait(lambda: user.library.last_scan)
    before = user.library.last_scan
    user.enter("Try again")
    user.read("Greenroom can use your GeForce RTX 4070")
    user.enter("Continue")
    assert user.wizard.setup.step is Step.MODEL
    assert (
        user.library.last_scan.best.tok_s > before.best.tok_s
        or user.library.last_scan.best.choice != before.best.choice
    )


def test_whoever_declines_gets_the_processor_and_a_reminder(index, open_app):
    user = open_app()
    user.read("one download")
    user.enter("Continue")
    user.wizard.secondary.click()
    assert (user.wizard.setup.step, index.asked) == (Step.MODEL, [])
    user.window.store.set("wizard_done", True)
    user.quit()

    user = open_app(user.launcher.hardware)
    assert user.wizard is None and REMINDER in user.sees
