"""The list of models and the downloads, which the wizard and the Models page share."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from greenroom.paths import default_models_folder
from greenroom_app.background import run_in_background
from greenroom_app.engine.api import Json
from greenroom_app.engine.launcher import Launcher
from greenroom_app.models.choice import Choice
from greenroom_app.models.downloads import Downloads
from greenroom_app.models.listing import Survey
from greenroom_app.settings.store import Store


class Library(QObject):
    changed = Signal()  # the survey

    def __init__(self, session: Launcher, store: Store) -> None:
        super().__init__(session)
        self.survey: Survey | None = None
        self.downloads = Downloads(store, self)
        self._session, self._store = session, store
        self._scans = 0
        self._wanted = False  # nothing is scanned until somebody looks
        self._surveyed_for: Json | None = None
        session.changed.connect(self._follow_hardware)
        self.downloads.finished.connect(self._rescan)

    @classmethod
    def of(cls, session: Launcher, store: Store) -> "Library":
        return session.findChild(cls) or cls(session, store)

    @property
    def folder(self) -> Path:
        """Where new downloads go."""
        return Path(self._store.get("models_folder") or default_models_folder())

    def choose_folder(self, folder: Path) -> None:
        self._store.set("models_folder", str(folder))
        self._rescan()

    @property
    def added(self) -> list[str]:
        stored = self._store.get("added_models")
        return [name for name in stored if isinstance(name, str)] if isinstance(stored, list) else []

    def add(self, choice: Choice) -> None:
        self._store.set("added_models", list(dict.fromkeys([choice.name, *self.added])))
        self.scan()

    def forget(self, choice: Choice) -> None:
        """Take it off the list. The file stays."""
        self._store.set("added_models", [name for name in self.added if name != choice.name])
        self.scan()

    def scan(self) -> None:
        """Make a new survey, as soon as the PC has been measured."""
        self._wanted = True
        if not self._session.probing:
            self._scans += 1
            self._surveyed_for = self._session.hardware
            work = partial(_survey, self._session.hardware, self.added, self.folder)
            run_in_background(self, work, partial(self._take, self._scans))

    def _rescan(self) -> None:
        if self._wanted:
            self.scan()

    def _follow_hardware(self) -> None:
        if not self._scans or self._session.hardware is not self._surveyed_for:
            self._rescan()

    def _take(self, scan: int, survey: Survey) -> None:
        if scan == self._scans:
            self.survey = survey
            self.changed.emit()


def _survey(hardware: Json | None, added: list[str], folder: Path) -> Survey:
    from greenroom_app.models.survey import survey  # slow to import

    return survey(hardware, added, folder)
