"""Runs the benchmark, and shows its report."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from greenroom_app.state.engine.exit_reasons import Failure
from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.supervisor import Phase
from greenroom_app.state.settings.labels import without_flags
from greenroom_app.views.common.widgets import (
    announce,
    busy_bar,
    button,
    column,
    copy_button,
    label,
    row,
    set_tone,
    show_progress,
)

ABOUT = (
    "Measures this model's speeds, for a report to share. It takes a minute or two with a GPU, and longer without. "
    "The model cannot answer meanwhile."
)
DONE = "The report names this PC's parts, the model and the settings, but no user, folder or other program."


class BenchRow(QWidget):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        self._launcher = launcher
        self.run = button("Measure the speed")
        self.run.clicked.connect(lambda: launcher.restart() if launcher.engine.timing else launcher.bench())
        self.caption, self.bar = label(role="caption", wrap=True), busy_bar("Benchmark")
        self.report = QPlainTextEdit(readOnly=True, tabChangesFocus=True)
        self.report.setProperty("role", "log")
        self.report.setAccessibleName("Benchmark report")
        self.report.setTextInteractionFlags(
            self.report.textInteractionFlags() | Qt.TextInteractionFlag.TextSelectableByKeyboard
        )
        self.report.setFixedHeight(380)
        self.copy = copy_button("Copy the report", self.report.toPlainText)
        words = column(label("Benchmark", "value"), self.caption, self.bar, spacing=3)
        heading = row(words, row(self.copy, self.run), spacing=24)
        heading.setStretch(0, 1)
        self.setLayout(column(heading, self.report))
        launcher.changed.connect(self._show)
        launcher.engine.changed.connect(self._show)
        self._show()

    def _show(self) -> None:
        launcher, engine, result = self._launcher, self._launcher.engine, self._launcher.bench_report
        is_running, report = engine.timing == "bench", result if isinstance(result, str) else ""
        self.run.setText("Stop measuring" if is_running else "Measure the speed")
        self.run.setEnabled(is_running or (launcher.on_disk and engine.phase in (Phase.READY, Phase.OFF, Phase.ASLEEP)))
        if isinstance(result, Failure):
            self.caption.setText(f"The benchmark failed. {without_flags(result.message)[-600:]}")
        else:
            self.caption.setText(f"{engine.stage.name}…" if is_running else DONE if report else ABOUT)
        set_tone(self.caption, "danger" if isinstance(result, Failure) else "")
        self.bar.setVisible(is_running)
        show_progress(self.bar, engine.stage.done, engine.stage.total)
        if report != self.report.toPlainText():
            self.report.setPlainText(report)
            if report:
                announce(self.report, "The benchmark's report is ready.")
        for part in self.report, self.copy:
            part.setVisible(bool(report))
