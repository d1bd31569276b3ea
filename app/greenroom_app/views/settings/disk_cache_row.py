"""The space that the disk cache takes, with the button that clears it."""

from PySide6.QtCore import QTimer
from PySide6.QtGui import QHideEvent, QShowEvent
from PySide6.QtWidgets import QWidget

from greenroom_app import units
from greenroom_app.state.engine.disk_cache import DiskCache
from greenroom_app.views.common.widgets import button, column, field, label, set_tone

MEASURE_MS = 2000
ABOUT = "Clearing deletes no chat, but each will be prefilled again after a restart."


class DiskCacheRow(QWidget):
    def __init__(self, cache: DiskCache) -> None:
        super().__init__()
        self._cache = cache
        self.used = label(role="small")
        self.clear = button("Clear")
        self.clear.setAccessibleName("Clear the disk cache")
        self.clear.clicked.connect(cache.clear)
        self._failure = label(role="reason", wrap=True)
        set_tone(self._failure, "danger")
        self.setLayout(column(field("Space used", ABOUT, self.used, self.clear), self._failure, spacing=2))
        self._timer = QTimer(self, interval=MEASURE_MS)
        self._timer.timeout.connect(cache.measure)
        cache.changed.connect(self._show_cache)
        self._show_cache()

    def showEvent(self, event: QShowEvent) -> None:
        self._cache.measure()
        self._timer.start()

    def hideEvent(self, event: QHideEvent) -> None:
        self._timer.stop()

    def _show_cache(self) -> None:
        cache, used = self._cache, self._cache.used_bytes
        size = "" if used is None else units.size(max(used, 2**20)) if used else "Empty"
        self.used.setText("Clearing…" if cache.clearing else size)
        self._failure.setText(cache.failure)
        self._failure.setVisible(bool(cache.failure))
