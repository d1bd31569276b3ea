"""The life of the engine's process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Literal

from PySide6.QtCore import QObject, QTimer, QUrl, Signal, SignalInstance

from greenroom.hardware import wait_until_freed
from greenroom_app.background import run_in_background
from greenroom_app.state.engine.api_access import EVERY_HOST, HOST, ApiAccess, is_free
from greenroom_app.state.engine.api_client import ApiClient, Json
from greenroom_app.state.engine.commands import Command, parse_object
from greenroom_app.state.engine.exit_reasons import Failure, explain_exit
from greenroom_app.state.engine.log import Log

LISTENING = "Listening on "
POLL_MS = 200
# Between being asked to end and being killed. A loading engine has nothing to lose. A ready one takes up to 30 s to
# finish a prefill chunk and save what its cache has learnt.
LOADING_GRACE_MS = 3000
READY_GRACE_MS = 35_000


class Phase(Enum):
    OFF = auto()  # the user has stopped it
    ASLEEP = auto()  # it starts when it is needed
    IDLE = auto()  # none has been asked for yet
    LOADING = auto()
    READY = auto()
    FAILED = auto()


@dataclass(frozen=True)
class Stage:
    """What a loading engine is doing. A `total` of 0 means that it cannot tell how far it has got."""

    name: str
    done: int = 0
    total: int = 0

    @classmethod
    def from_json(cls, report: Json) -> "Stage":
        return cls(report["stage"], report["done"], report["total"])

    @property
    def text(self) -> str:
        return f"{self.name}  ·  {min(self.done / self.total, 1):.0%}" if self.total else f"{self.name}…"


class Supervisor(QObject):
    """Runs at most one process that holds a model: a server, or a run of `tune` or `bench`, which counts as loading.

    The process watches its stdin, so it ends with the app however the app ends.
    """

    changed = Signal()  # phase, stage, failure or `stopping`
    measured = Signal(object)  # an answer of /stats
    faulted = Signal(str)  # its health is `failed`, for this reason: it runs, but cannot reply
    tuned = Signal(object)  # the result of `tune`, or a Failure; not if the run was stopped
    benchmarked = Signal(object)  # likewise, of `bench`

    def __init__(self, access: ApiAccess, log: Log, parent: QObject) -> None:
        super().__init__(parent)
        self.phase = Phase.IDLE
        self.stage = Stage("")
        self.failure: Failure | None = None
        self.api: ApiClient | None = None
        self.timing: Literal["tune", "bench"] | None = None  # the command that runs in the server's place
        self._access, self._log = access, log
        self._process: Command | None = None
        self._engine_pid: int | None = None  # the process's, as it reports it
        self._exit_requested = False  # the process has been asked to end
        self._releasing = False  # it has ended, but its memory may not be free yet
        self._grace_ms = LOADING_GRACE_MS
        self._next_launch: Callable[[], None] | None = None  # starts the process that waits for this one's memory
        self._result: Json | None = None
        self._poller = QTimer(self, singleShot=True, interval=POLL_MS)
        self._poller.timeout.connect(self._poll)

    @property
    def process_id(self) -> int | None:
        return self._process.processId() if self._process else None

    @property
    def tuning(self) -> bool:
        return self.timing == "tune"

    @property
    def stopping(self) -> bool:
        """Whether an engine that is no longer wanted still holds memory."""
        return self._releasing or (self._exit_requested and self._process is not None)

    def start(self, model: str, flags: Sequence[str]) -> None:
        """Start an engine, as soon as the present one has gone."""
        self.stop()
        self._queue(partial(self._serve, model, flags))

    def tune(self, model: str, flags: Sequence[str]) -> None:
        self.stop()
        self.timing = "tune"
        self._queue(partial(self._time, ["tune", model, "--json", *flags], "Tuning for this PC", self.tuned))

    def bench(self, model: str, flags: Sequence[str]) -> None:
        self.stop()
        self.timing = "bench"
        self._queue(partial(self._time, ["bench", model, "--json-lines", *flags], "Measuring", self.benchmarked))

    def stop(self, phase: Phase = Phase.IDLE) -> None:
        """Ask the engine to end, and kill it if it does not."""
        self._next_launch = self.timing = None
        self._disconnect()
        if self._process and not self._exit_requested:
            self._log.add("Stopping the engine.")
            self._exit_requested = True
            self._process.closeWriteChannel()
            QTimer.singleShot(self._grace_ms, self._process, self._process.kill)
        self._enter(phase, Stage(""))

    def close(self) -> None:
        """End the engine and wait for it: for when the window has gone."""
        self._disconnect()
        if self._process:
            self._process.blockSignals(True)
            self._process.closeWriteChannel()
            self._process.waitForFinished(self._grace_ms)
            self._process.discard()
        self._process = self._next_launch = None
        self.phase = Phase.IDLE

    def _queue(self, launch: Callable[[], None]) -> None:
        if self.stopping:
            self._next_launch = launch
            self._enter(Phase.LOADING, Stage("Waiting for the previous engine's memory"))
        else:
            launch()

    def _serve(self, model: str, flags: Sequence[str]) -> None:
        port, key, origins = self._access.free_port(), self._access.key, self._access.origins
        host = self._access.host

        def ended(failure: Failure | None) -> None:
            if failure and failure.refused and port and self.api is None and not is_free(port, host):
                self._next_launch = partial(self._serve, model, flags)  # another program got there first
            else:
                self._enter(Phase.FAILED, Stage(""), failure or explain_exit(0, False, ""))

        arguments = ["serve", model, "--port", str(port), "--api-key-stdin", "--for-chat", *flags]
        arguments += [f"--allow-origin={origin}" for origin in origins] + ["--host", host] * (host != HOST)
        self._launch(arguments, "Starting the engine", partial(self._read_address, key, origins), ended, f"{key}\n")

    def _time(self, arguments: list[str], stage: str, outcome: SignalInstance) -> None:
        def ended(failure: Failure | None) -> None:
            self.timing = None
            outcome.emit(failure or self._result or Failure("It ended without a result."))

        self._result = None
        self._launch(arguments, stage, self._read_timing, ended)

    def _launch(
        self,
        arguments: list[str],
        stage: str,
        read: Callable[[str], None],
        ended: Callable[[Failure | None], None],
        secret: str = "",  # for stdin, which no process list shows
    ) -> None:
        process = self._process = Command([*arguments, "--exit-with-stdin"], self)
        self._exit_requested, self._engine_pid, self._grace_ms = False, None, LOADING_GRACE_MS
        process.readyReadStandardOutput.connect(partial(self._read, read))
        process.stderr_lines.connect(self._log.add)
        process.ended.connect(partial(self._ended, ended))
        process.started.connect(lambda: self._exit_requested or process.write(secret.encode()))
        self._log.add(f"Running greenroom {' '.join(arguments)}")
        self._enter(Phase.LOADING, Stage(stage))
        process.start()

    def _read(self, take: Callable[[str], None]) -> None:
        while self._process and not self._exit_requested and self._process.canReadLine():
            take(bytes(self._process.readLine().data()).decode(errors="replace").strip())

    def _read_address(self, key: str, origins: list[str], line: str) -> None:
        self._log.add(line)
        if line.startswith(LISTENING) and self.api is None:
            self.api = ApiClient(line.removeprefix(LISTENING).replace(f"//{EVERY_HOST}:", f"//{HOST}:"), self, key)
            self._access.note_listening(QUrl(self.api.address).port(), key, origins)
            self.changed.emit()
            self._poll()

    def _read_timing(self, line: str) -> None:
        event: Json = parse_object(line.encode()) or {}
        if "settings" in event:
            self._result = event
        elif "stage" in event:
            self._enter(Phase.LOADING, Stage.from_json(event))

    def _poll(self) -> None:
        if self.api:
            self.api.get("/stats" if self.phase is Phase.READY else "/health", partial(self._receive, self.api))

    def _receive(self, source: ApiClient, answer: Json | None) -> None:
        if source is not self.api:
            return
        self._poller.start()
        if answer is None:
            return  # only the process's exit says that the engine has gone
        if answer.get("status") == "loading":
            self._enter(Phase.LOADING, Stage.from_json(answer))
        elif answer.get("status") in ("ok", "failed"):
            self._poller.stop()
            source.get("/stats", partial(self._receive, source))
        elif "counters" in answer:
            self._grace_ms, self._engine_pid = READY_GRACE_MS, answer["pid"]
            self.measured.emit(answer)
            if answer["fault"]:
                self.faulted.emit(answer["fault"])
            elif source is self.api and self.phase is not Phase.READY:
                self._enter(Phase.READY, Stage(""))

    def _ended(self, then: Callable[[Failure | None], None], failure: Failure | None) -> None:
        assert self._process is not None
        self._process.deleteLater()
        self._process, self._releasing = None, True
        if not self._exit_requested:
            if failure and not failure.refused:
                self._log.add(failure.message)
            then(failure)
        self._disconnect()
        run_in_background(self, partial(wait_until_freed, self._engine_pid), self._released)

    def _released(self, _: None) -> None:
        launch, self._next_launch, self._releasing = self._next_launch, None, False
        self._log.add("The engine has ended, and its memory is free.")
        if launch:
            launch()
        else:
            self.changed.emit()

    def _disconnect(self) -> None:
        self._poller.stop()
        if self.api:
            self.api.deleteLater()
        self.api = None

    def _enter(self, phase: Phase, stage: Stage, failure: Failure | None = None) -> None:
        if phase is Phase.FAILED:
            self._disconnect()
        self.phase, self.stage, self.failure = phase, stage, failure
        self.changed.emit()
