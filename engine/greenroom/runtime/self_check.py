"""Runs the self-check of one GPU in child processes, since a misbehaving card can crash or hang one, or spoil its
CUDA context. `backends/cuda/self_check.py` is the child."""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from threading import Thread
from typing import IO, Literal

from greenroom.hardware.description import Gpu, SelfCheck
from greenroom.hardware.nvidia import free_vram_bytes
from greenroom.hardware.self_check_record import store_verdict
from greenroom.progress import Progress, silent
from greenroom.runtime import self_test

CHILD = "greenroom.backends.cuda.self_check"
STAGE = "Checking the graphics card"
TRIAL_SECONDS = 20.0
"""For work that takes a fraction of a second. The kernels are compiled before the first trial."""
LEAST_VRAM_BYTES = 1 << 30
"""With less free before or after a child, errors and delays of any kind may come from that."""

_START = "start"
_SLICE_S = 0.2  # time passes in these, so a PC's sleep uses up only one
_EXIT_SECONDS = 5
_KILLED = -getattr(signal, "SIGKILL", 9)  # as when RAM runs out


@dataclass(frozen=True)
class Outcome:
    verdict: SelfCheck
    postponed: str | None = None  # why the check could not be finished now. The verdict has what was found until then


@dataclass(frozen=True)
class _Failure:
    step: str
    kind: Literal["wrong", "error", "busy"]
    cause: str


def run_self_check(gpu: Gpu, index: int, progress: Progress = silent) -> Outcome:
    """Stores the verdict, unless it may have another cause than the card, its driver and the kernels.

    Wrong numbers count at once. An error, a crash or a hang must come again in a new process.
    """
    has_pdl = float(gpu.compute_capability or 9) >= 9
    left = [field.name for field in fields(SelfCheck) if field.name != "cuda_pdl" or has_pdl]
    failed: dict[str, str] = {}
    retried = set()
    while left and (failure := _run_child(index, left, list(failed), progress)):
        if failure.kind == "busy":
            return Outcome(SelfCheck(**failed), failure.cause)
        if failure.kind == "error" and min(gpu.vram_free_bytes, free_vram_bytes(gpu)) < LEAST_VRAM_BYTES:
            return Outcome(SelfCheck(**failed), f"its memory is nearly full: {failure.cause}")
        if failure.step == _START:  # torch, NVRTC or the driver's installation may be mended at any time
            return Outcome(SelfCheck(decode=f"the check did not start: {failure.cause}"))
        left = left[left.index(failure.step) :]
        if failure.kind == "wrong" or failure.step in retried:
            failed[failure.step] = failure.cause
            left = [] if failure.step == "decode" else left[1:]
        retried.add(failure.step)
    store_verdict(gpu, verdict := SelfCheck(**failed))
    return Outcome(verdict)


def _run_child(index: int, trials: Sequence[str], failed: Sequence[str], progress: Progress) -> _Failure | None:
    with TemporaryDirectory(prefix="greenroom-", ignore_cleanup_errors=True) as folder:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", CHILD, folder, str(index), ",".join(trials), ",".join(failed)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        try:
            return _first_failure(child, [_START, *trials], progress)
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # a hung driver may not let go of it
                child.wait(_EXIT_SECONDS)


def _first_failure(child: "subprocess.Popen[bytes]", steps: Sequence[str], progress: Progress) -> _Failure | None:
    reports: SimpleQueue[dict[str, str] | None] = SimpleQueue()
    Thread(target=_read, args=(child.stdout, reports), name="self-check", daemon=True).start()
    for done, step in enumerate(steps):
        seconds = self_test.SECONDS if step == _START else TRIAL_SECONDS
        for _ in range(round(seconds / _SLICE_S)):
            progress(STAGE, done, len(steps))
            with suppress(Empty):
                report = reports.get(timeout=_SLICE_S)
                break
        else:
            return _Failure(step, "error", f"no answer in {seconds:.0f} s")
        match report:
            case {"outcome": "wrong" | "error" | "busy" as kind, "cause": cause}:
                return _Failure(step, kind, cause)
            case None:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_EXIT_SECONDS)
                cause = f"the test process ended with status {child.returncode}"
                return _Failure(step, "busy" if child.returncode == _KILLED else "error", cause)
    progress(STAGE, len(steps), len(steps))
    return None


def _read(output: IO[bytes], reports: "SimpleQueue[dict[str, str] | None]") -> None:
    with output:
        for line in output:
            with suppress(ValueError):  # libraries print too
                if isinstance(report := json.loads(line), dict) and "outcome" in report:
                    reports.put(report)
    reports.put(None)
