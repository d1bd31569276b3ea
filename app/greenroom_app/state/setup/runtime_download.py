"""The download of the software that the GPU needs, through `greenroom runtime`, and the new probe after it."""

from PySide6.QtCore import QObject

from greenroom.installation import NOT_DOWNLOADED
from greenroom_app.state.engine.api_client import Json
from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.models.download import DownloadState, Transfer
from greenroom_app.state.models.library import ModelLibrary

REMINDER = (
    "Your graphics card is not being used, since its software has not been downloaded. "
    "To get it, open Models and choose “Run the set-up again”."
)


def lacks_runtime(hardware: Json | None) -> bool:
    """Whether a download is all that keeps the engine from the GPU."""
    return any(note.startswith(NOT_DOWNLOADED) for note in (hardware or {}).get("notes", ()))


class RuntimeDownload(Transfer):
    def __init__(self, launcher: Launcher, library: ModelLibrary, parent: QObject) -> None:
        super().__init__(parent)
        self.declined = False
        self._launcher, self._library = launcher, library
        self._scan_before = library.last_scan

    @property
    def offered(self) -> bool:
        return self.state is DownloadState.DONE or lacks_runtime(self._launcher.hardware)

    @property
    def due(self) -> bool:
        """Whether it comes before the choice of a model."""
        return self.measuring if self.state is DownloadState.DONE else self.offered and not self.declined

    @property
    def measuring(self) -> bool:
        """After the download: the models have not yet been judged with the GPU."""
        return self._launcher.probing or self._library.last_scan is self._scan_before

    def arguments(self) -> list[str]:
        return ["runtime"]

    def _enter(self, state: DownloadState) -> None:
        if state is DownloadState.DONE:
            self._scan_before = self._library.last_scan
            self._launcher.probe()
        super()._enter(state)
