"""The rows as a Markdown table."""

from collections.abc import Sequence

from .rows import Figure, Row

HEADS = "Benchmark, tok/s", "Target", "Greenroom", "Beside", "Ratio", "Met", "Predicted"
KERNELS_SHOWN = 6


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(figure: Figure, results: dict[str, dict]) -> str:
    result = results.get(figure.run)
    if result is None:
        return "not run"
    if figure.key not in result:
        return result.get("unsupported") or f"failed ({result['error'][:120]})"
    cut = f" ({result['layers']} layers)" if result.get("layers") else ""
    return number(result[figure.key]) + cut + " (miscounted)" * (not result.get("counted_right", True))


def in_doubt(figure: Figure, results: dict[str, dict]) -> bool:
    """An engine that does not count as the stand-in does has had other routing."""
    result = results.get(figure.run)
    return not figure.optional if result is None else "error" in result or not result.get("counted_right", True)


def cells(row: Row, results: dict[str, dict]) -> list[str]:
    def value(figure):
        return results.get(figure.run, {}).get(figure.key)

    ours, ratio, met, predicted = value(row.figure), "", "", ""
    base = max(filter(None, map(value, row.beside)), default=None) if row.beside else row.target
    measured = [results[figure.run] for figure in (row.figure, *row.beside) if value(figure)]
    if ours and base and len({(result.get("machine"), result.get("layers")) for result in measured}) == 1:
        ratio, wanted = f"{ours / base:.2f}", row.target if row.beside else 1
        if wanted:
            doubts = any(in_doubt(figure, results) for figure in (row.figure, *row.beside))
            reached = ours / base <= wanted if row.at_most else ours / base >= wanted
            met = "no" if not reached else "unsure" if doubts else "yes"
    if ours and (expected := results[row.figure.run].get(f"expected_{row.figure.key}")):
        predicted = f"{number(expected)} ({expected / ours - 1:+.0%})"
    shown = [f for f in row.beside if not f.optional or "unsupported" not in results.get(f.run, {"unsupported": ""})]
    beside = "; ".join(f"{figure.label}: {cell(figure, results)}" for figure in shown)
    target = "" if row.target is None else f"{row.target:g}" + "x" * bool(row.beside)
    return [row.title, target, cell(row.figure, results), beside, ratio, met, predicted]


def profile_cells(run: str, work: str, us_by_kernel: dict[str, float]) -> list[str]:
    total, longest = sum(us_by_kernel.values()), list(us_by_kernel.items())[:KERNELS_SHOWN]
    return [f"{run}: {work}", number(total / 1000), ", ".join(f"{name} {us / total:.0%}" for name, us in longest)]


def _table(*lines: Sequence[str]) -> str:
    return "\n".join("| " + " | ".join(text.replace("|", "\\|") for text in line) + " |" for line in lines)


def markdown(rows: Sequence[Row], results: dict[str, dict]) -> str:
    runs = {run: results[run] for row in rows for run in sorted(row.runs) if run in results}
    parts = [_table(HEADS, ("---", "---:", "---:", "---", "---:", "---", "---:"), *(cells(r, results) for r in rows))]
    if profiles := [profile_cells(run, *each) for run, own in runs.items() for each in own.get("profile", {}).items()]:
        parts.append(_table(("Profile", "ms", "The GPU's time"), ("---", "---:", "---"), *profiles))
    if machines := sorted({result["machine"] for result in runs.values()}):
        parts.append(f"Measured on: {'; '.join(machines)}.")
    return "\n\n".join(parts)
