"""The download of the software that the card needs, through `greenroom runtime`, and the new probe after it."""

from PySide6.QtCore import QObject

from greenroom.installation import NOT_DOWNLOADED
from greenroom_app.engine.api import Json
from greenroom_app.engine.launcher import Launcher
from greenroom_app.models.download import State, Transfer
from greenroom_app.models.library import Library

REMINDER = (
    "Your graphics card is not being used, since its software has not been downloaded. "
    "To get it, open Models and choose “Run the set-up again”."
)


def lacks_runtime(hardware: Json | None) -> bool:
    """Whether a download is all that keeps the engine from the card."""
    return any(note.startswith(NOT_DOWNLOADED) for note in (hardware or {}).get("notes", ()))


class Runtime(Transfer):
    def __init__(self, session: Launcher, library: Library, parent: QObject) -> None:
        super().__init__(parent)
        self.declined = False
        self._session, self._library = session, library
        self._survey_before = library.survey

    @property
    def offered(self) -> bool:
        return self.state is State.DONE or lacks_runtime(self._session.hardware)

    @property
    def due(self) -> bool:
        """Whether it comes before the choice of a model."""
        return self.measuring if self.state is State.DONE else self.offered and not self.declined

    @property
    def measuring(self) -> bool:
        """After the download: the models have not yet been judged with the card."""
        return self._session.probing or self._library.survey is self._survey_before

    def arguments(self) -> list[str]:
        return ["runtime"]

    def _enter(self, state: State) -> None:
        if state is State.DONE:
            self._survey_before = self._library.survey
            self._session.probe()
        super()._enter(state)
