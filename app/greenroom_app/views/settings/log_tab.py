"""The log, and the diagnostics export."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from greenroom_app.state.engine import diagnostics
from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.log import LINES_KEPT
from greenroom_app.views.common.dialogs import ask_where_to_save
from greenroom_app.views.common.widgets import button, card, column, copy_button, field, label, row, set_tone

ABOUT = "One readable file with the hardware, the plan, the counters and this log. No chat text, and no API key."


class LogTab(QWidget):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        self._launcher = launcher
        self.view = QPlainTextEdit(readOnly=True, maximumBlockCount=LINES_KEPT, tabChangesFocus=True)
        self.view.setProperty("role", "log")
        self.view.setAccessibleName("Log")
        self.view.setTextInteractionFlags(
            self.view.textInteractionFlags() | Qt.TextInteractionFlag.TextSelectableByKeyboard
        )
        self.view.setMinimumHeight(330)
        self.view.setPlainText("\n".join(launcher.log.lines))
        launcher.log.added.connect(self.view.appendPlainText)
        self.export = button("Export diagnostics…")
        self.export.clicked.connect(self._ask_where)
        self.outcome = label(role="reason", wrap=True)
        exporting = card(field("Diagnostics", ABOUT, self.export), self.outcome)
        heading = row(
            label("Since the window opened", "section"), None, copy_button("Copy the log", self.view.toPlainText)
        )
        self.setLayout(column(exporting, column(heading, self.view, spacing=6), spacing=14))
        self.outcome.hide()

    def _ask_where(self) -> None:
        start = Path.home() / "greenroom-diagnostics.json"
        ask_where_to_save(self.window(), "Export diagnostics", start, {"JSON (*.json)": "json"}, self._export)

    def _export(self, path: Path) -> None:
        diagnostics.export(self._launcher, path, self, partial(self._written, path))

    def _written(self, path: Path, failure: str) -> None:
        self.outcome.setText(failure or f"Saved as {path}")
        set_tone(self.outcome, "danger" if failure else "")
        self.outcome.show()
