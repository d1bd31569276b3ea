"""A download as a card: its progress, its trouble, and its buttons."""

from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QMessageBox

from greenroom_app.models import words
from greenroom_app.models.download import Download, State
from greenroom_app.models.library import Library
from greenroom_app.models.parts import action_button, ask_for_folder
from greenroom_app.widgets import busy_bar, column, label, row, set_role, show_progress


class DownloadCard(QFrame):
    def __init__(self, download: Download, library: Library, discardable: bool) -> None:
        super().__init__()
        self.download = download
        self._library, self._discardable = library, discardable
        self.setProperty("role", "card")
        self.setAccessibleName(f"Download of {download.title}")
        self.bar = busy_bar(self.accessibleName())
        self.status = label(role="small", wrap=True)
        self.trouble = label(role="warning", wrap=True)
        self.details = label(role="caption", wrap=True)
        self.details.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.toggle = action_button("")
        self.toggle.clicked.connect(lambda: download.pause() if download.state is State.RUNNING else download.resume())
        self.relocate = action_button("Change folder…")
        self.relocate.clicked.connect(self.ask_for_folder)
        self.discard = action_button("Discard…")
        self.discard.clicked.connect(self._confirm_discard)
        title = label(download.title, "title", wrap=True)
        top = row(title, self.discard, self.relocate, self.toggle)
        top.setStretchFactor(title, 1)
        parts = top, self.bar, self.status, self.trouble, self.details
        self.setLayout(column(*parts, spacing=10, margins=(16, 12, 16, 14)))
        download.changed.connect(self._show)
        self._show()

    def ask_for_folder(self) -> None:
        ask_for_folder(self, "Choose a folder for models", self.download.folder, self._move)

    def _move(self, folder: Path) -> None:
        self._library.choose_folder(folder)
        self.download.pause()
        self.download.resume(folder)

    def _confirm_discard(self) -> None:
        text = f"Give up this download, and delete the {words.file_size(self.download.fetched)} that have arrived?"
        buttons = QMessageBox.StandardButton
        box = QMessageBox(QMessageBox.Icon.NoIcon, "Discard the download", text, buttons.Yes | buttons.No, self)
        box.setDefaultButton(buttons.No)
        box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        box.button(buttons.Yes).clicked.connect(lambda: self._library.downloads.discard(self.download))
        box.open()

    def _show(self) -> None:
        download, trouble = self.download, words.trouble(self.download)
        running = download.state is State.RUNNING
        show_progress(self.bar, *words.progress(download))
        set_role(self.bar, "" if running else "stopped")
        self.status.setText(words.status(download))
        self.bar.setAccessibleDescription(self.status.text())
        self.trouble.setText(trouble)
        self.trouble.setVisible(bool(trouble))
        self.details.setText(f"Details: {download.message}")
        self.details.setVisible(bool(trouble))
        resume = "Resume" if download.state in (State.PAUSED, State.NO_ROOM) else "Try again"
        self.toggle.setText("Pause" if running else resume)
        self.toggle.setAccessibleName(f"{self.toggle.text()}: {download.title}")
        self.relocate.setVisible(download.from_hub and download.state in (State.PAUSED, State.NO_ROOM))
        self.discard.setVisible(self._discardable and not running)
