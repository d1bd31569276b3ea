"""No name that a recorded commit showed to users may disappear. New names may be added."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.released.interface import interface
from tests.support.commands import greenroom, greenroom_json

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return interface(tmp_path_factory.mktemp("home"))


@pytest.mark.parametrize("commit", ["541669e", "6144e10"])
def test_every_command_flag_default_route_field_and_metric_is_still_there(today, commit):
    recorded = json.loads((HERE / commit / "interface.json").read_text(encoding="utf-8"))
    lost = [f"{part}: {name}" for part, names in recorded.items() for name in names if name not in today.get(part, ())]
    assert lost == ["greenroom serve: argument 1 = required"]  # it is optional, which keeps every command line valid
    assert "argument 1 = null" in today["greenroom serve"]


def test_the_version_exits_with_0_and_an_unknown_flag_with_2():
    version, mistake = greenroom("--version"), greenroom("probe", "--no-such-flag")
    assert (version.returncode, mistake.returncode, mistake.stdout) == (0, 2, "")
    assert re.fullmatch(r"greenroom \d\S+\n", version.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's folders")
@pytest.mark.parametrize(
    ("variable", "folder"),
    [("GREENROOM_HOME", "."), ("XDG_DATA_HOME", "greenroom"), ("HOME", ".local/share/greenroom")],
)
def test_the_environment_chooses_the_data_folder(tmp_path, variable, folder):
    env = {name: value for name, value in os.environ.items() if name not in ("GREENROOM_HOME", "XDG_DATA_HOME")}
    greenroom_json("probe", env=env | {variable: str(tmp_path), "CUDA_VISIBLE_DEVICES": "-1"})
    assert (tmp_path / folder / "speeds.json").is_file()
