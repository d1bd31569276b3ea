"""The self-check's trials on the emulator, and whole first starts on a real GPU."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from greenroom import Engine
from greenroom.backends.cuda.self_check import Trials, reports
from greenroom.errors import LastingFault, UserError
from greenroom.generation.sampling import Sampling
from greenroom.hardware.description import SelfCheck
from greenroom.hardware.nvidia import free_vram_bytes
from greenroom.hardware.probe import probe
from greenroom.runtime import self_check
from tests.support.emulator import EmulatedGpu
from tests.support.faulty_gpu import FaultyGpu

TRIALS = ["decode", "prefill", "cuda_graphs", "cuda_pdl"]


def last_report(builder, folder, trial, names, misbehave=None, failed=()):
    trials = Trials(folder, lambda settings: FaultyGpu(EmulatedGpu(builder), settings, trial, misbehave), failed)
    return list(reports(trials, names))[-1]


def test_a_sound_gpu_passes_every_trial(builder, tmp_path):
    found = reports(Trials(tmp_path, lambda settings: EmulatedGpu(builder), ()), TRIALS)
    assert list(found) == [{"step": step, "outcome": "passed"} for step in ("start", *TRIALS)]


@pytest.mark.parametrize("trial", ["decode", "prefill", "cuda_graphs"])
def test_a_kernel_that_computes_too_little_fails_its_trial(builder, tmp_path, monkeypatch, trial):
    monkeypatch.setattr(torch, "empty", torch.zeros)  # or what it leaves out may still be there from an earlier test
    report = last_report(builder, tmp_path, trial, [trial])
    assert (report["step"], report["outcome"]) == (trial, "wrong")


@pytest.mark.parametrize(("broken", "later"), [("prefill", "decode"), ("cuda_graphs", "cuda_pdl")])
def test_a_trial_does_not_need_what_another_found_broken(builder, tmp_path, broken, later):
    def crash(gpu):
        raise LastingFault("CUDA reported CUDA_ERROR_ILLEGAL_ADDRESS. Restart the engine.")

    expected = {"step": broken, "outcome": "error", "cause": "CUDA reported CUDA_ERROR_ILLEGAL_ADDRESS"}
    assert last_report(builder, tmp_path, broken, [later, broken], crash, failed=[broken]) == expected


@pytest.mark.parametrize(
    "error",
    [UserError("No room."), MemoryError(), LastingFault("CUDA reported CUDA_ERROR_OUT_OF_MEMORY. Restart the engine.")],
)
def test_a_lack_of_memory_is_not_held_against_the_gpu(builder, tmp_path, error):
    def fail(gpu):
        raise error

    assert last_report(builder, tmp_path, "decode", TRIALS, fail)["outcome"] == "busy"


@pytest.fixture
def first_start(monkeypatch, tmp_path, greenroom_home):
    """No verdict is stored yet. The compiled kernels are those of the other tests."""
    (greenroom_home / "kernels").mkdir(exist_ok=True)
    (tmp_path / "kernels").symlink_to(greenroom_home / "kernels")
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")


def reply(path):
    with Engine.load(path, max_context=256) as engine:
        assert len(list(engine.generate(list(range(100)), 4, Sampling(temperature=0)))) == 4
        return engine.settings, engine.notices


@pytest.mark.gpu
def test_a_real_gpu_passes_at_its_first_start_and_is_not_checked_again(first_start, tiny_granite, monkeypatch):
    settings, notices = reply(tiny_granite)
    assert (settings.device, notices, probe().gpus[0].self_check) == ("cuda", [], SelfCheck())
    monkeypatch.setattr(self_check, "CHILD", "no_such_module")
    assert reply(tiny_granite)[1] == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "plainer", "words"),
    [
        ("decode:wrong", {"device": "cpu"}, "runs on the CPU"),
        ("prefill:illegal address", {"device": "cuda", "short_read": 16_777_216}, "illegal"),
        ("cuda_graphs:crash", {"cuda_graphs": "off", "cuda_pdl": "on"}, "ended with status"),
        ("cuda_graphs:hang", {"cuda_graphs": "off", "cuda_pdl": "on"}, "no answer"),
        ("cuda_pdl:wrong", {"cuda_graphs": "on", "cuda_pdl": "off"}, "results changed"),
    ],
)
def test_a_real_fault_gives_a_reply_on_the_plainer_path(first_start, tiny_granite, monkeypatch, fault, plainer, words):
    if "pdl" in fault and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no programmatic dependent launch")
    monkeypatch.setattr(self_check, "CHILD", "tests.support.faulty_gpu")
    monkeypatch.setattr(self_check, "TRIAL_SECONDS", 5.0)
    monkeypatch.setenv("FAULT", fault)
    settings, notices = reply(tiny_granite)
    assert len(notices) == 1 and words.lower() in notices[0].lower(), notices
    assert settings == replace(settings, **plainer)
    assert list(probe().gpus[0].self_check.failures) == [fault.partition(":")[0]]


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it would take the other tests' VRAM")
def test_vram_that_is_really_full_leaves_no_verdict(first_start):
    gpu = probe().gpus[0]  # before the game starts
    game = torch.empty(torch.cuda.mem_get_info()[0] - (100 << 20), dtype=torch.uint8, device="cuda")
    outcome = self_check.run_self_check(gpu, 0)
    assert free_vram_bytes(gpu) < gpu.vram_free_bytes // 2
    del game
    torch.cuda.empty_cache()
    assert (outcome.verdict, bool(outcome.postponed), probe().gpus[0].self_check) == (SelfCheck(), True, None)
