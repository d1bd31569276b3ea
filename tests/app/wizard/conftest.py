import os

import pytest

from tests.support import hub as hubs


@pytest.fixture(scope="session")
def safetensors_files(tmp_path_factory):
    from greenroom.hub.synthetic import Sizes
    from tests.support.safetensors_models import save_granitemoe

    save_granitemoe(folder := tmp_path_factory.mktemp("repository"), Sizes(layers=1))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback. The app and its children know no other, and no folder outside this test's."""
    with hubs.local_hub({}) as server:
        wanted = hubs.environment(server.socket, tmp_path) | dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
        for name in os.environ.keys() - wanted.keys():
            monkeypatch.delenv(name)
        for name, value in wanted.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def open_app(qtbot, theme, hub):
    """Opens the app with no model named."""
    from tests.support.wizard_driver import WizardDriver

    drivers = []

    def open_it(hardware=None, *flags):
        drivers.append(WizardDriver(qtbot, theme, hardware, flags))
        return drivers[-1]

    yield open_it
    for driver in drivers:
        driver.state.close()
