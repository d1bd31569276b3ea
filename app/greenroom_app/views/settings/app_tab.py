"""The look of the app, its set-up, and its keys."""

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QWidget

from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.views.common.widgets import ComboBox, button, card, column, field, label, row, ruled, section

THEMES = {"system": "Like the system", "light": "Light", "dark": "Dark"}
KEYS = {
    "Chat, Models, Monitor, Settings": "Ctrl+1 to Ctrl+4",
    "Show or hide the live figures": "Ctrl+M",
    "New chat": "Ctrl+N",
    "Search the chats": "Ctrl+F",
    "Show or hide the list of chats": "Ctrl+B",
    "Go to the message box": "Ctrl+L",
    "Attach text files": "Ctrl+O",
    "System prompt and sampling": "Ctrl+P",
    "Write the last reply again": "Ctrl+R",
    "Stop the reply": "Esc",
    "Break the line in a message": "Shift+Enter",
    "Quit": "Ctrl+Q",
}


class AppTab(QWidget):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        store = launcher.store
        self.theme = ComboBox()
        self.theme.setAccessibleName("Theme")
        self.theme.setFixedWidth(180)
        for value, text in THEMES.items():
            self.theme.addItem(text, value)
        self.theme.setCurrentIndex(self.theme.findData(store.get("theme", "system")))
        self.theme.activated.connect(lambda: store.set("theme", self.theme.currentData()))
        self.wizard = button("Run the set-up again")
        self.wizard.clicked.connect(lambda: launcher.page_requested.emit("wizard"))
        folder = button("Open the folder")
        folder.clicked.connect(lambda: QDesktopServices.openUrl(QUrl.fromLocalFile(store.path.parent)))
        general = ruled(
            field("Theme", "Light or dark.", self.theme),
            field(
                "Set-up", "Goes through this PC, the choice of model and its plan. Your chats are kept.", self.wizard
            ),
            field("Data folder", str(store.path.parent), folder),
        )
        keys = [row(label(action, "small"), None, label(key, "key")) for action, key in KEYS.items()]
        self.setLayout(column(card(*general), section("Keyboard", card(*keys, spacing=7)), spacing=18))
