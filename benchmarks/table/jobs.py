"""A program that prints JSON lines, in a process group of its own: it is paused and killed with its children."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

Lines = list[dict]
_ROOT = Path(__file__).parents[2]
_EXIT_LIMIT_S = 30


class JobError(Exception):
    pass


class Job:
    def __init__(self, command: list[object], environment: dict[str, str] | None = None) -> None:
        self.lines: Lines = []
        self._changed, self._ended = threading.Condition(), False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=_ROOT,
            env=os.environ | (environment or {}),
            process_group=0,
        )
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        self._log.close()

    def _read(self) -> None:
        with self._process.stdout as output:
            for text in output:
                with suppress(ValueError), self._changed:
                    self.lines += [json.loads(text)] if text.startswith(b"{") else []
                    self._changed.notify()
        self._process.wait()
        with self._changed:
            self._ended = True
            self._changed.notify()

    def wait_for(self, found: Callable[[Lines], object], limit_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: found(self.lines) or self._ended, limit_s)
            if found(self.lines):
                return
            if not self._ended:
                raise JobError(f"not done in {limit_s:g} s")
        last = self.log().strip().rpartition("\n")[2]
        raise JobError(last or f"ended with status {self._process.returncode}")

    def finish(self, limit_s: float) -> None:
        self.wait_for(lambda _: self._process.returncode == 0, limit_s)

    def go(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")

    def log(self) -> str:
        """The end of its standard error."""
        start = max(0, os.fstat(self._log.fileno()).st_size - 4000)
        return os.pread(self._log.fileno(), 4000, start).decode(errors="replace")

    def _signal(self, number: int) -> None:
        if not self._process.stdin.closed:  # after `kill`, the group's id may be another's
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def kill(self) -> None:
        """Returns once its children have ended too, and so have given back their RAM and VRAM."""
        children = []
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(self._process.pid).children(recursive=True)
        self._signal(signal.SIGKILL)
        self._process.stdin.close()
        self._process.wait()
        deadline = time.monotonic() + _EXIT_LIMIT_S
        while any(map(is_alive, children)) and time.monotonic() < deadline:
            time.sleep(0.02)


def is_alive(process: psutil.Process) -> bool:
    """A main thread is a zombie while the others still free the memory, and in a container nobody may reap it."""
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
