"""A download as a card: its progress, its trouble, and its buttons."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame

from greenroom_app import units
from greenroom_app.state.models.download import Download, DownloadState
from greenroom_app.state.models.library import ModelLibrary
from greenroom_app.views.common.dialogs import ask_for_folder, confirmation, open_dialog
from greenroom_app.views.common.widgets import action_button, busy_bar, column, label, row, set_role, show_progress
from greenroom_app.views.models import descriptions


class DownloadCard(QFrame):
    def __init__(self, download: Download, library: ModelLibrary, discardable: bool) -> None:
        super().__init__()
        self.download = download
        self._library, self._discardable = library, discardable
        self.setProperty("role", "card")
        self.setAccessibleName(f"Download of {download.title}")
        self.bar = busy_bar(self.accessibleName())
        self.status = label(role="small", wrap=True)
        self.problem_text = label(role="warning", wrap=True)
        self.details = label(role="caption", wrap=True)
        self.details.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.toggle = action_button("")
        self.toggle.clicked.connect(
            lambda: download.pause() if download.state is DownloadState.RUNNING else download.resume()
        )
        self.relocate = action_button("Change folder…")
        self.relocate.clicked.connect(self.ask_for_folder)
        self.discard = action_button("Discard…")
        self.discard.clicked.connect(self._confirm_discard)
        title = label(download.title, "title", wrap=True)
        top = row(title, self.discard, self.relocate, self.toggle)
        top.setStretchFactor(title, 1)
        parts = top, self.bar, self.status, self.problem_text, self.details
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
        text = f"Give up this download, and delete the {units.file_size(self.download.fetched)} that have arrived?"
        discard = partial(self._library.downloads.discard, self.download)
        open_dialog(confirmation(self, "Discard the download", text, "Discard", "Keep", discard))

    def _show(self) -> None:
        download, problem_text = self.download, descriptions.problem_text(self.download)
        running = download.state is DownloadState.RUNNING
        show_progress(self.bar, *descriptions.progress(download))
        set_role(self.bar, "" if running else "stopped")
        self.status.setText(descriptions.status(download))
        self.bar.setAccessibleDescription(self.status.text())
        self.problem_text.setText(problem_text)
        self.problem_text.setVisible(bool(problem_text))
        self.details.setText(descriptions.details(download.message))
        self.details.setVisible(bool(problem_text))
        resume = "Resume" if download.state in (DownloadState.PAUSED, DownloadState.NO_ROOM) else "Try again"
        self.toggle.setText("Pause" if running else resume)
        self.toggle.setAccessibleName(f"{self.toggle.text()}: {download.title}")
        self.relocate.setVisible(download.from_hub and download.state in (DownloadState.PAUSED, DownloadState.NO_ROOM))
        self.discard.setVisible(self._discardable and not running)
