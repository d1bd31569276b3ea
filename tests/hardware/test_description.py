import json
from pathlib import Path

import pytest

from greenroom.errors import UserError
from greenroom.hardware.description import load_hardware

MACHINES = sorted((Path(__file__).parent / "machines").glob("*.json"))
SAMPLE = Path(__file__).parent / "machines" / "5070-12gb.json"


@pytest.mark.parametrize("path", MACHINES, ids=lambda path: path.stem)
def test_a_description_keeps_its_fields_through_a_round_trip(path, tmp_path):
    original, written = json.loads(path.read_text()), load_hardware(path).to_json()
    for ours, theirs in zip(written["gpus"], original.pop("gpus"), strict=True):
        assert theirs.items() <= ours.items()
    assert original.items() <= written.items()
    (tmp_path / "again.json").write_text(json.dumps(written))
    assert load_hardware(tmp_path / "again.json") == load_hardware(path)


def test_a_gpu_with_only_the_required_fields_has_no_vram_budget(tmp_path):
    document = json.loads(SAMPLE.read_text())
    required = "name", "vram_total_bytes", "vram_free_bytes", "pcie_gb_s", "drives_display"
    document |= {"format": 1, "gpus": [{name: document["gpus"][0][name] for name in required}]}
    (tmp_path / "pc.json").write_text(json.dumps(document))
    assert load_hardware(tmp_path / "pc.json").gpus[0].has_vram_budget is False


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    path = tmp_path / "mon PC é.json"
    path.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert load_hardware(path) == load_hardware(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"ram_gb_s": 42', '"ram_gb_s": NaN', "ram_gb_s must be a positive number"),
        ('"ram_gb_s": 42', '"ram_gb_s": 0', "ram_gb_s must be a positive number"),
        ('"ram_gb_s": 42,', "", "ram_gb_s is missing"),
        ('"ram_gb_s": 42', '"ram_gb_s": 42, "ram_gb_s": 4', "given twice"),
        ('"ram_gb_s": 42', '"ram_gb_s": 42, "ram_gbs": 4', "no field 'ram_gbs'"),
        ("11811160064", '"11 GB"', r"gpus\[0\].vram_free_bytes must be a positive whole number"),
        ("11811160064", "21811160064", "vram_free_bytes is more than vram_total_bytes"),
        ("true", "1", "true or false"),
        ('"windows"', '"dos"', "linux or windows"),
        ('"os"', '"format": 2, "os"', "format is 2"),
        ("}", "", "not valid JSON"),
    ],
)
def test_a_wrong_description_is_refused_by_field(tmp_path, old, new, words):
    (tmp_path / "pc.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(UserError, match=words):
        load_hardware(tmp_path / "pc.json")


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "cannot be read"), (b"[]", "an object"), (b"[" * 200_000, "not valid JSON"), (b" " * (2 << 20), "1 MiB")],
    ids=["missing", "list", "deep", "large"],
)
def test_other_files_are_refused(tmp_path, content, words):
    if content:
        (tmp_path / "pc.json").write_bytes(content)
    with pytest.raises(UserError, match=words):
        load_hardware(tmp_path / "pc.json")
