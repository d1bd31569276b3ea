"""The runs that `greenroom bench` times. Their prompts are stretches of consecutive ids, and their replies greedy."""

import subprocess
import sys
import timeit
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

from greenroom.cli.terminal import counted_since, hit_rate, note, progress_output, speed_line
from greenroom.cli.timed_engine import timed_engine
from greenroom.errors import UserError
from greenroom.generation.engine import Engine
from greenroom.generation.loading import OpenedModel, Overrides, plan_for_prompt
from greenroom.generation.sampling import GREEDY
from greenroom.hardware.cpu_probe import measure_cpu_and_ram
from greenroom.hardware.description import Hardware
from greenroom.paths import kernels_folder
from greenroom.planner.search import Plan
from greenroom.progress import Progress, silent

PROMPT_TOKENS, REPLY_TOKENS = 4096, 256
STARTS = (1000, 9000, 14000, 19000)  # of timed runs, in turn; none overlaps another or the warm-up
WARM_UP_START = 28000
FIRST_PROMPT_TOKENS = 16  # for the time to the first token, which is about starting and not about prefill
_SPAN = 33768  # all stretches lie below this id; in a smaller vocabulary, their starts shrink with it
_LONG_CONTEXTS = 131_072, 65_536, 32_768, 16_384
_LONG_SECONDS = 25  # that a long prompt may take at the speed of the short ones, unless its length is given


def stretch(start: int, length: int, vocab: int) -> list[int]:
    first = start * min(vocab, _SPAN) // _SPAN
    return [(first + offset) % vocab for offset in range(length)]


def long_stretch(length: int, vocab: int) -> list[int]:
    """It goes round the ids that the others are from, and ends with some that no default run has had."""
    first, end = STARTS[0], STARTS[-1] + PROMPT_TOKENS
    return [(first + (token - first) % (_SPAN - first)) % vocab for token in range(end - length, end)]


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


def check_long_prompt(context: int, tokens: int | None, reply: int) -> None:
    if tokens and tokens + reply > context:
        raise UserError(
            f"A long prompt of {tokens} tokens and a reply of {reply} do not fit a context of {context}. "
            "Lower --long-tokens, or raise --max-context if the model allows."
        )


def long_length(context: int, prompt: int, reply: int, prompt_tok_s: float) -> int:
    """The long prompt's that the context and the time allow, or 0 if it would not be far longer than `prompt`."""
    lengths = (min(tokens, context) - reply for tokens in _LONG_CONTEXTS)
    least = 3 * max(prompt, PROMPT_TOKENS)
    return next((length for length in lengths if least < length <= _LONG_SECONDS * prompt_tok_s), 0)


def time_imports() -> float:
    """The seconds that a new process takes to start Python, and to import what `generate` needs before a model."""
    command = [sys.executable, "-P", "-c", "import gc, os; gc.disable(); import greenroom.cli.generate; os._exit(0)"]
    hidden = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    start = partial(subprocess.run, command, stdin=subprocess.DEVNULL, check=True, creationflags=hidden)
    return median(timeit.repeat(start, number=1, repeat=5))


def _cached_kernels() -> set[str]:
    return {file.name for file in kernels_folder().glob("*")}


@dataclass(frozen=True)
class Bench:
    opened: OpenedModel
    probed: Hardware
    prompt: int
    reply: int
    repeat: int
    long_prompt: int | None  # None: as `long_length` has it
    as_lines: bool  # whether progress is printed as JSON

    def plan(self, overrides: Overrides) -> Plan:
        longest = long_stretch(max(self.prompt, self.long_prompt or 0), self.opened.model.vocab)
        with progress_output(self.as_lines) as progress:
            plan = plan_for_prompt(self.opened.model, {**overrides, "prompt_cache": 0}, longest, self.reply, progress)
        run_lengths(plan.settings.max_context, self.prompt, self.reply)  # the memory may allow less than the model does
        check_long_prompt(plan.settings.max_context, self.long_prompt, self.reply)
        return plan

    def time(self, plan: Plan) -> dict[str, Any]:
        """Only a plan without drafts has a long run, since a reply's share of accepted ones would blur it."""
        settings, long, kernels = plan.settings, None, _cached_kernels()
        began, kind = perf_counter(), "without drafts" if settings.spec == 1 else "with drafts"
        with progress_output(self.as_lines) as progress, timed_engine(self.opened, settings, progress) as engine:
            load_s = perf_counter() - began
            list(engine.generate(self._ids(WARM_UP_START)[:FIRST_PROMPT_TOKENS], 1, GREEDY))
            first_token_s = perf_counter() - began
            compiled = bool(settings.gpus and _cached_kernels() - kernels)
            self._warm_up(engine, kind, progress)
            announce = progress if self.as_lines else silent  # a bar's thread would disturb the timing
            warm, runs, cpu = engine.counters, [], [self._time_pc()]
            for number in range(self.repeat):
                announce(f"Run {number + 1} of {self.repeat}, {kind}", number, self.repeat)
                runs.append(self._run(engine, self._ids(STARTS[number % len(STARTS)]), f"Run {number + 1} {kind}"))
                cpu.append(self._time_pc())
            counters, notices = counted_since(engine.counters, warm), engine.notices
            rates = {rate: median(run[rate] for run in runs) for rate in ("prompt_tok_s", "decode_tok_s")}
            if settings.spec == 1:
                long = self._long_run(engine, rates["prompt_tok_s"], announce)
        return {
            "load_s": load_s,
            "first_token_s": first_token_s,
            "compiled_kernels": compiled,
            **rates,
            "cpu_timings": cpu,
            "hit_rate": hit_rate(counters),
            "cache_hit_rate": counters.cache_hits / counters.expert_lookups if counters.expert_lookups else None,
            "acceptance": counters.drafts_accepted / counters.drafts_offered if counters.drafts_offered else None,
            "settings": asdict(settings),
            "disk_bytes": plan.disk_bytes,
            "notices": [*plan.notices, *notices],
            "runs": runs,
            "long": long,
        }

    def _time_pc(self) -> dict[str, float]:
        """The RAM's sample fits the margin that a plan leaves. Sized by what is free now, it might fit in L3."""
        return measure_cpu_and_ram(self.probed.performance_cores, self.probed.ram_free_bytes // 2)

    def _warm_up(self, engine: Engine, kind: str, progress: Progress) -> None:
        def prefilling(_: str, done: int, total: int) -> None:
            progress(f"Warm-up {kind}: the prompt", done, total)

        tokens = engine.generate(self._ids(WARM_UP_START), self.reply, GREEDY, progress=prefilling)
        for made, _ in enumerate(tokens, 1):
            progress(f"Warm-up {kind}: the reply", made, self.reply)

    def _long_run(self, engine: Engine, prompt_tok_s: float, progress: Progress) -> dict[str, Any] | None:
        length = self.long_prompt
        if length is None:
            length = long_length(engine.settings.max_context, self.prompt, self.reply, prompt_tok_s)
        if not length:
            return None
        progress(title := f"Run with {length:,} tokens", 0, 0)
        return {"prompt_tokens": length, **self._run(engine, long_stretch(length, engine.model.vocab), title)}

    def _run(self, engine: Engine, ids: Sequence[int], title: str) -> dict[str, Any]:
        before = engine.counters
        token_ids = [token.id for token in engine.generate(ids, self.reply, GREEDY)]
        counters = counted_since(engine.counters, before)
        note(f"{title}: {speed_line(engine, counters)}")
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
