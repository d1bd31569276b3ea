"""Writing to the terminal. Results go to stdout and all else to stderr; none of it can carry an escape sequence."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from greenroom.progress import Progress

if TYPE_CHECKING:
    import rich.progress

    from greenroom.experts.counters import Counters  # brings numpy, which `--help` does without
    from greenroom.generation.engine import Engine
    from greenroom.generation.reply import Delta

_QUIET_SECONDS = 0.3  # a stage that ends sooner gets no bar
_LOG_SECONDS = 10.0  # between lines, where stderr is not a terminal
_JSON_SECONDS = 0.1  # between lines of one stage


def printable(text: str) -> str:
    """Control characters, but for newline and tab, become visible."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def show(text: str = "", end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def show_reply(deltas: Iterable["Delta"]) -> str:
    """Shows the text as it comes, with no line break after it, and returns all of it."""
    pieces = []
    for delta in deltas:
        show(delta.text, end="")
        pieces.append(delta.text)
    return "".join(pieces)


def show_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def counted_since(now: "Counters", before: "Counters") -> "Counters":
    return replace(now, **{name: value - getattr(before, name) for name, value in vars(now).items()})


def hit_rate(counters: "Counters") -> float | None:
    """The share of lookups whose expert was in a slot before it was asked for."""
    hits = counters.cache_hits + counters.foresight_hits
    return hits / counters.expert_lookups if counters.expert_lookups else None


def speed_line(engine: "Engine", counters: "Counters") -> str:
    """Of the engine's last reply, whose `counters` these are. Only an expert cache has a hit rate."""
    hits, timings = hit_rate(counters), engine.timings
    parts = [f"{timings.decode_tok_s:.1f} tok/s, prompt {timings.prompt_tok_s:.0f} tok/s"]
    if engine.settings.expert_cache and not engine.model.is_dense:
        parts.append(f"hit rate {'n/a' if hits is None else format(hits, '.1%')}, {counters.swaps} swaps")
    if counters.drafts_offered:
        parts.append(f"{counters.drafts_accepted} of {counters.drafts_offered} drafts accepted")
    if counters.prompt_tokens_reused:
        parts.append(f"{counters.prompt_tokens_reused} prompt tokens reused")
    if counters.pcie_fetches:
        parts.append(f"{counters.pcie_fetches} PCIe fetches")
    if counters.foresight_hits or counters.foresight_copies:
        parts.append(f"{counters.foresight_hits} Foresight hits from {counters.foresight_copies} copies")
    if counters.verified_ok or counters.verified_bad:
        parts.append(f"verified {counters.verified_ok} good and {counters.verified_bad} bad")
    return ", ".join(parts)


class _Stages:
    """A `Progress` that shows one stage at a time: as a bar that goes when it is full, or as a line now and then."""

    def __init__(self) -> None:
        self._stage = ""
        self._since = 0.0
        self._bar: rich.progress.Progress | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self.clear()
            self._stage, self._since = stage, monotonic()
        waited = monotonic() - self._since
        if 0 < total <= done:
            self.clear()
        elif not sys.stderr.isatty():
            if waited > _LOG_SECONDS:
                note(f"{stage}: {done / total:.0%}" if total else stage)
                self._since = monotonic()
        elif waited > _QUIET_SECONDS or not done:
            self._bar = self._bar or _start_bar(stage)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None


def _start_bar(stage: str) -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(printable(stage))
    bar.start()
    return bar


@contextmanager
def progress_bars() -> Iterator[Progress]:
    stages = _Stages()
    try:
        yield stages
    finally:
        stages.clear()


class _JsonLines:
    """A `Progress` for programs. A stage's first report and its end always get a line."""

    def __init__(self) -> None:
        self._stage = ""
        self._since = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage or 0 < total <= done or monotonic() - self._since > _JSON_SECONDS:
            self._stage, self._since = stage, monotonic()
            show_json({"stage": stage, "done": done, "total": total})


def progress_output(as_json: bool) -> AbstractContextManager[Progress]:
    return nullcontext(_JsonLines()) if as_json else progress_bars()
