"""The folder that downloads go to, and whether its drive has the room."""

from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QFrame, QLineEdit

from greenroom_app import units
from greenroom_app.state.models.library import ModelLibrary
from greenroom_app.views.common.dialogs import ask_for_folder
from greenroom_app.views.common.widgets import action_button, column, label, row, set_tone


class FolderCard(QFrame):
    checked = Signal()

    def __init__(self, library: ModelLibrary) -> None:
        super().__init__()
        self.missing_bytes = 0
        self._library = library
        self._needed = 0
        self.setProperty("role", "card")
        self.path = QLineEdit(readOnly=True)
        self.path.setAccessibleName("Folder for models")
        self.change = action_button("Change folder…")
        self.change.clicked.connect(self.ask)
        self.room = label(role="small", wrap=True)
        self.setLayout(column(row(self.path, self.change), self.room, spacing=10, margins=(16, 14, 16, 14)))

    def ask(self) -> None:
        ask_for_folder(self, "Choose a folder for models", self._library.folder, self._choose)

    def check(self, needed: int = 0) -> None:
        """Look at the drive, for a download that takes `needed` bytes."""
        self._needed = needed
        self.path.setText(str(self._library.folder))
        self._library.check_room(self, needed, self._show)

    def _choose(self, folder: Path) -> None:
        self._library.choose_folder(folder)
        self.check(self._needed)

    def _show(self, free: int | None, missing: int) -> None:
        self.missing_bytes = missing
        text = "The free space there is not known." if free is None else f"This drive has {units.file_size(free)} free."
        if self.missing_bytes:
            text += f" Getting the model takes {units.file_size(self._needed)}, so with some to spare that is"
            text += f" {units.file_size(self.missing_bytes)} too little: make room, or choose another drive."
        elif self._needed and free is not None:
            text += f" Getting the model takes {units.file_size(self._needed)} in all, so there is room."
        self.room.setText(text)
        set_tone(self.room, "danger" if self.missing_bytes else "")
        self.checked.emit()
