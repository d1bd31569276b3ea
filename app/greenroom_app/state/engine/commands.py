"""Running `greenroom` commands in child processes."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from PySide6.QtCore import QObject, QProcess, QTimer, Signal

from greenroom_app.state.engine.exit_reasons import Failure, explain_exit, explain_no_start
from greenroom_app.state.engine.windows_job import end_with_app

STDERR_KEPT = 16_384  # bytes; the cause is at the end
KILL_WAIT_MS = 3000
QUERY_LIMIT_MS = 60_000


class Command(QProcess):
    """One run of `greenroom ARGUMENTS`, by the interpreter that runs the app, or by the one beside a frozen app."""

    ended = Signal(object)  # once: None after status 0, otherwise a Failure
    stderr_lines = Signal(str)  # whole lines of stderr

    def __init__(self, arguments: Sequence[str], parent: QObject) -> None:
        super().__init__(parent)
        self._stderr = self._open_line = b""
        frozen = getattr(sys, "frozen", False)
        self.setProgram(str(Path(sys.executable).parent / "engine" / "python.exe") if frozen else sys.executable)
        # -P: files in the working folder must not shadow modules. utf8: Windows pipes default to a legacy code page.
        self.setArguments(["-P", "-X", "utf8", "-m", "greenroom", *arguments])
        self.readyReadStandardError.connect(self._read_stderr)
        self.started.connect(self._tie_to_app)
        self.finished.connect(self._finish)
        self.errorOccurred.connect(self._check_start)

    def discard(self) -> None:
        """Kill the process and wait until it is gone, without emitting `ended`."""
        self.blockSignals(True)
        self.kill()
        self.waitForFinished(KILL_WAIT_MS)

    def _tie_to_app(self) -> None:
        end_with_app(self.processId())

    def _read_stderr(self) -> None:
        data = bytes(self.readAllStandardError().data())
        self._stderr = (self._stderr + data)[-STDERR_KEPT:]
        lines, _, self._open_line = (self._open_line + data)[-STDERR_KEPT:].rpartition(b"\n")
        if lines:
            self.stderr_lines.emit(lines.decode(errors="replace"))

    def _finish(self, status: int, kind: QProcess.ExitStatus) -> None:
        self._read_stderr()
        crashed = kind == QProcess.ExitStatus.CrashExit
        failure = explain_exit(status, crashed, self._stderr.decode(errors="replace"))
        self.ended.emit(failure if crashed or status else None)

    def _check_start(self, error: QProcess.ProcessError) -> None:
        if error == QProcess.ProcessError.FailedToStart:
            self.ended.emit(explain_no_start(self.errorString()))


class Query(Command):
    """A short command that prints one JSON object. It deletes itself afterwards."""

    answered = Signal(object)  # once: the object, or None

    def __init__(self, arguments: Sequence[str], parent: QObject) -> None:
        super().__init__([*arguments, "--json"], parent)
        self.refusal = ""  # its message, if it ended with a UserError
        self.ended.connect(self._answer)
        QTimer.singleShot(QUERY_LIMIT_MS, self, self.kill)

    def _answer(self, failure: Failure | None) -> None:
        self.refusal = failure.message if failure and failure.refused else ""
        self.answered.emit(parse_object(bytes(self.readAllStandardOutput().data())))
        self.deleteLater()


def parse_object(data: bytes) -> dict[str, object] | None:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
