"""Makes the runs of one stand-in after another. Writing and loading overlap, but nothing runs beside a timing."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from benchmarks.home import fresh_home
from greenroom.files import atomic_write

from .jobs import Job, JobError, Lines

FORMAT = 1
_PROCESS_BYTES = 6 * 2**30  # of an engine or a writer, beyond its copy of the model


@dataclass(frozen=True)
class Standin:
    name: str
    writer: Callable[[Path], list[object]]  # the command that writes it there, with any other files beside it
    nbytes: Callable[[], int]
    layers: int | None = None  # if it was asked to have fewer

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.layers}.gguf" if self.layers else f"{self.name}.gguf"


@dataclass(frozen=True)
class Run:
    name: str
    standin: Standin | None
    command: Callable[[Path | None], list[object]]
    figures: Callable[[Lines], dict | None]  # of the lines so far. It is killed as soon as there are any
    loads: Literal["beside the writer", "beside other peers", "alone"] = "beside the writer"
    environment: dict[str, str] = field(default_factory=dict)
    variant_of: str = ""  # the run of the same peer, after which it is known whether that reads the file
    engine: str = "greenroom"

    @property
    def layers(self) -> int | None:
        return self.standin and self.standin.layers


def has_loaded(lines: Lines) -> bool:
    return any(line.get("what") in ("plan", "ready") or "unsupported" in line for line in lines)


def read_results(path: Path) -> dict[str, dict]:
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_text())
        return {FORMAT: saved["runs"]}[saved["format"]]
    except (ValueError, LookupError, TypeError):
        raise SystemExit(f"{path} is not a results file of format {FORMAT}. Give another --results.") from None


def ram_free_bytes() -> int:
    return psutil.virtual_memory().available


class Runner:
    def __init__(self, results: Path, folder: Path, limit_s: float, seconds: float, machine: str) -> None:
        """No run starts after `seconds`. `limit_s` is for each loading, and again for each timing. A stand-in that is
        already in `folder` is used and kept."""
        self.results, self._path, self._folder = read_results(results), results, folder
        self._scratch = folder / "greenroom-table"  # always the same, so that a killed start's files go with the next
        self._limit_s, self._seconds, self._machine = limit_s, seconds, machine
        self._began = time.monotonic()
        self._writer: Job | None = None

    def run(self, runs: Iterable[Run]) -> None:
        groups: dict[Standin | None, list[Run]] = {}
        for run in runs:
            groups.setdefault(run.standin, []).append(run)
        shutil.rmtree(self._scratch, ignore_errors=True)
        with ExitStack() as self._writers:
            self._writers.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            for (standin, own), following in zip(groups.items(), [*groups, None][1:], strict=True):
                if not self._out_of_time():
                    self._run_on(standin, own, following)
                if standin:
                    shutil.rmtree(self._scratch / standin.name, ignore_errors=True)

    def _run_on(self, standin: Standin | None, runs: list[Run], following: Standin | None) -> None:
        try:
            path = standin and self._written(standin)
        except JobError as error:
            for run in runs:
                self._save(run, {"error": f"no stand-in: {error}"})
            return
        engine_bytes, room = (path.stat().st_size if path else 0) + _PROCESS_BYTES, ram_free_bytes()
        if following and not self._given(following):  # the folder is taken to be in RAM
            size = following.nbytes()
            if size + _PROCESS_BYTES <= room - engine_bytes and size < shutil.disk_usage(self._folder).free:
                self._start_writer(following)
                room -= size + _PROCESS_BYTES
        peers, at_once = [run for run in runs if run.loads == "beside other peers"], max(1, room // engine_bytes)
        batches = [[run] for run in runs if run.loads == "beside the writer"]
        batches += [peers[at : at + at_once] for at in range(0, len(peers), at_once)]
        for batch in batches + [[run] for run in runs if run.loads == "alone"]:
            if not self._out_of_time():
                self._time(batch, path)

    def _given(self, standin: Standin) -> Path | None:
        return path if (path := self._folder / standin.file_name).exists() else None

    def _own(self, standin: Standin) -> Path:
        return self._scratch / standin.name / standin.file_name

    def _start_writer(self, standin: Standin) -> None:
        self._own(standin).parent.mkdir(parents=True)
        self._writer = self._writers.enter_context(Job(standin.writer(self._own(standin))))

    def _written(self, standin: Standin) -> Path:
        if given := self._given(standin):
            return given
        began = time.monotonic()
        if not self._writer:
            self._start_writer(standin)
        with self._writer as writer:
            self._writer = None
            writer.finish(self._limit_s)
        self._log(f"{standin.name}: waited {time.monotonic() - began:.1f} s for the stand-in")
        return self._own(standin)

    def _quiet(self):
        return self._writer.paused() if self._writer else nullcontext()

    def _time(self, batch: list[Run], path: Path | None) -> None:
        if "unsupported" in (known := self.results.get(batch[0].variant_of, {})) and len(batch) == 1:
            return self._save(batch[0], {"unsupported": known["unsupported"]})
        with ExitStack() as stack:
            alone, began, jobs = batch[0].loads == "alone", time.monotonic(), []
            if alone:
                stack.enter_context(self._quiet())
            for run in batch:
                home = {"GREENROOM_HOME": str(stack.enter_context(fresh_home()))}
                jobs.append((run, stack.enter_context(Job(run.command(path), run.environment | home))))
            loaded = [(run, job) for run, job in jobs if alone or self._waited(run, job, has_loaded)]
            load_s = round(time.monotonic() - began, 1)
            for run, job in loaded:
                began = time.monotonic()
                with nullcontext() if alone else self._quiet():
                    job.go()
                    done = self._waited(run, job, run.figures)
                if done:
                    seconds = {"load_s": load_s, "timed_s": round(time.monotonic() - began, 1)}
                    self._save(run, run.figures(job.lines) | seconds)
                    job.kill()

    def _waited(self, run: Run, job: Job, found: Callable[[Lines], object]) -> bool:
        try:
            job.wait_for(found, self._limit_s)
        except JobError as error:
            job.kill()
            self._save(run, {"error": str(error), "log": job.log()})
            return False
        return True

    def _save(self, run: Run, result: dict) -> None:
        self.results[run.name] = result | {"machine": self._machine, "layers": run.layers}
        with atomic_write(self._path) as partial:
            partial.write_text(json.dumps({"format": FORMAT, "runs": self.results}, indent=1))
        self._log(f"{run.name}: " + ", ".join(f"{name} {value}" for name, value in result.items() if name != "log"))

    def _out_of_time(self) -> bool:
        return time.monotonic() - self._began > self._seconds

    def _log(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:5.0f} s] {text}", file=sys.stderr, flush=True)
