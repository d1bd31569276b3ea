"""What the app and its engines have said since the window opened."""

import time
from collections import deque

from PySide6.QtCore import QObject, Signal

LINES_KEPT = 2000
LONGEST_LINE = 2000


class Log(QObject):
    added = Signal(str)  # one line

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self.lines: deque[str] = deque(maxlen=LINES_KEPT)

    def add(self, text: str) -> None:
        for line in filter(str.strip, text.splitlines()):
            self.lines.append(f"{time.strftime('%H:%M:%S')}  {line[:LONGEST_LINE]}")
            self.added.emit(self.lines[-1])
