import csv
from dataclasses import replace
from math import prod
from pathlib import Path

import pytest

from greenroom.errors import UserError
from greenroom.experts.layout import cache_bytes
from greenroom.hardware.description import Disk, Gpu, Hardware, load_hardware
from greenroom.hub.catalogue import ENTRIES, STARTER, find
from greenroom.planner.memory import GIB
from greenroom.planner.recommend import assess
from greenroom.planner.search import plan
from greenroom.weights import types
from tests.support.feeding import load
from tests.support.published import FOLDER
from tests.support.tiny import write_tiny_mtp

PUBLISHED = FOLDER / "qwen4exp-UD-Q4_K_XL.tensors.tsv"


def machine(name, **changes):
    return replace(load_hardware(Path(__file__).parents[1] / "hardware" / "machines" / f"{name}.json"), **changes)


def assessed(hardware, downloaded=()):
    found = {each.entry.name: each for each in assess(hardware, downloaded)}
    (best,) = (name for name, each in found.items() if each.recommended)
    return best, found


@pytest.fixture
def everything_runs(monkeypatch):
    """The engine's table, as if it had every type of the catalogue."""
    for entry in ENTRIES:
        for name in entry.types:
            monkeypatch.setitem(types.TYPES, name, types.TYPES.get(name))


def test_support_follows_the_engines_tables(everything_runs, monkeypatch):
    assert all(entry.supported for entry in ENTRIES)
    monkeypatch.delitem(types.TYPES, "MXFP4")
    monkeypatch.delitem(types.TYPES, "Q3_K")
    assert "cannot run weights of type MXFP4" in find("gpt-oss-20b").unsupported_reason
    assert find("flash-next-q2_0").unsupported_reason == "This version cannot run weights of type Q3_K."


def test_what_cannot_be_run_is_never_recommended(everything_runs, monkeypatch):
    monkeypatch.delitem(types.TYPES, "Q3_K")
    best, found = assessed(machine("5070-12gb"))
    assert best == "qwen3.6-35b"
    assert found["flash-next-q2_0"].expected_tok_s == 0 and "type Q3_K" in found["flash-next-q2_0"].reason


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("4090-48gb", {}, "flash-next-iq3_s"),
        ("4080-32gb-ram", {}, "flash-next-iq2_xs"),
        ("5070-12gb", {}, "flash-next-iq3_s"),
        ("4070-laptop-8gb", {}, "flash-next-iq3_xxs"),
        ("2060s-8gb-pcie3x8", {}, "flash-next-iq3_xxs"),
        ("2060s-8gb-pcie3x8", {"ram_gb_s": 18}, "flash-next-iq2_xs"),  # its CPU computes most misses
        ("5070-12gb", {"ram_total_bytes": 32 * GIB, "ram_free_bytes": 25 * GIB, "disk": Disk(0.5, 200)}, "qwen3.6-35b"),
        ("no-gpu-16gb", {}, "granite"),
        ("no-gpu-16gb", {"ram_total_bytes": 32 * GIB, "ram_free_bytes": 28 * GIB}, "qwen3-30b"),
    ],
)
def test_the_best_model_that_runs_well_is_recommended(everything_runs, name, changes, expected):
    best, found = assessed(machine(name, **changes))
    assert (best, found[best].verdict, found[best].plan.disk_bytes) == (expected, "fits", 0)


@pytest.mark.parametrize(
    ("disk", "balanced", "smartest"),
    [
        (None, "flash-next", "flash-next-iq3_s"),
        (Disk(3.5, 100), "flash-next", "flash-next-iq3_s"),
        (Disk(0.08, 10_000, "hdd"), "qwen3.6-35b", "qwen3.6-35b"),
    ],
)
def test_32_gb_of_ram_get_the_largest_model_from_an_nvme_and_not_from_a_hard_disk(disk, balanced, smartest):
    found = choices(replace(windows_pc(12, 672, 32, 26), disk=disk))
    assert found[1].entry.name.startswith(balanced) and found[2].entry.name == smartest


def test_a_model_that_would_page_is_tight_or_too_big():
    _, found = assessed(machine("no-gpu-16gb"))
    verdicts = [found[name].verdict for name in ("flash-next-q2_0", "gpt-oss-20b", "granite")]
    assert verdicts == ["too big", "tight", "fits"]


def test_a_model_that_only_just_fits_still_beats_the_starter(everything_runs):
    best, found = assessed(machine("no-gpu-16gb", ram_free_bytes=15 * GIB))
    assert (best, found[best].verdict, found[best].plan.disk_bytes) == ("gpt-oss-20b", "tight", 0)


def windows_pc(vram_gib, vram_gb_s, ram_gib, free_gib, commit_gib=None):
    gpu = Gpu("GPU", vram_gib * GIB, (vram_gib - 1) * GIB, 25, True, vram_gb_s, has_vram_budget=True)
    commit = commit_gib and int(commit_gib * GIB)
    return Hardware("windows", (gpu,), ram_gib * GIB, int(free_gib * GIB), 45, 8, 8, commit_free_bytes=commit)


def choices(hardware):
    found = {choice: each for each in assess(hardware) for choice in each.choices}
    return [found[choice] for choice in ("fastest", "balanced", "smartest")]


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (windows_pc(16, 717, 32, 26), ["gpt-oss-20b", "flash-next-iq2_xs", "flash-next-iq3_s"]),
        (machine("5070-12gb"), ["gpt-oss-20b", "flash-next-iq3_s", "flash-next-iq3_s"]),
        (machine("no-gpu-16gb"), ["granite", "granite", "gemma4-26b"]),
        (machine("no-gpu-16gb", ram_free_bytes=5 * GIB), ["granite"] * 3),
    ],
)
def test_there_are_three_choices(hardware, expected):
    found = choices(hardware)
    assert [each.entry.name for each in found] == expected
    assert found[0].expected_tok_s >= found[1].expected_tok_s >= found[2].expected_tok_s > 0


@pytest.mark.parametrize("free_gib", [7, 7.8, 8])
def test_an_8_gb_card_with_16_gb_of_ram_gets_more_than_the_starter(free_gib):
    assert assessed(windows_pc(8, 272, 16, free_gib))[0] == "gpt-oss-20b"


@pytest.mark.parametrize("commit_gib", [26, 30, 34])  # VRAM counts against it, so a larger card can pin less
def test_a_3090_gets_no_weaker_models_than_a_4080(commit_gib):
    large, small = (choices(windows_pc(*card, 32, 26, commit_gib)) for card in ((24, 936), (16, 717)))
    for one, other in zip(large[1:], small[1:], strict=True):
        assert ENTRIES.index(one.entry) <= ENTRIES.index(other.entry)


def test_context_and_kv_precision_are_given_up_before_weights_go_to_disk():
    model, taken = find("gpt-oss-20b").outline(), []
    for free_mib in range(13_600, 12_900, -25):
        hardware = machine("no-gpu-16gb", ram_free_bytes=free_mib * 2**20)
        chosen = plan(hardware, model, {})
        leanest = plan(hardware, model, {"max_context": 4096, "kv": "int8", "prefill": 128})
        assert bool(chosen.disk_bytes) == bool(leanest.disk_bytes)
        assert plan(hardware, model, {"max_context": 8192}).settings.kv == "f16"
        if not chosen.disk_bytes:
            taken.append((chosen.settings.max_context, chosen.settings.kv))
            assert ("With f16" in chosen.reasons["kv"]) == (chosen.settings.kv == "int8")
    assert list(dict.fromkeys(taken)) == [(16384, "f16"), (8192, "f16"), (8192, "int8"), (4096, "int8")]


def test_a_small_gpu_is_left_idle_if_its_libraries_push_the_weights_out_of_ram():
    hardware = replace(windows_pc(3, 100, 16, 14), os="linux")
    hardware = replace(hardware, gpus=(replace(hardware.gpus[0], vram_free_bytes=int(1.7 * GIB)),))
    model = find("granite").outline()
    assert plan(hardware, model, {}).settings.device == "cuda"
    short = replace(hardware, ram_free_bytes=int(2.7 * GIB))
    chosen, forced = plan(short, model, {}), plan(short, model, {"device": "cuda"})
    assert forced.fits and forced.disk_bytes and chosen.settings.device == "cpu"
    assert chosen.expected_decode_tok_s > forced.expected_decode_tok_s


def test_a_small_disk_rules_out_only_what_has_yet_to_be_downloaded(everything_runs):
    hardware = machine("4090-48gb", disk_free_bytes=30 * 10**9)
    best, found = assessed(hardware)
    assert best == "qwen3.6-35b" and "39.2 GB more disk space" in found["flash-next-q2_0"].reason
    assert assessed(hardware, ["flash-next-q2_0"])[0] == "flash-next-q2_0"


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_an_outline_has_the_bytes_of_its_file(entry):
    model = entry.outline()
    experts = cache_bytes(model, model.expert_count)
    dense = sum(tensor.nbytes for tensor in {*model.dense_tensors(), model.embedding})
    assert experts == pytest.approx(entry.expert_bytes, rel=0.005)
    assert experts + dense + entry.table_bytes == pytest.approx(
        entry.converted_bytes or entry.download_bytes, rel=0.005
    )
    assert 4 < 8 * model.head.nbytes / prod(model.head.shape) < 10, "the shape does not suit the size"


def test_an_mtp_file_is_refused_for_an_outline(tmp_path):
    with pytest.raises(UserError, match="cannot be checked without the header"):
        plan(machine("5070-12gb"), find("flash-next-q2_0").outline(), {"draft": write_tiny_mtp(tmp_path / "mtp.gguf")})


@pytest.mark.parametrize("limit", [2.5, 2.8, 3.2, 4])  # at 3 GiB, one slot decides whether every expert fits
def test_the_starters_outline_is_planned_like_its_file(granite, limit):
    hardware = machine("2060s-8gb-pcie3x8")
    outlined, real = (plan(hardware, model, {"vram_limit": limit}) for model in (STARTER.outline(), load(granite)))
    assert replace(outlined.settings, expert_cache=0) == replace(real.settings, expert_cache=0)
    assert outlined.vram_parts == pytest.approx(real.vram_parts, rel=0.02)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published list of Flash-Next's tensors")
def test_flash_nexts_outline_has_the_published_number_of_dense_values():
    rows = csv.DictReader(PUBLISHED.read_text().splitlines(), delimiter="\t")
    dense = [row["ne"] for row in rows if "_exps" not in row["name"] and "token_embd" not in row["name"]]
    published = sum(prod(map(int, shape.split(","))) for shape in dense)
    outlined = sum(prod(tensor.shape) for tensor in find("flash-next-q2_0").outline().dense_tensors())
    assert outlined == pytest.approx(published, rel=0.01)
