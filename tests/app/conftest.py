"""Qt is imported only inside hooks and fixtures, so that this folder is skipped where it is missing."""

import os

import pytest


def pytest_collect_file():
    for module in ("PySide6.QtWidgets", "pytestqt"):
        pytest.importorskip(module, exc_type=ImportError)


@pytest.fixture(scope="session")
def qapp_args():
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    return ["greenroom"]


@pytest.fixture(scope="session")
def theme(qapp):
    from greenroom_app.views.common.theme import Theme

    return Theme(qapp)


@pytest.fixture
def open_window(qtbot, theme, tmp_path, monkeypatch):
    """Shows the window on a data folder of this test's own, and returns someone to work it. Nothing is started."""
    from tests.support.window_driver import WindowDriver

    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    drivers = []

    def open_on(model, *flags):
        drivers.append(WindowDriver(qtbot, theme, model and str(model), flags))
        return drivers[-1]

    yield open_on
    for driver in drivers:
        driver.state.close()


@pytest.fixture(scope="session")
def verbose_model(tmp_path_factory):
    """The demo model, made to recite thousands of words, so that a reply is still running when a test steps in."""
    from greenroom.hub import demo

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "REPLY", " ".join(f"word{number}" for number in range(3000)))
        return demo.write_demo(tmp_path_factory.mktemp("talker") / "endless talker é.gguf")
