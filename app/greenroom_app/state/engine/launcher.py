"""From a choice of model to a running engine: probe the PC, preview the plan, start."""

import re
from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import QObject, Signal

from greenroom.flags import to_flags, to_overrides
from greenroom_app.background import run_in_background
from greenroom_app.state.engine.api_access import ApiAccess
from greenroom_app.state.engine.api_client import Json
from greenroom_app.state.engine.commands import Query
from greenroom_app.state.engine.disk_cache import DiskCache
from greenroom_app.state.engine.exit_reasons import Failure
from greenroom_app.state.engine.idle_timer import IdleTimer
from greenroom_app.state.engine.log import Log
from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.engine.plan_preview import preview_plan
from greenroom_app.state.engine.standby import Standby
from greenroom_app.state.engine.stats_history import StatsHistory
from greenroom_app.state.engine.supervisor import Phase, Supervisor
from greenroom_app.state.engine.tuning_summary import tuning_summary
from greenroom_app.state.settings.labels import setting_name, without_flags
from greenroom_app.state.settings.overrides import StoredOverrides
from greenroom_app.state.settings.store import SettingsStore


class Launcher(QObject):
    """What all pages share: the model, its settings, the PC and the engine."""

    changed = Signal()  # choice, settings, hardware or plan
    notified = Signal(str)  # a sentence for the user, about what was done unasked
    page_requested = Signal(str)  # "chat", "models", "monitor", "settings", "tools" or "wizard"
    setting_requested = Signal(str)  # the name of an engine setting, to be shown

    def __init__(
        self, choice: ModelChoice, flags: Sequence[str], store: SettingsStore, parent: QObject | None = None
    ) -> None:
        super().__init__(parent)
        self.store = store
        self._stored = StoredOverrides(store, choice.name)
        self.log = Log(self)
        self.history = StatsHistory(self)
        self.access = ApiAccess(self.store, self)
        self.engine = Supervisor(self.access, self.log, self)
        self.idle = IdleTimer(self.engine, store, self)
        self.standby = Standby(self.engine, self.access, self)
        self.disk_cache = DiskCache(self)
        self.choice = choice
        self.on_disk = False  # whether the model can be planned without a download
        self.tuning_summary = ""
        self.bench_report: str | Failure | None = None  # the latest, as Markdown
        self.command_line = to_overrides(flags)  # these outrank the stored settings, and are not saved
        self.started_with: list[str] | None = None  # the flags of the latest engine
        self.probing = True
        self.hardware: Json | None = None  # as `probe --json`; None once `probing` is over means that it failed
        self.plan: Json | None = None  # as `plan --json`: a preview, until the engine reports its own
        self._refused: dict[tuple[ModelChoice, str], str] = {}  # stored settings that a model refused, with its reasons
        self._just_set: set[tuple[ModelChoice, str]] = set()  # chosen for that very model, so a refusal is shown
        self._attempt = 0
        self._probe: Query | None = None
        self._awaiting_probe = False
        self.engine.measured.connect(self._take_engine_plan)
        self.engine.measured.connect(self.history.add)
        self.engine.tuned.connect(self._take_tuning)
        self.engine.benchmarked.connect(self._take_bench)
        self.engine.faulted.connect(self._recover)
        self.engine.changed.connect(self._follow_engine)
        self.idle.expired.connect(self.sleep)
        self.standby.called.connect(self.wake)
        store.changed.connect(self.standby.follow)

    @property
    def tuned(self) -> dict[str, object]:
        """What tuning found for this model."""
        return self._tuned_for(self.choice)

    @property
    def overrides(self) -> dict[str, object]:
        return self.overrides_for(self.choice)

    @property
    def flags(self) -> list[str]:
        return to_flags(self.overrides)

    @property
    def asked(self) -> bool:
        """Whether an engine has been asked for since the window opened."""
        return self._attempt > 0

    @property
    def running(self) -> bool:
        """Whether an engine is ready, or on its way."""
        return self.engine.phase not in (Phase.OFF, Phase.ASLEEP, Phase.FAILED)

    @property
    def uses_gpu(self) -> bool:
        if self.plan and self.plan["fits"]:
            return bool(self.plan["settings"]["device"] != "cpu")
        return bool(self.hardware and self.hardware["gpus"])

    def overrides_for(self, choice: ModelChoice) -> dict[str, object]:
        """The settings that are not left to the planner."""
        return {**self._tuned_for(choice), **self.stored_for(choice), **self.command_line}

    def stored_for(self, choice: ModelChoice) -> dict[str, object]:
        """The user's stored settings: those of the PC, and this model's own."""
        values = self._stored.values(choice.name)
        taken = {name: value for name, value in values.items() if not self.refusal_of(choice, name)}
        return taken | self._stored.files(choice.name)

    def refusal_of(self, choice: ModelChoice, name: str) -> str:
        """Why this model does without a stored setting, if it does."""
        return self._refused.get((choice, name), "")

    def drop_refused_setting(self, choice: ModelChoice, refusal: str) -> bool:
        """Leave a stored setting that `refusal` names to the planner, for this model only. False if there is none."""
        stored = self.stored_for(choice).keys() - self._stored.files(choice.name).keys() - self.command_line.keys()
        named = [flag.replace("-", "_") for flag in re.findall(r"--([a-z][a-z-]+)", refusal)]
        for name in named + ["max_context"] * ("can be spared" in refusal):  # a lack of RAM does not name the context
            if name in stored and (choice, name) not in self._just_set:
                cause = without_flags(re.split(r"(?<=\.) ", refusal)[0])
                self._refused[choice, name] = cause
                self._notify(f"“{setting_name(name)}” is automatic for {choice.title}. {cause}")
                return True
        return False

    def begin(self, at_once: bool = True) -> None:
        self.probe()
        if at_once:
            self.restart()
        else:
            self.sleep()
            run_in_background(self, self.choice.is_on_disk, partial(self._note_on_disk, self._attempt))

    def probe(self) -> None:
        """Measure the PC, unless that is already under way."""
        if self._probe is None:
            self.probing = True
            self._probe = Query(["probe"], self)
            self._probe.answered.connect(self._take_hardware)
            self._probe.stderr_lines.connect(self.log.add)
            self._probe.start()
            self.changed.emit()

    def open(self, choice: ModelChoice) -> None:
        if choice != self.choice:
            self.history.clear()
        self.choice, self.on_disk, self.tuning_summary = choice, False, ""
        self.store.set("model", choice.name)
        self.restart()

    def set_override(self, name: str, value: object) -> None:
        """Choose a setting for the next engine. None leaves it to the planner."""
        self.command_line.pop(name, None)
        self._refused = {key: cause for key, cause in self._refused.items() if key[1] != name}
        self._just_set = {key for key in self._just_set if key[1] != name} | {(self.choice, name)}
        self._stored.set(self.choice.name, name, value)
        self.changed.emit()

    def clear_overrides(self, choice: ModelChoice) -> None:
        """Other models keep their own settings and their tuning."""
        self.command_line, self.tuning_summary, self._refused = {}, "", {}
        self._stored.clear(choice.name)
        self.store.set_for_model("tuned", choice.name, None)
        self.changed.emit()

    def restart_with_defaults(self) -> None:
        """Start again, with every setting left to the planner."""
        self.clear_overrides(self.choice)
        self.restart()

    def tune(self) -> None:
        """Time the alternatives in place of the engine, which then starts again. The user's settings are held."""
        self._attempt += 1
        self.tuning_summary = ""
        self.engine.tune(self.choice.name, to_flags({**self.stored_for(self.choice), **self.command_line}))

    def bench(self) -> None:
        """Measure the speeds in place of the engine, which then starts again. It prefills every prompt in full."""
        self._attempt += 1
        self.bench_report = None
        settings = {name: value for name, value in self.overrides.items() if name != "prompt_cache"}
        self.engine.bench(self.choice.name, to_flags(settings))

    def restart(self) -> None:
        self._attempt += 1
        self._awaiting_probe = False
        self.plan = self.started_with = None
        self.engine.stop()
        self.changed.emit()
        run_in_background(self, self.choice.is_on_disk, partial(self._located, self._attempt))

    def release(self) -> None:
        """End the engine, so that other programs can have its memory. No request starts it again."""
        self._stop(Phase.OFF)

    def sleep(self) -> None:
        """Do without an engine until one is needed."""
        self._stop(Phase.ASLEEP)

    def wake(self) -> None:
        """The model is needed, or soon will be."""
        self.idle.note_use()
        if self.engine.phase is Phase.ASLEEP:
            self.restart()

    def toggle(self) -> None:
        if self.running:
            self.release()
        else:
            self.restart()

    def serve_network(self, wanted: bool) -> None:
        """At once, so that the switch never shows a closed door that is open."""
        self.store.set("local_network", wanted)
        if self.running and not self.engine.timing:
            self.restart()

    def close(self) -> None:
        """End the engine, and wait for it."""
        self._attempt += 1
        self.engine.close()

    def _stop(self, phase: Phase) -> None:
        self._attempt += 1
        self._awaiting_probe = False
        self.engine.stop(phase)

    def _notify(self, words: str) -> None:
        self.log.add(words)
        self.notified.emit(words)

    def _recover(self, fault: str) -> None:
        self._notify(f"The engine failed, so Greenroom restarted it. It said: {fault}")
        self.restart()

    def _follow_engine(self) -> None:
        if self.engine.phase is not Phase.READY:
            self.history.end()
        if (
            (failure := self.engine.failure)
            and failure.refused
            and self.drop_refused_setting(self.choice, failure.message)
        ):
            self.restart()

    def _note_on_disk(self, attempt: int, on_disk: bool) -> None:
        if attempt == self._attempt:
            self.on_disk = on_disk
            self.changed.emit()

    def _located(self, attempt: int, on_disk: bool) -> None:
        if attempt != self._attempt:
            return
        # A model on disk is planned at once, and the probe's own use of VRAM and of PCIe would skew that plan.
        self._awaiting_probe = on_disk and self._probe is not None
        if self._awaiting_probe:
            return
        self.on_disk, self.started_with = on_disk, self.flags
        self.engine.start(self.choice.name, self.flags)
        if on_disk and self.hardware:
            preview_plan(self, self.choice.name, self.hardware, self.flags, partial(self._take_preview, attempt))

    def _take_hardware(self, hardware: Json | None) -> None:
        self._probe, self.probing, self.hardware = None, False, hardware
        self.changed.emit()
        if self._awaiting_probe:
            self._located(self._attempt, True)

    def _take_preview(self, attempt: int, plan: Json | None, refusal: str) -> None:
        if attempt == self._attempt and self.plan is None:
            self.plan = plan
            self.changed.emit()

    def _take_tuning(self, result: Json | Failure) -> None:
        if not isinstance(result, Failure):
            self.store.set_for_model("tuned", self.choice.name, result["settings"])
        self.tuning_summary = tuning_summary(result)
        self.log.add(self.tuning_summary)
        self.restart()

    def _take_bench(self, result: Json | Failure) -> None:
        self.bench_report = result if isinstance(result, Failure) else result["markdown"]
        self.restart()

    def _tuned_for(self, choice: ModelChoice) -> dict[str, object]:
        return dict(self.store.get("tuned", {}).get(choice.name, {}))

    def _take_engine_plan(self, stats: Json) -> None:
        if stats["plan"] != self.plan:
            self.plan, self.on_disk = stats["plan"], True
            self.changed.emit()
            gpus = self.hardware["gpus"] if self.hardware else []
            if any(gpu["usable"] and index in stats["plan"]["failed_gpus"] for index, gpu in enumerate(gpus)):
                self.probe()  # a GPU has just failed its self-check, so the models' estimates no longer hold
