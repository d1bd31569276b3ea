"""`greenroom bench`: the standard run, beside what the planner expects of it."""

import gc
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import PureWindowsPath
from time import perf_counter
from typing import Any

from greenroom.cli.bench_report import report_lines
from greenroom.cli.bench_runs import FIRST_PROMPT_TOKENS, Bench, check_long_prompt, run_lengths, time_imports
from greenroom.cli.terminal import note, printable, progress_output, show, show_json
from greenroom.errors import UserError
from greenroom.experts.layout import cache_bytes
from greenroom.flags import to_flags
from greenroom.generation.loading import Overrides, open_model
from greenroom.hardware.cpu_probe import mean_timing
from greenroom.hardware.description import Hardware
from greenroom.hardware.host import cpu_name
from greenroom.hardware.probe import probe
from greenroom.hub.pull import obtain_model
from greenroom.models.wording import worded
from greenroom.planner import forecast
from greenroom.planner.cost_model import step_limit_s
from greenroom.planner.expert_speed import measure_experts_gb_s
from greenroom.planner.overrides import with_chosen_mtp
from greenroom.planner.placement import placement_of
from greenroom.planner.quantisations import best_quantisation
from greenroom.planner.search import Plan
from greenroom.progress import silent
from greenroom.settings import OFF

_FROM_A_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:|~)?[\\/]\S.*")
"""To the line's end, since a folder's name may hold spaces and punctuation."""


def run_bench(
    name: str,
    overrides: Overrides,
    prompt_tokens: int | None,
    max_tokens: int | None,
    long_tokens: int | None,
    repeat: int,
    as_json: bool,
    as_lines: bool,
) -> None:
    """The model is loaded twice, since an MTP layer's memory is part of what speculative decoding costs."""
    if overrides.get("prompt_cache"):
        raise UserError("bench times the prefill of whole prompts, so it takes no --prompt-cache. Leave it out.")
    with progress_output(as_lines) as progress:
        path = obtain_model(best_quantisation(name, progress, overrides), progress)
        progress("Measuring this PC", 0, 0)
        hardware = probe(path, measure=True)
        import_s = time_imports() if hardware.usable_gpu else forecast.IMPORT_SECONDS  # before a model fills the RAM
        opened = open_model(str(path), progress)
    model, given = opened.model, overrides.get("max_context")
    context = min(given, model.context) if isinstance(given, int) else model.context
    prompt, reply = run_lengths(context, prompt_tokens, max_tokens)
    bench = Bench(opened, hardware, prompt, reply, repeat, long_tokens, as_lines)
    check_long_prompt(context, long_tokens, bench.reply)
    drafting = bench.plan(overrides)  # before anything is loaded, so that a mistake costs no time
    began = perf_counter()  # a first use's checksum and self-check are over, so the file is opened as at a later start
    opened = open_model(str(path), silent)
    model, bench = opened.model, replace(bench, opened=opened)
    plain = bench.plan({**overrides, "spec": 1, "draft": OFF})
    open_s = perf_counter() - began
    for warning in plain.gpu_warnings:  # before the minutes that the runs take
        note(warning)

    timings, drafted = bench.time(plain), bench.time(drafting) if drafting.settings.spec != 1 else None
    cpu = mean_timing([cpu for each in (timings, drafted) if each for cpu in each.pop("cpu_timings")])
    hardware = replace(hardware, ram_gb_s=cpu["ram_gb_s"], python_us=cpu["python_us"], thread_gb_s=cpu["thread_gb_s"])
    settings, experts_gb_s, pool_ram_gb_s = plain.settings, None, None
    if settings.backend == "native":
        gc.collect()  # the last engine's host copies may fill the RAM
        with progress_output(as_lines) as progress:
            progress(worded("Timing the CPU's experts", model.is_dense), 0, 0)
            experts_gb_s, pool_ram_gb_s = measure_experts_gb_s(hardware, model, settings)
    timings = _shareable_timings(bench, plain, hardware, import_s, timings)
    drafted = drafted and _shareable_timings(bench, drafting, hardware, import_s, drafted)
    # A limit must hold even if the runs were disturbed.
    fastest = replace(hardware, ram_gb_s=max(hardware.ram_gb_s, pool_ram_gb_s or 0))
    limit_s = step_limit_s(fastest, model, settings, timings["hit_rate"] or 0, bench.prompt + bench.reply // 2)
    # A note may quote an error that names a folder.
    shareable = replace(hardware, gpus=tuple(replace(gpu, holders=()) for gpu in hardware.gpus), notes=())
    lengths = {
        "--prompt-tokens": prompt_tokens,
        "--max-tokens": max_tokens,
        "--long-tokens": long_tokens,
        "--repeat": repeat,
    }
    report = {
        "model": _without_folder(model.name),
        "synthetic": opened.synthetic,
        "expert_count": model.expert_count,
        "expert_bytes": cache_bytes(model, model.expert_count),
        "expert_types": sorted({matrix.type.name for layer in model.layers for matrix in layer.moe.experts.matrices}),
        "command": _command(name, lengths, overrides),
        "version": version("greenroom"),
        "cpu": cpu_name(),
        "hardware": shareable.to_json(),
        "prompt_tokens": bench.prompt,
        "max_tokens": bench.reply,
        **timings,
        "first_token_s": open_s + timings["first_token_s"],
        "drafted": drafted,
        "cpu_experts_gb_s": experts_gb_s,
        "pool_ram_gb_s": pool_ram_gb_s,
        "probed_ram_gb_s": bench.probed.ram_gb_s,
        "window_ms": 1000 / timings["decode_tok_s"],
        "window_limit_ms": {part: 1000 * seconds for part, seconds in limit_s.items()},
    }
    markdown = printable(worded("\n".join(report_lines(report)), model.is_dense))
    if as_json or as_lines:
        show_json(report | {"markdown": markdown})
    else:
        show(markdown)


def _shareable_timings(
    bench: Bench, plan: Plan, hardware: Hardware, import_s: float, timings: dict[str, Any]
) -> dict[str, Any]:
    """With the planner's figure for each."""
    settings, disk = plan.settings, plan.disk_bytes
    placed = placement_of(hardware, with_chosen_mtp(bench.opened.model, {"draft": settings.draft}), settings)
    timings["predicted"] = forecast.reply_speeds(placed, disk, bench.prompt, bench.reply)
    if settings.spec == 1:
        timings["predicted"]["cache_hit_rate"] = forecast.cache_hit_rate_after(placed, bench.prompt)
        timings["predicted"]["first_token_s"] = forecast.first_token_s(placed, disk, FIRST_PROMPT_TOKENS, import_s)
    if long := timings["long"]:
        long["predicted"] = forecast.reply_speeds(placed, disk, long["prompt_tokens"], bench.reply)
    notices = [_FROM_A_PATH.sub("[a path, and the rest]", notice) for notice in timings["notices"]]
    return timings | {"settings": _shareable(timings["settings"]), "notices": notices}


def _without_folder(name: str) -> str:
    """Also for the name in a model's header, which may be the path that it was converted from, on any system."""
    return PureWindowsPath(name).name or "MODEL"


def _shareable(settings: Mapping[str, object]) -> dict[str, object]:
    return {
        name: _without_folder(str(value)) if name in ("draft", "mmproj") and value else value
        for name, value in settings.items()
    }


def _command(name: str, lengths: Mapping[str, int | None], overrides: Overrides) -> str:
    own = [word for flag, value in lengths.items() if value is not None for word in (flag, str(value))]
    return shlex.join(["greenroom", "bench", _without_folder(name), *own, *to_flags(_shareable(overrides))])
