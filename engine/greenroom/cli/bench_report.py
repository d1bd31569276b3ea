"""What `greenroom bench` found, as Markdown that also reads well in a terminal. It names no folder and no program."""

from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.hardware.memory import amount
from greenroom.settings import SPECS

Json = Mapping[str, Any]

_LIMITS = {"dense": "dense weights", "context": "context", "experts": "experts"}


def report_lines(report: Json) -> list[str]:
    drafted, runs = report["drafted"], report["runs"]
    timed = f"{len(runs)} timed run{'s' * (len(runs) > 1)}"
    lines = [
        f"## Greenroom {report['version']}: {report['model']}{' (synthetic)' * report['synthetic']}",
        "",
        *_hardware_lines(report),
        f"- Settings: `{_flags(report['settings'])}`",
    ]
    if drafted:
        changed = {name: value for name, value in drafted["settings"].items() if value != report["settings"][name]}
        flags = _flags(changed)
        words = ["`--spec` left to the engine"] * (changed["spec"] is None) + [f"`{flags}`"] * bool(flags)
        lines.append(f"- With drafts: {', '.join(words)}")
    lines += [
        f"- {report['prompt_tokens']:,} prompt tokens and {report['max_tokens']:,} generated, {timed} after a warm-up",
        "",
        *_table(report, drafted),
        "",
        f"- Start to first token: {report['first_token_s']:.1f} s, of which {report['load_s']:.1f} s to load",
        *_bandwidth_lines(report),
    ]
    if drafted:
        lines.append(
            "- The prompts are consecutive ids, and replies to them may loop. Real text can accept fewer drafts."
        )
    return lines + [f"- {notice}" for notice in report["notices"]]


def _hardware_lines(report: Json) -> list[str]:
    pc = report["hardware"]
    isa = report["settings"]["cpu_isa"] or pc["cpu_isas"][-1]
    lines = [
        f"- CPU: {report['cpu']}, {pc['physical_cores']} cores, {isa} kernels, on {pc['os'].capitalize()}",
        f"- RAM: {amount(pc['ram_total_bytes'])}, read at {pc['ram_gb_s']:.1f} GB/s",
    ]
    for gpu in pc["gpus"][:1]:
        link = f"PCIe {gpu['pcie_link'] or 'link'} at {gpu['pcie_gb_s']:.1f} GB/s ({pc['sources']['pcie_gb_s']})"
        lines.append(f"- GPU: {gpu['name']}, {amount(gpu['vram_total_bytes'])}, {link}, driver {gpu['driver']}")
    return lines


def _flags(settings: Json) -> str:
    """Those that are left to the engine's governors, or off, have no flag."""
    given = [(spec, settings[spec.name]) for spec in SPECS if settings.get(spec.name) is not None]
    return " ".join(
        spec.flag if spec.is_switch else f"{spec.flag} {value}" for spec, value in given if value is not False
    )


def _table(plain: Json, drafted: Json | None) -> list[str]:
    rows = [("Drafts", "Prompt tok/s", "Decode tok/s", "Hit rate", "Accepted"), ("none", *_cells(plain), "")]
    if drafted:
        offered = sum(run["counters"]["drafts_offered"] for run in drafted["runs"])
        accepted = f"{drafted['acceptance']:.0%} of {offered:,}" if offered else "none offered"
        rows.append(("draft layer" if drafted["settings"]["draft"] else "prompt lookup", *_cells(drafted), accepted))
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


def _bandwidth_lines(report: Json) -> list[str]:
    lines, limit = [], report["window_limit_ms"]
    if gb_s := report["cpu_experts_gb_s"]:
        share, workers = gb_s / report["hardware"]["ram_gb_s"], report["settings"]["pool_workers"]
        lines.append(
            f"- CPU experts: {gb_s:.1f} GB/s on {workers} thread{'s' * (workers > 1)}, {share:.0%} of the RAM's speed"
        )
    parts = ", ".join(f"{words} {limit[name]:.2f}" for name, words in _LIMITS.items())
    least = sum(limit.values())
    return [
        *lines,
        f"- A window without drafts: {report['window_ms']:.2f} ms. Its bytes alone take {least:.2f} ms ({parts}), "
        f"so the limit is {1000 / least:,.0f} tok/s",
    ]
