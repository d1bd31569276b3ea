"""The space that the disk cache takes, and clearing it. Neither needs an engine."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from greenroom.cache_folders import cache_folders, cache_root, delete_folders, used_bytes
from greenroom_app.background import run_in_background


class DiskCache(QObject):
    changed = Signal()

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.used_bytes: int | None = None  # None until it has been measured
        self.failure = ""  # why it was not cleared
        self.clearing = self._measuring = False
        self._root = cache_root()

    def measure(self) -> None:
        if not self._measuring:
            self._measuring = True
            run_in_background(self, partial(used_bytes, self._root), self._take_size)

    def clear(self) -> None:
        self.clearing, self.failure = True, ""
        self.changed.emit()
        run_in_background(self, partial(_clear, self._root), self._take_outcome)

    def _take_size(self, size: int) -> None:
        self._measuring, self.used_bytes = False, size
        self.changed.emit()

    def _take_outcome(self, failure: str) -> None:
        self.clearing, self.failure = False, failure
        self.changed.emit()
        self.measure()


def _clear(root: Path) -> str:
    try:
        delete_folders(root, cache_folders(root))
    except OSError as error:
        return f"{error.filename or root} could not be deleted: {error.strerror or error}."
    return ""
