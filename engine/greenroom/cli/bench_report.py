"""What `greenroom bench` found, as Markdown that also reads well in a terminal. It names no folder and no program."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.flags import to_flags
from greenroom.hardware.host import SAMPLE_BYTES
from greenroom.planner.memory import amount, percentage
from greenroom.settings import gpus_of

Json = Mapping[str, Any]

_LIMITS = {"dense": "dense weights", "context": "context", "experts": "experts"}
_DISTURBED = 1.25  # RAM that reads so many times as fast later on was busy during the probe or the runs


def report_lines(report: Json) -> list[str]:
    drafted, runs = report["drafted"], report["runs"]
    return [
        f"## Greenroom {report['version']}: {report['model']}{' (synthetic)' * report['synthetic']}",
        "",
        f"- Command: `{report['command']}`",
        *_hardware_lines(report),
        *_plan_lines(report),
        f"- {report['prompt_tokens']:,} prompt tokens and {report['max_tokens']:,} generated, after a warm-up: "
        + (f"the median of {len(runs)} runs, with the slowest and the fastest" if len(runs) > 1 else "one run"),
        "",
        *_table(report, drafted),
        "",
        *_aligned([("Figure", "Measured", "Predicted", "Prediction error"), *_comparisons(report, drafted)]),
        "",
        _long_line(report),
        _start_line(report),
        *_experts_lines(report),
        _limit_line(report),
        *(f"- {remark}" for remark in _remarks(report, drafted)),
    ]


def _hardware_lines(report: Json) -> list[str]:
    pc, settings = report["hardware"], report["settings"]
    isa = settings["cpu_isa"] or pc["cpu_isas"][-1]
    lines = [
        f"- CPU: {report['cpu']}, {pc['physical_cores']} cores, {isa} kernels, on {pc['os'].capitalize()}",
        f"- A thread multiplies {pc['thread_gb_s']} GB/s, and Python's test takes {pc['python_us']} microseconds",
        f"- RAM: {amount(pc['ram_free_bytes'])} free of {amount(pc['ram_total_bytes'])}, "
        f"read at {pc['ram_gb_s']:.1f} GB/s",
    ]
    for index, gpu in enumerate(pc["gpus"]):
        vram = f"{amount(gpu['vram_free_bytes'])} free of {amount(gpu['vram_total_bytes'])}"
        rated = f"rated at {gpu['vram_gb_s']:,.0f} GB/s" if gpu["vram_gb_s"] else "of unknown speed"
        pcie = f"PCIe {gpu['pcie_link'] or 'link'} at {gpu['pcie_gb_s']:.1f} GB/s ({pc['sources']['pcie_gb_s']})"
        unused = " (not used)" * (index not in gpus_of(settings["device"]))
        lines.append(f"- GPU{unused}: {gpu['name']}, {vram}, {rated}, {pcie}, driver {gpu['driver'] or 'unknown'}")
    return lines


def _plan_lines(report: Json) -> list[str]:
    settings, count = report["settings"], report["expert_count"]
    slots = settings["expert_cache"]
    lines = [
        f"- Experts: {count:,} in {', '.join(report['expert_types'])} ({amount(report['expert_bytes'])})"
        + f", {slots:,} of them cached ({percentage(slots, count)})" * bool(slots),
        f"- Settings: `{shlex.join(to_flags(settings))}`",
    ]
    if drafted := report["drafted"]:
        changed = {name: value for name, value in drafted["settings"].items() if value != settings[name]}
        flags = shlex.join(to_flags(changed))
        words = ["the engine picks how many for each step"] * (changed["spec"] is None) + [f"`{flags}`"] * bool(flags)
        lines.append(f"- With drafts: {', '.join(words)}")
    return lines


def _table(plain: Json, drafted: Json | None) -> list[str]:
    rows = [
        ("Drafts", "Prefill tok/s", "Decode tok/s", "Hit rate", "Accepted", "Gain"),
        ("none", *_cells(plain), "", ""),
    ]
    if drafted:
        source = "MTP layer" if drafted["settings"]["draft"] else "prompt lookup"
        offered = sum(run["counters"]["drafts_offered"] for run in drafted["runs"])
        accepted = f"{drafted['acceptance']:.0%} of {offered:,}" if offered else "none offered"
        rows.append((source, *_cells(drafted), accepted, f"{drafted['decode_tok_s'] / plain['decode_tok_s'] - 1:+.0%}"))
    return _aligned(rows)


def _comparisons(plain: Json, drafted: Json | None) -> list[tuple[str, ...]]:
    """Prompt lookup has no prediction: its gain depends on the text. Nor has a start that compiles kernels."""

    def compared(title: str, timings: Json, figure: str, form: str) -> tuple[str, ...]:
        measured, predicted = timings[figure], timings["predicted"][figure]
        error = f"{predicted / measured - 1:+.0%}" if measured else ""
        return title, f"{measured:{form}}", f"{predicted:{form}}", error

    rows = [compared("Decode, tok/s", plain, "decode_tok_s", ",.1f")]
    if drafted and drafted["settings"]["draft"]:
        rows.append(compared("Decode with the MTP layer, tok/s", drafted, "decode_tok_s", ",.1f"))
    rows.append(compared("Prefill, tok/s", plain, "prompt_tok_s", ",.0f"))
    if long := plain["long"]:
        tokens = f"{long['prompt_tokens']:,} tokens"
        rows.append(compared(f"Decode after {tokens}, tok/s", long, "decode_tok_s", ",.1f"))
        rows.append(compared(f"Prefill of {tokens}, tok/s", long, "prompt_tok_s", ",.0f"))
    if plain["settings"]["expert_cache"] and plain["cache_hit_rate"] is not None:
        title = "Hit rate" + " without Foresight" * (plain["cache_hit_rate"] != plain["hit_rate"])
        rows.append(compared(title, plain, "cache_hit_rate", ".1%"))
    if not plain["compiled_kernels"]:
        rows.append(compared("Start to first token, s", plain, "first_token_s", ".1f"))
    return rows


def _start_line(plain: Json) -> str:
    if plain["compiled_kernels"]:
        return (
            f"- Start to first token: {plain['first_token_s']:.1f} s, with compiling the kernels, which happens once. "
            f"A later start is predicted to take {plain['predicted']['first_token_s']:.1f} s: measure again to time one"
        )
    return (
        f"- Start to first token: loading took {plain['load_s']:.1f} s of it. Python's own start is not counted, "
        "and the prediction is for a file that was read recently"
    )


def _long_line(plain: Json) -> str:
    if not (long := plain["long"]):
        return "- Long context: not timed. `--long-tokens N` times a prompt of N tokens, however long that takes"
    decode, prefill = (
        f"{long[rate] / plain[rate]:.0%} (predicted {long['predicted'][rate] / plain['predicted'][rate]:.0%})"
        for rate in ("decode_tok_s", "prompt_tok_s")
    )
    short = f"{plain['prompt_tokens']:,} tokens"
    return f"- Long context: decode keeps {decode} of its speed at {short}, and prefill {prefill}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    return [lines[0], f"|{'|'.join('-' * (width + 2) for width in widths)}|", *lines[1:]]


def _cells(timings: Json) -> tuple[str, str, str]:
    hits = (
        f"{timings['hit_rate']:.1%}"
        if timings["settings"]["expert_cache"] and timings["hit_rate"] is not None
        else "no cache"
    )
    return _spread(timings, "prompt_tok_s", ",.0f"), _spread(timings, "decode_tok_s", ",.1f"), hits


def _spread(timings: Json, rate: str, form: str) -> str:
    """The median, then the slowest and the fastest run."""
    rates: Sequence[float] = [run[rate] for run in timings["runs"]]
    return f"{timings[rate]:{form}}" + (f" ({min(rates):{form}} to {max(rates):{form}})" if len(rates) > 1 else "")


def _experts_lines(report: Json) -> list[str]:
    if not (gb_s := report["cpu_experts_gb_s"]):
        return []
    ram_gb_s, workers = report["pool_ram_gb_s"], report["settings"]["pool_workers"]
    line = f"- CPU experts: {gb_s:.1f} GB/s on {workers} thread{'s' * (workers > 1)}"
    if report["expert_bytes"] < SAMPLE_BYTES:
        return [f"{line}. This model's are too small to be compared with the RAM's speed"]
    return [f"{line}, {gb_s / ram_gb_s:.0%} of the {ram_gb_s:.1f} GB/s at which as many threads read RAM"]


def _limit_line(report: Json) -> str:
    limit = report["window_limit_ms"]
    parts, least = ", ".join(f"{words} {limit[name]:.2f}" for name, words in _LIMITS.items()), sum(limit.values())
    return (
        f"- Bandwidth limit: {1000 / least:,.0f} tok/s without drafts. A token takes {report['window_ms']:.2f} ms, "
        f"and its bytes alone would take {least:.2f} ({parts})"
    )


def _remarks(plain: Json, drafted: Json | None) -> list[str]:
    remarks = list(plain["notices"])
    if plain["disk_bytes"]:
        remarks.append(f"It ran from disk: {amount(plain['disk_bytes'])} of the weights had no room in RAM.")
    earlier_gb_s = min(plain["probed_ram_gb_s"], plain["hardware"]["ram_gb_s"])
    if (later_gb_s := plain["pool_ram_gb_s"] or 0) > _DISTURBED * earlier_gb_s:
        remarks.append(
            f"RAM was read at {later_gb_s:.1f} GB/s after the runs and at {earlier_gb_s:.1f} earlier, so the probe or "
            "the runs were disturbed. Close busy programs, and measure again."
        )
    if plain["expert_bytes"] < SAMPLE_BYTES:
        remarks.append("The predictions are made for models of gigabytes, and can be far off for one this small.")
    if drafted:
        remarks += [f"With drafts: {notice}" for notice in drafted["notices"] if notice not in plain["notices"]]
        remarks.append(
            "The prompts are consecutive ids, and replies to them may loop. Real text can accept fewer drafts."
        )
    return remarks
