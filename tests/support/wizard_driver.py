"""Working the wizard by keyboard, as someone who has never seen it."""

import json
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QLineEdit

from tests.support.window_driver import WindowDriver, shown

MACHINES = Path(__file__).parent.parent / "hardware" / "machines"


def machine(name, **changes):
    return json.loads((MACHINES / f"{name}.json").read_text()) | changes


class WizardDriver(WindowDriver):
    def __init__(self, qtbot, theme, hardware, flags):
        """`hardware` stands in for the probe's answer. Without it, this PC is probed."""
        super().__init__(qtbot, theme, None, flags)
        self.library = self.window.models.library
        with qtbot.waitActive(self.window):
            self.window.activateWindow()
        if hardware:
            self.launcher.probing, self.launcher.hardware = False, hardware
            self.launcher.changed.emit()
        else:
            self.window.begin()

    @property
    def wizard(self):
        return self.window.wizard

    @property
    def sees(self):
        return shown(self.window)

    def key(self, key):
        self.qtbot.keyClick(self.window.focusWidget(), key)

    def read(self, text):
        self.wait(lambda: text in self.sees)

    def enter(self, offer):
        """Press Enter, once that is what it stands for."""
        self.wait(lambda: self.wizard.primary.text() == offer and self.wizard.primary.isEnabled())
        self.key(Qt.Key.Key_Return)

    def go_to_models(self):
        self.enter("Continue")
        self.wait(lambda: self.library.last_scan)

    def answer_dialog(self, path):
        dialog = next(each for each in self.window.findChildren(QFileDialog) if each.isVisible())
        dialog.findChild(QLineEdit).setText(str(path))
        dialog.accept()
        with self.qtbot.waitActive(self.window):
            self.window.activateWindow()

    def quit(self):
        self.state.close()
        self.window.close()
