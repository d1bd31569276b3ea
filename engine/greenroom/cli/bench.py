"""`greenroom bench`: the standard run. Its prompts are stretches of consecutive ids, and its replies greedy."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import PureWindowsPath
from statistics import median
from time import perf_counter
from typing import Any

from greenroom.cli.bench_report import report_lines
from greenroom.cli.terminal import counted_since, hit_rate, note, progress_bars, show, show_json, speed_line
from greenroom.cli.timed_engine import timed_engine
from greenroom.errors import UserError
from greenroom.experts.layout import cache_bytes
from greenroom.flags import to_flags
from greenroom.generation.engine import Engine
from greenroom.generation.loading import OpenedModel, Overrides, open_model, plan_for_prompt
from greenroom.generation.sampling import GREEDY
from greenroom.hardware.host import cpu_name
from greenroom.hardware.probe import probe
from greenroom.hub.pull import obtain_model
from greenroom.models.wording import worded
from greenroom.planner.cost_model import step_limit_s
from greenroom.planner.expert_speed import measure_experts_gb_s
from greenroom.planner.search import Plan
from greenroom.settings import OFF

PROMPT_TOKENS, REPLY_TOKENS = 4096, 256
STARTS = (1000, 9000, 14000, 19000)  # of timed runs, in turn; none overlaps another or the warm-up
WARM_UP_START = 28000
_FIRST_PROMPT_TOKENS = 16  # for the time to the first token, which is about starting and not about prefill
_SPAN = 33768  # all stretches lie below this id; in a smaller vocabulary, their starts shrink with it


def stretch(start: int, length: int, vocab: int) -> list[int]:
    first = start * min(vocab, _SPAN) // _SPAN
    return [(first + offset) % vocab for offset in range(length)]


def run_lengths(context: int, prompt_tokens: int | None, max_tokens: int | None) -> tuple[int, int]:
    """The prompt's and the reply's. Those not given shrink to fit the context."""
    reply = max_tokens or max(2, min(REPLY_TOKENS, context - prompt_tokens if prompt_tokens else context // 4))
    prompt = prompt_tokens or max(1, min(PROMPT_TOKENS, context - reply))
    if prompt + reply > context:
        raise UserError(
            f"A prompt of {prompt} tokens and a reply of {reply} do not fit a context of {context}. "
            "Lower --prompt-tokens or --max-tokens, or raise --max-context if the model allows."
        )
    return prompt, reply


def run_bench(
    name: str, overrides: Overrides, prompt_tokens: int | None, max_tokens: int | None, repeat: int, as_json: bool
) -> None:
    """The model is loaded twice, since an MTP layer's memory is part of what speculative decoding costs."""
    if overrides.get("prompt_cache"):
        raise UserError("bench times the prefill of whole prompts, so it takes no --prompt-cache. Leave it out.")
    with progress_bars() as progress:
        path = obtain_model(name, progress)
        progress("Measuring this PC", 0, 0)
        hardware = probe(path, measure=True)
        began = perf_counter()
        opened = open_model(str(path), progress)
    if hardware.notes and overrides.get("device") != "cpu":
        note(" ".join(hardware.notes))
    model, given = opened.model, overrides.get("max_context")
    context = min(given, model.context) if isinstance(given, int) else model.context
    bench = _Bench(opened, *run_lengths(context, prompt_tokens, max_tokens), repeat)
    plain = bench.plan({**overrides, "spec": 1, "draft": OFF})
    open_s = perf_counter() - began
    drafting = bench.plan(overrides)  # before anything is loaded, so that a mistake costs no time

    timings = bench.time(plain)
    drafted = bench.time(drafting) if drafting.settings.spec != 1 else None
    settings, experts_gb_s, pool_ram_gb_s = plain.settings, None, None
    if settings.backend == "native":
        with progress_bars() as progress:
            progress(worded("Timing the CPU's experts", model.is_dense), 0, 0)
            experts_gb_s, pool_ram_gb_s = measure_experts_gb_s(hardware, model, settings)
        # The probe takes a moment, and if another program is busy in it, the limit comes out below the measured speed.
        hardware = replace(hardware, ram_gb_s=max(hardware.ram_gb_s, pool_ram_gb_s))
    limit_s = step_limit_s(hardware, model, settings, timings["hit_rate"] or 0, bench.prompt + bench.reply // 2)
    # A note may quote an error that names a folder.
    shareable = replace(hardware, gpus=tuple(replace(gpu, holders=()) for gpu in hardware.gpus), notes=())
    lengths = {"--prompt-tokens": prompt_tokens, "--max-tokens": max_tokens, "--repeat": repeat}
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
        "window_ms": 1000 / timings["decode_tok_s"],
        "window_limit_ms": {part: 1000 * seconds for part, seconds in limit_s.items()},
    }
    if as_json:
        show_json(report)
    else:
        show(worded("\n".join(report_lines(report)), model.is_dense))


def _without_folder(name: str) -> str:
    """Also for the name in a model's header, which may be the path that it was converted from, on any system."""
    return PureWindowsPath(name).name or "MODEL"


def _shareable(settings: Mapping[str, object]) -> dict[str, object]:
    return {
        name: _without_folder(str(value)) if name in ("draft", "mmproj") and value else value
        for name, value in settings.items()
    }


def _command(name: str, lengths: Mapping[str, int | None], overrides: Overrides) -> str:
    own = [word for flag, value in lengths.items() if value for word in (flag, str(value))]
    return shlex.join(["greenroom", "bench", _without_folder(name), *own, *to_flags(_shareable(overrides))])


@dataclass(frozen=True)
class _Bench:
    opened: OpenedModel
    prompt: int
    reply: int
    repeat: int

    def plan(self, overrides: Overrides) -> Plan:
        plan = plan_for_prompt(self.opened.model, {**overrides, "prompt_cache": 0}, self._ids(0), self.reply)
        run_lengths(plan.settings.max_context, self.prompt, self.reply)  # the memory may allow less than the model does
        return plan

    def time(self, plan: Plan) -> dict[str, Any]:
        settings = plan.settings
        began, kind = perf_counter(), "without drafts" if settings.spec == 1 else "with drafts"
        with progress_bars() as progress, timed_engine(self.opened, settings, progress) as engine:
            load_s = perf_counter() - began
            list(engine.generate(self._ids(WARM_UP_START)[:_FIRST_PROMPT_TOKENS], 1, GREEDY))
            first_token_s = perf_counter() - began
            warm_up = engine.generate(self._ids(WARM_UP_START), self.reply, GREEDY, progress=progress)
            for made, _ in enumerate(warm_up, 1):
                progress("Warming up", made, self.reply)
            warm = engine.counters
            runs = [self._run(engine, number, kind) for number in range(self.repeat)]
            counters, notices = counted_since(engine.counters, warm), engine.notices
        return {
            "load_s": load_s,
            "first_token_s": first_token_s,
            **{rate: median(run[rate] for run in runs) for rate in ("prompt_tok_s", "decode_tok_s")},
            "hit_rate": hit_rate(counters),
            "acceptance": counters.drafts_accepted / counters.drafts_offered if counters.drafts_offered else None,
            "settings": _shareable(asdict(settings)),
            "disk_bytes": plan.disk_bytes,
            "notices": [*plan.notices, *notices],
            "runs": runs,
        }

    def _run(self, engine: Engine, number: int, kind: str) -> dict[str, Any]:
        ids, before = self._ids(STARTS[number % len(STARTS)]), engine.counters
        token_ids = [token.id for token in engine.generate(ids, self.reply, GREEDY)]
        counters = counted_since(engine.counters, before)
        speed = speed_line(engine.timings.prompt_tok_s, engine.timings.decode_tok_s, counters, engine.model.is_dense)
        note(f"Run {number + 1} {kind}: {speed}")
        return {
            "first_prompt_id": ids[0],
            "prompt_tok_s": engine.timings.prompt_tok_s,
            "decode_tok_s": engine.timings.decode_tok_s,
            "hit_rate": hit_rate(counters),
            "counters": asdict(counters),
            "token_ids": token_ids,
        }

    def _ids(self, start: int) -> list[int]:
        return stretch(start, self.prompt, self.opened.model.vocab)
