"""Where the set-up stands, and every way on from there."""

from enum import Enum
from functools import partial

from PySide6.QtCore import QObject, Signal

from greenroom.flags import to_flags
from greenroom_app.state.engine.api_client import Json
from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.model_choice import STARTER_CHOICE, ModelChoice
from greenroom_app.state.engine.plan_preview import preview_plan
from greenroom_app.state.engine.supervisor import Phase
from greenroom_app.state.models.download import Download
from greenroom_app.state.models.library import ModelLibrary
from greenroom_app.state.models.listing import Listing
from greenroom_app.state.setup.runtime_download import RuntimeDownload


class Step(Enum):
    PC = "Your PC"
    RUNTIME = "Graphics card"  # only where its software has yet to be downloaded
    MODEL = "Model"
    DOWNLOAD = "Download"
    PLAN = "Plan"
    LOAD = "Start"


class SetupFlow(QObject):
    changed = Signal()
    finished = Signal()

    def __init__(self, launcher: Launcher, library: ModelLibrary, parent: QObject) -> None:
        super().__init__(parent)
        self.launcher, self.library = launcher, library
        self.step = Step.PC
        self.download: Download | None = None
        self.planning = False
        self.plan: Json | None = None
        self.refusal = ""  # the planner's, where it made no plan
        self.tuned = False
        self._picked: ModelChoice | None = None
        self._question = self._asked = 0  # plans wanted, and the last one that was asked for
        self.runtime = RuntimeDownload(launcher, library, self)
        self.runtime.changed.connect(self.changed)
        launcher.changed.connect(self._follow_probe)
        launcher.engine.changed.connect(self._follow_engine)
        library.changed.connect(self._follow_scan)
        library.downloads.changed.connect(self.changed)
        library.downloads.finished.connect(self._follow_download)
        library.scan()
        if library.downloads.all and not launcher.store.get("wizard_done"):  # the app was closed in the middle
            self._watch(library.downloads.all[0])

    @property
    def choice(self) -> ModelChoice:
        """What the user picked, or else the best."""
        return self._picked or (self.library.last_scan.best.choice if self.library.last_scan else STARTER_CHOICE)

    @property
    def steps(self) -> list[Step]:
        return [step for step in Step if step is not Step.RUNTIME or step is self.step or self.runtime.offered]

    @property
    def listing(self) -> Listing | None:
        return self.library.last_scan.find(self.choice) if self.library.last_scan else None

    @property
    def overrides(self) -> dict[str, object]:
        return self.launcher.overrides_for(self.choice)

    def pick(self, choice: ModelChoice) -> None:
        self._picked = choice
        self.changed.emit()

    def add(self, choice: ModelChoice) -> None:
        self.library.add(choice)
        self.pick(choice)

    def show_pc(self) -> None:
        self.runtime.declined = False
        self._enter(Step.PC)

    def decline_runtime(self) -> None:
        self.runtime.pause()
        self.runtime.declined = True
        self.show_models()

    def show_models(self) -> None:
        """A download that was begun here is paused."""
        if download := self._unwatch():
            if download.fetched:
                download.pause()
            else:
                self.library.downloads.forget(download)
        self._enter(Step.RUNTIME if self.runtime.due else Step.MODEL)

    def accept_model(self) -> None:
        self._picked = self.choice  # a later scan may prefer another
        if self.listing and self.listing.ready:
            self._make_plan()
        elif self.choice.from_hub and not self.library.downloads.find(self.choice):
            self._enter(Step.DOWNLOAD)  # which asks where to
        else:
            self.fetch()

    def fetch(self) -> None:
        self._watch(self.library.downloads.start(self.choice, self.library.folder))

    def use_meanwhile(self, choice: ModelChoice) -> None:
        """Go on with a stand-in. The present download goes on too, and announces itself when it is done."""
        self._unwatch()
        self._picked = choice
        if self.listing and self.listing.ready:
            self._make_plan()
        else:
            self.fetch()

    def plan_without_overrides(self) -> None:
        self.launcher.clear_overrides(self.choice)
        self._make_plan()

    def load(self) -> None:
        self.launcher.open(self.choice)
        self._enter(Step.LOAD)

    def tune(self) -> None:
        self.tuned = True
        self.load()
        self.launcher.tune()

    def skip_tuning(self) -> None:
        self.tuned = False
        self.launcher.restart()

    def stop_loading(self) -> None:
        self.tuned = False
        self.launcher.release()
        self._enter(Step.MODEL)

    def finish(self) -> None:
        self._unwatch()
        self.runtime.pause()
        self.launcher.store.set("wizard_done", True)
        self.finished.emit()
        if not self.launcher.asked:
            self.launcher.restart()

    def _watch(self, download: Download) -> None:
        self.download, self._picked, download.watched = download, download.choice, True
        self._enter(Step.DOWNLOAD)

    def _unwatch(self) -> Download | None:
        download, self.download = self.download, None
        if download:
            download.watched = False
        return download

    def _make_plan(self) -> None:
        self._question += 1
        self.planning, self.plan, self.refusal = True, None, ""
        self._enter(Step.PLAN)
        if not self.launcher.probing:
            self._ask_planner()

    def _ask_planner(self) -> None:
        take = partial(self._take_plan, self._question)
        if hardware := self.launcher.hardware:
            preview_plan(self, self.choice.name, hardware, to_flags(self.overrides), take)
        else:
            take(None, "")
        self._asked = self._question

    def _take_plan(self, question: int, plan: Json | None, refusal: str) -> None:
        if question != self._question:
            return
        if self.launcher.drop_refused_setting(self.choice, refusal or (plan and plan["problem"]) or ""):
            self._make_plan()
        else:
            self.planning, self.plan, self.refusal = False, plan, refusal
            self.changed.emit()

    def _follow_probe(self) -> None:
        """The user may have gone on before it answered."""
        self._enter(Step.RUNTIME if self.step is Step.MODEL and self.runtime.due else self.step)

    def _follow_scan(self) -> None:
        if self._picked and self.listing:
            self._picked = self.listing.choice  # of a folder, its first model
        if self.planning and self._asked != self._question:  # the download ended before the probe
            self._ask_planner()
        self.changed.emit()

    def _follow_download(self, download: Download) -> None:
        if download is self.download:
            self.download = None
            self._make_plan()

    def _follow_engine(self) -> None:
        self.changed.emit()
        if self.step is Step.LOAD and self.launcher.engine.phase is Phase.READY and not self.tuned:
            self.finish()

    def _enter(self, step: Step) -> None:
        self.step = step
        self.changed.emit()
