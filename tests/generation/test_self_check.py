"""What a start does with the self-check's outcomes. The GPUs are described, and the check's child is scripted."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from greenroom import Engine
from greenroom.cli import doctor
from greenroom.cli.generate import run_generate
from greenroom.errors import UserError
from greenroom.generation.loading import fitting_plan, plan_for_prompt, serving_plan
from greenroom.hardware import nvidia, self_check_record
from greenroom.hardware.description import Gpu, SelfCheck, hardware_from_json
from greenroom.hardware.probe import probe
from greenroom.runtime import self_check
from greenroom.settings import NO_PREFILL
from tests.support.commands import wait_until
from tests.support.feeding import load
from tests.support.serving import server_thread

GIB = 1 << 30
RTX_5070 = Gpu("RTX 5070", 12 * GIB, 11 * GIB, 50.0, True, compute_capability="12.0", driver="580.1", uuid="aaaa")
RTX_3060 = replace(RTX_5070, name="RTX 3060", compute_capability="8.6", uuid="bbbb")


@pytest.fixture
def pc(monkeypatch, tmp_path, tiny_granite):
    def runs():
        file = tmp_path / "runs"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    state = SimpleNamespace(gpus=[RTX_5070], runs=runs, model=load(tiny_granite))
    state.script = lambda steps: monkeypatch.setenv("SCRIPT", json.dumps(steps))
    state.plan = lambda **overrides: fitting_plan(state.model, {"max_context": 256} | overrides)
    state.script({})
    for module in nvidia, doctor:
        monkeypatch.setattr(module, "find_gpus", lambda measure: nvidia.Gpus(tuple(state.gpus)))
    monkeypatch.setattr(self_check, "CHILD", "scripted_self_check")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"))
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    return state


def path_of(plan):
    settings = plan.settings
    return settings.device, settings.short_read, settings.cuda_graphs, settings.cuda_pdl


FASTEST = "cuda", 64, "on", "on"


def test_a_gpu_is_checked_once_and_again_after_a_change_of_card_driver_or_kernels(pc, monkeypatch):
    assert (path_of(plan := pc.plan()), plan.notices, len(pc.runs())) == (FASTEST, (), 1)
    serving_plan(pc.model, {}), plan_for_prompt(pc.model, {}, [1], 1)
    assert len(pc.runs()) == 1
    for count, gpu in enumerate([replace(RTX_5070, driver="590.0"), replace(RTX_5070, uuid="cccc")], 2):
        pc.gpus = [gpu]
        serving_plan(pc.model, {})
        assert len(pc.runs()) == count
    monkeypatch.setattr(self_check_record, "sources_digest", lambda: "other kernels")
    plan_for_prompt(pc.model, {}, [1], 1)
    assert len(pc.runs()) == 4


def test_a_plan_for_the_cpu_or_for_another_pc_checks_nothing(pc):
    pc.plan(device="cpu")
    described = hardware_from_json(probe().to_json())
    assert fitting_plan(pc.model, {}, described).settings.gpus and pc.runs() == []
    assert "aaaa" not in json.dumps(probe().to_json())


@pytest.mark.parametrize(
    ("trial", "outcomes", "path", "words"),
    [
        ("cuda_pdl", ["wrong"], ("cuda", 64, "on", "off"), "dependent launch (scripted wrong)"),
        ("cuda_graphs", ["error", "error"], ("cuda", 64, "off", "on"), "CUDA graphs (scripted error)"),
        ("cuda_graphs", ["crash", "hang"], ("cuda", 64, "off", "on"), "no answer in 1 s"),
        ("prefill", ["crash", "crash"], ("cuda", NO_PREFILL, "on", "on"), "ended with status 3"),
        ("decode", ["wrong"], ("cpu", 64, "on", "on"), "The model runs on the CPU."),
    ],
)
def test_a_failed_trial_gives_the_plainer_path_and_a_notice_at_every_start(
    pc, monkeypatch, trial, outcomes, path, words
):
    if "hang" in outcomes:
        monkeypatch.setattr(self_check, "TRIAL_SECONDS", 1.0)
    pc.script({f"0 {trial}": outcomes})
    first, runs = pc.plan(), pc.runs()
    (notice,) = first.notices
    assert path_of(first) == path and words in notice and "RTX 5070" in notice
    assert not any(psutil.pid_exists(run["pid"]) for run in runs)
    assert (path_of(later := pc.plan()), later.notices, pc.runs()) == (path, first.notices, runs)
    assert hardware_from_json(probe().to_json()).gpus == probe().gpus


def test_the_trials_after_a_failure_run_in_a_new_process_that_knows_of_it(pc):
    pc.script({"0 prefill": ["wrong"], "0 cuda_graphs": ["wrong"], "0 cuda_pdl": ["wrong"]})
    assert (path_of(plan := pc.plan()), len(plan.notices)) == (("cuda", NO_PREFILL, "off", "off"), 3)
    later = [(run["trials"], run["failed"]) for run in pc.runs()[1:]]
    assert later == [("cuda_graphs,cuda_pdl", "prefill"), ("cuda_pdl", "prefill,cuda_graphs")]


def test_a_crash_that_does_not_come_again_is_forgotten(pc):
    pc.script({"0 decode": ["crash"], "0 cuda_graphs": ["error"]})
    assert (path_of(plan := pc.plan()), plan.notices, probe().gpus[0].self_check) == (FASTEST, (), SelfCheck())


@pytest.mark.parametrize("outcome", ["busy", *["killed"] * (sys.platform != "win32")])
def test_a_lack_of_memory_postpones_the_check_to_the_next_start(pc, outcome):
    pc.script({"0 prefill": [outcome]})
    assert path_of(plan := pc.plan()) == FASTEST and "unchecked" in plan.notices[0]
    assert probe().gpus[0].self_check is None
    assert (pc.plan().notices, probe().gpus[0].self_check) == ((), SelfCheck())


@pytest.mark.parametrize(("before", "after"), [(GIB // 2, 11 * GIB), (11 * GIB, GIB // 2)])
def test_no_error_counts_while_a_game_fills_the_vram(pc, monkeypatch, before, after):
    monkeypatch.setattr(self_check, "free_vram_bytes", lambda gpu: after)
    pc.script({"0 decode": ["error", "error"]})
    outcome = self_check.run_self_check(replace(RTX_5070, vram_free_bytes=before), 0)
    assert "nearly full" in outcome.postponed and probe().gpus[0].self_check is None


def test_a_check_that_cannot_start_costs_the_gpu_for_this_start_only(pc):
    pc.script({"0 start": ["error"]})
    assert (plan := pc.plan()).settings.device == "cpu" and "did not start" in plan.notices[0]
    assert path_of(pc.plan()) == FASTEST


def test_what_the_user_gave_is_obeyed_or_refused_and_never_changed(pc):
    pc.gpus = [RTX_5070, RTX_3060]
    pc.script({"0 cuda_pdl": ["wrong"], "1 decode": ["wrong"]})
    plan = pc.plan(device="cuda", cuda_pdl="on")
    assert plan.settings.cuda_pdl == "on" and "--cuda-pdl on is obeyed" in plan.notices[0]
    with pytest.raises(UserError, match=r"names cuda:1.*RTX 3060 failed the self-check \(scripted wrong\)"):
        pc.plan(device="cuda:1")
    pc.gpus = [RTX_3060]
    with pytest.raises(UserError, match=r"--device cuda needs.*failed the self-check.*Leave out --device cuda"):
        pc.plan(device="cuda")
    assert pc.plan(device="cpu").notices == ()


def test_the_second_gpu_is_checked_and_used_when_the_first_fails(pc):
    pc.gpus = [RTX_5070, replace(RTX_3060, vram_gb_s=100.0)]
    pc.script({"0 decode": ["wrong"]})
    plan = pc.plan()
    assert plan.settings.device == "cuda:1" and "RTX 5070" in plan.notices[0] and "CPU" not in plan.notices[0]
    assert [(run["gpu"], "cuda_pdl" in run["trials"]) for run in pc.runs()] == [(0, True), (1, False)]


def test_a_plan_names_the_gpus_that_failed_and_gives_each_warning_once(pc, monkeypatch):
    pc.script({"0 decode": ["wrong"], "1 cuda_graphs": ["wrong"]})
    plan = pc.plan()
    assert (plan.failed_gpus, plan.gpu_warnings, len(plan.notices)) == ((0,), plan.notices, 1)
    assert (pc.plan(device="cpu").failed_gpus, pc.plan(device="cpu").gpu_warnings) == ((0,), ())
    pc.gpus = [RTX_5070, RTX_3060]
    plan = pc.plan()
    assert (plan.failed_gpus, plan.gpu_warnings, len(plan.notices)) == ((0,), plan.notices, 2)

    gpus = RTX_5070, replace(RTX_3060, vram_free_bytes=1 << 20)
    monkeypatch.setattr(nvidia, "find_gpus", lambda measure: nvidia.Gpus(gpus, left_out=("A third is too old.",)))
    too_old, failed, full = pc.plan().gpu_warnings
    assert too_old == "A third is too old." and "RTX 5070 failed" in failed and "RTX 3060 is not used" in full


def test_a_split_does_without_what_either_gpu_cannot_do(pc):
    pc.gpus = [RTX_5070, RTX_3060]
    pc.script({"1 cuda_graphs": ["wrong"]})
    assert path_of(pc.plan(device="cuda:0,cuda:1")) == ("cuda:0,cuda:1", 64, "off", "on")
    assert (path_of(alone := pc.plan(device="cuda")), alone.notices) == (FASTEST, ())


@pytest.mark.parametrize(
    ("old", "new"), [('"format": 1', '"format": 2'), ('"scripted wrong"', "7"), ('"prefill"', '"other"'), ("}", "")]
)
def test_a_verdict_that_cannot_be_read_is_not_believed(pc, tmp_path, old, new):
    pc.script({"0 decode": ["wrong"]})
    pc.plan()
    file = tmp_path / "self-check.json"
    file.write_text(file.read_text().replace(old, new))
    assert path_of(pc.plan()) == FASTEST


def test_a_cancelled_start_ends_the_check_and_stores_nothing(pc):
    def cancel(stage, done, total):
        if done:
            raise KeyboardInterrupt

    pc.script({"0 decode": ["hang"]})
    with pytest.raises(KeyboardInterrupt):
        fitting_plan(pc.model, {}, progress=cancel)
    assert not psutil.pid_exists(pc.runs()[0]["pid"]) and probe().gpus[0].self_check is None


def test_the_doctor_checks_again_and_its_verdict_replaces_the_old_one(pc):
    pc.script({"0 cuda_graphs": ["wrong", "busy"]})
    checks = [doctor._self_check()]
    assert pc.plan().settings.cuda_graphs == "off"
    checks += [doctor._self_check(), doctor._self_check()]
    assert [check.status for check in checks] == ["failed", "skipped", "ok"] and "CUDA graphs" in checks[0].message
    assert path_of(pc.plan()) == FASTEST


def test_python_the_terminal_and_the_api_say_why_the_cpu_is_used(pc, tiny_granite, capsys):
    pc.script({"0 decode": ["wrong"]})
    with Engine.load(tiny_granite) as engine:
        assert engine.settings.device == "cpu" and "failed the self-check" in engine.notices[0]
    run_generate(str(tiny_granite), {}, None, "1,2", 2, None, None, True, None)
    assert engine.notices[0] in " ".join(capsys.readouterr().err.split())
    with server_thread(tiny_granite, device="auto") as client:
        wait_until(lambda: client.ask("/health")[0] == 200)
        assert client.stats()["notices"] == engine.notices
