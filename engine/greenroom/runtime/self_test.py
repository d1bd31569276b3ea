"""Tests torch, the GPU and the kernels in a child process, since a broken one can crash or hang it."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SECONDS = 600
"""An antivirus program reads all of a new library before it lets it load."""


@dataclass(frozen=True)
class Trial:
    found: dict[str, str]  # what each step that passed has to say
    failed: str | None = None  # a step
    cause: str = ""


def run_self_test(steps: Sequence[str], folder: Path | None = None) -> Trial:
    """The steps are "torch", "card" and "kernels"."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "greenroom.backends.cuda.self_test", str(folder or ""), *steps],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SECONDS,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        output, cause = child.stdout, f"the test process ended with status {child.returncode}"
    except subprocess.TimeoutExpired as error:
        output, cause = error.stdout or b"", f"no answer in {SECONDS} s"
    found: dict[str, str] = {}
    for line in output.splitlines():
        with suppress(ValueError):  # libraries print too
            match json.loads(line):
                case {"step": step, "found": text}:
                    found[step] = text
                case {"error": text}:
                    cause = text
    failed = next((step for step in steps if step not in found), None)
    return Trial(found, failed, cause if failed else "")
