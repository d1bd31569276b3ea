import json
import re
import shlex
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
import pytest

from greenroom.cli import bench
from greenroom.cli.bench_report import report_lines
from greenroom.cli.bench_runs import long_length, long_stretch, run_lengths, stretch
from greenroom.experts.profile import load_profile, save_profile
from greenroom.generation.engine import Engine
from greenroom.hardware import host, nvidia
from greenroom.hardware.description import Holder, SelfCheck, load_hardware
from greenroom.hardware.self_check_record import store_verdict
from greenroom.hub import pull
from greenroom.models.loader import Loader
from greenroom.planner import expert_speed
from greenroom.runtime import self_check
from tests.support.feeding import load
from tests.support.tiny import DENSE_FAMILIES, FAMILIES, OTHER_MOE_FAMILIES, write_tiny, write_tiny_mtp

QUICK = "--device", "cpu", "--max-context", 16, "--repeat", 1, "--spec", 1
WITH_A_CARD = load_hardware(Path(__file__).parents[1] / "hardware" / "machines" / "5070-12gb.json")


def as_text(report):
    return "\n".join(report_lines(report))


def test_the_standard_run_and_how_it_shrinks():
    assert run_lengths(32768, None, None) == (4096, 256)
    assert stretch(1000, 4096, 248_320) == list(range(1000, 5096))
    assert run_lengths(2048, None, None) == (1792, 256)
    assert run_lengths(2048, 2000, None) == (2000, 48)
    assert set(stretch(28000, 400, 301)) == set(range(301))


def test_bench_counts_each_run_apart(cli, tiny_qwen):
    flags = "--max-context", 128, "--expert-cache", 30, "--foresight-slots", 2, "--foresight-budget", 8, "--spec", 1
    report = json.loads(cli("bench", tiny_qwen, "--device", "cpu", *flags, "--repeat", 2, "--json").out)
    assert (report["prompt_tokens"], report["max_tokens"]) == (96, 32)
    assert len({run["first_prompt_id"] for run in report["runs"]}) == 2
    for run in report["runs"]:
        assert len(run["token_ids"]) == 32
        assert run["counters"]["expert_lookups"] == 39 * 4 * 4  # the prompt's last 8 tokens, and 31
        cached, foreseen = run["counters"]["cache_hits"], run["counters"]["foresight_hits"]
        assert cached and foreseen and run["hit_rate"] == (cached + foreseen) / (39 * 4 * 4) < 1


def test_bench_times_without_and_with_drafts_prefills_every_prompt_and_names_no_folder(cli, tiny_qwen, tmp_path):
    draft = write_tiny_mtp(tmp_path / "mtp.gguf")
    arguments = "bench", tiny_qwen, "--device", "cpu", "--max-context", 64, "--draft", draft, "--spec", 3
    printed = cli(*arguments, "--repeat", 5, "--json").out  # the fifth prompt is the first again
    report = json.loads(printed)
    plain, drafted = report["runs"], report["drafted"]["runs"]
    assert (report["settings"]["draft"], report["drafted"]["settings"]["draft"]) == (None, "mtp.gguf")
    assert not any(run["counters"]["drafts_offered"] for run in plain)
    assert all(run["counters"]["drafts_offered"] for run in drafted)
    assert not any(run["counters"]["prompt_tokens_reused"] for run in plain + drafted)
    assert [run["token_ids"] for run in plain] == [run["token_ids"] for run in drafted]
    assert report["cpu_experts_gb_s"] > 0 and report["first_token_s"] > report["load_s"]
    model, ram_gb_s = load(tiny_qwen), max(report["hardware"]["ram_gb_s"], report["pool_ram_gb_s"])
    routed = sum(m.matrix_bytes for layer in model.layers for m in layer.moe.experts.matrices) * model.experts_used
    assert report["window_limit_ms"]["experts"] == pytest.approx(routed / ram_gb_s / 1e6, rel=0.01)

    text = cli(*arguments, "--repeat", 2).out
    assert re.search(r"\| none +\| [\d,]+ \([\d,]+ to [\d,]+\)", text) and re.search(r"\| MTP layer .*% of \d+", text)
    assert tmp_path.name not in text + printed
    assert "takes no --prompt-cache" in cli("bench", tiny_qwen, "--prompt-cache", 1).err


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_MOE_FAMILIES, *DENSE_FAMILIES])
def test_every_family_gets_a_report_when_only_some_of_its_experts_are_timed(cli, tmp_path, monkeypatch, family):
    monkeypatch.setattr(expert_speed, "SAMPLE_BYTES", 1)
    monkeypatch.setattr(bench, "probe", lambda path, measure: replace(WITH_A_CARD, gpus=(), cpu_isas=("scalar",)))
    report = json.loads(cli("bench", write_tiny(tmp_path / "model.gguf", family), *QUICK, "--json").out)
    assert report["cpu_experts_gb_s"] > 0 and "| Decode, tok/s" in report["markdown"]


def test_the_reports_command_gives_the_same_settings_again(cli, tiny_qwen, tmp_path, monkeypatch):
    draft = write_tiny_mtp(tmp_path / "my mtp.gguf")
    (model := tmp_path / "my model.gguf").write_bytes(tiny_qwen.read_bytes())
    flags = "--draft", draft, "--expert-cache", 24, "--verify", "--max-tokens", 3
    first = json.loads(cli("bench", model, *QUICK[:-1], 2, *flags, "--json").out)
    monkeypatch.chdir(tmp_path)
    again = json.loads(cli(*shlex.split(first["command"])[1:], "--json").out)
    assert again["drafted"]["settings"] == first["drafted"]["settings"]
    assert (again["max_tokens"], len(again["runs"])) == (3, 1)
    assert re.search(r"Experts: \d+ in Q8_0 \(\d+ MiB\), 24 of them cached", as_text(first))
    for slots, percent in (4900, 20), (4700, 19), (24_575, 99), (24_576, 100):
        larger = first | {"expert_count": 24_576, "settings": first["settings"] | {"expert_cache": slots}}
        assert f"{slots:,} of them cached ({percent}%)" in as_text(larger)


def test_a_folder_in_the_header_or_in_the_drivers_error_is_not_reported(cli, tiny_qwen, monkeypatch):
    unusable = replace(WITH_A_CARD, notes=("CUDA did not start (/home/ann/cuda.so: no symbol).",))
    monkeypatch.setattr(bench, "probe", lambda path, measure: replace(unusable, cpu_isas=("scalar",)))
    monkeypatch.setattr(Loader, "name", r"C:\Users\ann\Tiny")
    said = ["It gave 3 tok/s (/home/ann/x.so: no symbol).", r"No C:\Users\Lee, ann\x.dll.", "See /home/ann"]
    monkeypatch.setattr(Engine, "notices", said)
    result = cli("bench", tiny_qwen, *QUICK, "--json")
    assert "- It gave 3 tok/s (" in json.loads(result.out)["markdown"]
    assert json.loads(result.out)["model"] == "Tiny" and not re.search(r"\bann\b", result.out)
    assert "- GPU (not used): " in as_text(json.loads(result.out))


def test_why_the_gpu_is_left_out_is_said_once_and_before_the_runs(cli, tiny_qwen, tmp_path, monkeypatch):
    def bench_with(gpu):
        monkeypatch.setattr(nvidia, "find_gpus", lambda measure: nvidia.Gpus((gpu,)))
        result = cli("bench", tiny_qwen, *QUICK[2:])
        assert "- GPU (not used)" in result.out and "hit rate" not in result.err
        return result.err.partition("Run 1")[0], result.out

    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    gpu = replace(WITH_A_CARD.gpus[0], uuid="aaaa")
    before, report = bench_with(replace(gpu, vram_free_bytes=1 << 20, holders=(Holder("a-game", 11 << 30),)))
    assert "Close a-game" in before and "a-game" not in report
    store_verdict(gpu, SelfCheck(decode="wrong numbers"))
    assert [text.count("failed the self-check (wrong numbers)") for text in bench_with(gpu)] == [1, 1]
    planned = json.loads(cli("plan", tiny_qwen, "--json").out)
    assert (planned["failed_gpus"], planned["gpu_warnings"]) == ([0], planned["notices"])


def test_a_first_uses_checksum_and_self_check_are_no_part_of_the_start(cli, tiny_qwen, tmp_path, monkeypatch):
    slow = set()

    def run_self_check(gpu, index, progress):
        slow.add("self-check")
        store_verdict(gpu, verdict := SelfCheck(decode="wrong numbers"))
        return self_check.Outcome(verdict)

    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    monkeypatch.setattr(nvidia, "find_gpus", lambda measure: nvidia.Gpus((replace(WITH_A_CARD.gpus[0], uuid="aaaa"),)))
    monkeypatch.setattr(self_check, "run_self_check", run_self_check)
    monkeypatch.setattr(pull, "_verify_shards", lambda file, progress: slow.add("checksum"))
    monkeypatch.setattr(bench, "perf_counter", lambda: perf_counter() + 1000 * len(slow))
    report = json.loads(cli("bench", tiny_qwen, *QUICK[2:], "--json").out)
    assert len(slow) == 2 and report["load_s"] < report["first_token_s"] < 1000


def test_predictions_are_the_plans_and_a_disturbed_probe_spoils_no_share_or_limit(
    cli, tiny_qwen, tmp_path, monkeypatch
):
    def bench_and_plan(probed_gb_s):
        monkeypatch.setattr(host, "measure_ram_gb_s", lambda threads, free: probed_gb_s)
        flags = "--device", "cpu", "--spec", 1, "--pool-workers", 2
        report = json.loads(cli("bench", tiny_qwen, *flags, "--repeat", 1, *lengths, "--json").out)
        planned = json.loads(cli("plan", tiny_qwen, *flags, "--json").out)
        assert report["predicted"]["decode_tok_s"] == pytest.approx(planned["expected_decode_tok_s"], rel=0.02)
        assert (report["hardware"]["ram_gb_s"], report["pool_ram_gb_s"]) == (probed_gb_s, 20)
        return report

    lengths = "--prompt-tokens", 4, "--max-tokens", 2
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    monkeypatch.setattr(expert_speed, "measure_ram_gb_s", lambda threads, free: 10.0 * threads)
    monkeypatch.setattr("greenroom.hardware.cpu_probe.measure_cpu", lambda n: {"python_us": 9.0, "thread_gb_s": 14.0})
    report, calm = bench_and_plan(0.5), bench_and_plan(18.0)
    assert report["window_limit_ms"] == calm["window_limit_ms"]
    assert ["the probe or the runs were disturbed" in each["markdown"] for each in (report, calm)] == [True, False]
    large = report | {"cpu_experts_gb_s": 15, "expert_bytes": 1 << 30}
    assert "75% of the 20.0 GB/s" in as_text(large)
    assert "too small" in as_text(report | {"expert_bytes": 1000})


def test_predictions_rest_on_the_cpus_mean_timing_between_the_runs(cli, tiny_qwen, tmp_path, monkeypatch):
    def bench_with(*python_us):
        timings = iter({"python_us": us, "thread_gb_s": 14.0} for us in (16.0, *python_us))  # the probe's first
        monkeypatch.setattr("greenroom.hardware.cpu_probe.measure_cpu", lambda cores: next(timings))
        return json.loads(cli("bench", tiny_qwen, *QUICK, "--repeat", 2, "--json").out)

    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    monkeypatch.setattr(host, "measure_ram_gb_s", lambda threads, free: 18.0)
    unsteady, steady, fast = bench_with(10.0, 10.0, 40.0), bench_with(20.0, 20.0, 20.0), bench_with(10.0, 10.0, 10.0)
    speeds = [report["predicted"]["decode_tok_s"] for report in (unsteady, steady, fast)]
    assert speeds[0] == speeds[1] < 0.8 * speeds[2]
    assert "Python's test takes 20.0 microseconds" in unsteady["markdown"]


def test_predictions_rest_on_the_rams_mean_timing_between_the_runs(cli, tiny_qwen, tmp_path, monkeypatch):
    def bench_with(probed, *between):
        timings = iter([probed, *between])
        monkeypatch.setattr(host, "measure_ram_gb_s", lambda threads, free: next(timings))
        report = json.loads(cli("bench", tiny_qwen, *QUICK, "--pool-workers", 1, "--json").out)
        remarks.append("the probe or the runs were disturbed" in report["markdown"])
        return report["hardware"]["ram_gb_s"], report["predicted"]["decode_tok_s"]

    remarks = []
    monkeypatch.setattr(expert_speed, "measure_ram_gb_s", lambda threads, free: 2.0)
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    monkeypatch.setattr("greenroom.hardware.cpu_probe.measure_cpu", lambda n: {"python_us": 9.0, "thread_gb_s": 14.0})
    unsteady, steady, slow = bench_with(0.2, 1.0, 3.0), bench_with(9.0, 2.0, 2.0), bench_with(9.0, 0.2, 0.2)
    assert unsteady == steady and steady[0] == 2 and slow[1] < 0.8 * steady[1]
    assert remarks == [True, False, True]  # a slow probe also makes the plan, and later ones


def test_its_made_up_prompts_teach_the_cache_nothing(cli, tiny_qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    model = load(tiny_qwen)
    save_profile(model, profile := np.arange(model.expert_count, dtype=np.float32))
    assert cli("bench", tiny_qwen, *QUICK, "--expert-cache", 24).status == 0
    assert load_profile(model).tolist() == profile.tolist()


def test_a_long_run_is_the_longest_that_the_context_and_the_time_allow():
    assert long_length(262_144, 4096, 256, 6000) == 131_072 - 256
    assert long_length(262_144, 4096, 256, 2750) == 65_536 - 256
    assert long_length(32_768, 4096, 256, 2750) == 32_768 - 256
    assert long_length(32_768, 4096, 256, 700) == 16_384 - 256
    assert long_length(32_768, 4096, 256, 250) == long_length(8192, 4096, 256, 6000) == 0
    assert long_length(32_768, 30_000, 256, 6000) == 0
    ids = long_stretch(131_072, 248_320)
    assert set(ids) == set(range(1000, 33_768)) and ids[-4096:] == stretch(19000, 4096, 248_320)


def test_each_figure_stands_beside_the_planners_and_a_long_context_beside_the_short(cli, tiny_qwen, tmp_path):
    flags = "--device", "cpu", "--spec", 1, "--expert-cache", 30, "--prompt-tokens", 20, "--max-tokens", 8
    *stages, report = map(
        json.loads, cli("bench", tiny_qwen, *flags, "--long-tokens", 150, "--json-lines").out.splitlines()
    )
    assert {"Run 3 of 3, without drafts", "Run with 150 tokens"} <= {line["stage"] for line in stages}
    long, predicted, text = report["long"], report["predicted"], report["markdown"]
    assert (long["prompt_tokens"], len(long["token_ids"]), text) == (150, 8, as_text(report))
    assert long["predicted"]["decode_tok_s"] < predicted["decode_tok_s"] and "--long-tokens 150" in report["command"]
    (pc := tmp_path / "pc.json").write_text(json.dumps(report["hardware"]))
    planned = json.loads(cli("plan", tiny_qwen, *flags[:6], "--hardware", pc, "--json").out)
    assert predicted["decode_tok_s"] == pytest.approx(planned["expected_decode_tok_s"], rel=0.05)

    figures = {"decode_tok_s": 80, "prompt_tok_s": 2000, "cache_hit_rate": 0.8, "hit_rate": 0.9, "first_token_s": 5}
    expected = {"decode_tok_s": 88, "prompt_tok_s": 1900, "cache_hit_rate": 0.6, "first_token_s": 4}
    long |= {"decode_tok_s": 60, "prompt_tok_s": 1800, "predicted": {"decode_tok_s": 44, "prompt_tok_s": 1900}}
    text = re.sub(" +", " ", as_text(report | figures | {"predicted": expected}))
    for line in (
        "| Decode, tok/s | 80.0 | 88.0 | +10% |",
        "| Prefill, tok/s | 2,000 | 1,900 | -5% |",
        "| Decode after 150 tokens, tok/s | 60.0 | 44.0 | -27% |",
        "| Hit rate without Foresight | 80.0% | 60.0% | -25% |",
        "| Start to first token, s | 5.0 | 4.0 | -20% |",
        "decode keeps 75% (predicted 50%) of its speed at 20 tokens, and prefill 90% (predicted 100%)",
    ):
        assert line in text
    assert "Long context: not timed" in as_text(report | {"long": None})
    assert "Lower --long-tokens" in cli("bench", tiny_qwen, "--max-context", 64, "--long-tokens", 60).err
