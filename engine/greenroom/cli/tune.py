"""`greenroom tune`: loads the model with each alternative to its plan, and times the same reply."""

from contextlib import nullcontext
from dataclasses import asdict
from time import monotonic, perf_counter

from greenroom.cli.terminal import progress_output, show, show_json
from greenroom.cli.timed_engine import timed_engine
from greenroom.errors import UserError
from greenroom.flags import to_flags
from greenroom.generation.loading import OpenedModel, Overrides, fitting_plan, open_model
from greenroom.generation.sampling import Sampling
from greenroom.hardware.probe import probe
from greenroom.planner.search import plan
from greenroom.planner.tuning import LEAST_GAIN, Changes, Tuned, alternatives, search
from greenroom.server.gpu_lock import lock_gpu
from greenroom.settings import Settings

SECONDS = 90
"""After this, no more alternatives are begun."""

REPLY_SECONDS, REPLY_TOKENS = 4.0, 384
"""The first reply ends at whichever comes first, and all others have its length."""

_LEAST_TOKENS = 8
_PROMPT = "A long essay on how cities have changed since the railway, from food and work to music and law.\n\nWhen"
_SAMPLING = Sampling(temperature=0.9, top_k=20, seed=1)  # a greedy reply may loop, and then hardly misses the cache


def run_tune(name: str, overrides: Overrides, as_json: bool) -> None:
    device = overrides.get("device")
    with nullcontext() if device == "cpu" else lock_gpu(device), progress_output(as_json) as progress:
        opened = open_model(name, progress)
        fitting_plan(opened.model, overrides, progress=progress)  # for its self-check, whose verdict the probe reads
        progress("Measuring this PC", 0, 0)
        hardware, model = probe(opened.file.path, measure=True), opened.model
        if problem := plan(hardware, model, overrides).problem:
            raise UserError(problem)
        timer, deadline = _Timer(opened), monotonic() + SECONDS
        tuned = search(
            alternatives(hardware, model, overrides),
            lambda changes: timer.tok_s(plan(hardware, model, {**overrides, **changes}).settings),
            lambda: monotonic() < deadline,
            progress,
        )
    if as_json:
        show_json(asdict(tuned))
    else:
        show("\n".join(_lines(tuned)))


class _Timer:
    """Placement changes no bit, so a seeded reply is the same at every setting, and asks for the same experts."""

    def __init__(self, opened: OpenedModel) -> None:
        self._opened = opened
        self._length: int | None = None

    def tok_s(self, settings: Settings) -> float:
        times = self._reply(settings)
        self._length = len(times)
        warm = times[len(times) // 4 :]
        return (len(warm) - 1) / (warm[-1] - warm[0])

    def _reply(self, settings: Settings) -> list[float]:
        """When each token came."""
        prompt = self._opened.tokenizer.encode(_PROMPT)[: settings.max_context // 4]
        times: list[float] = []
        with timed_engine(self._opened, settings) as engine:
            for _ in engine.generate(prompt, self._length or REPLY_TOKENS, _SAMPLING):
                times.append(perf_counter())
                if not self._length and len(times) >= _LEAST_TOKENS and times[-1] - times[0] > REPLY_SECONDS:
                    break
        return times


def _flags(changes: Changes) -> str:
    return " ".join(to_flags(changes))


def _lines(tuned: Tuned) -> list[str]:
    if not tuned.tried:
        return ["With this model and these settings, there is nothing to tune."]
    lines = [f"{_flags(trial.settings):<24}{trial.gain:+.1%}" for trial in tuned.tried]
    lines += [f"{_flags(changes):<24}not tried, for lack of time" for changes in tuned.untried]
    if not tuned.settings:
        return [
            *lines,
            f"Nothing gained more than {LEAST_GAIN:.0%} every time, so keep the plan's settings.",
        ]
    return [*lines, f"Timed again, this gains {tuned.gain:.0%}: {_flags(tuned.settings)}"]
