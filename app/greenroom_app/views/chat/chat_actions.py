"""Renaming, exporting and deleting a chat, and giving up unsaved ones, with their dialogs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, QPoint, QStandardPaths, Qt
from PySide6.QtWidgets import QCheckBox, QInputDialog, QMenu, QWidget

from greenroom_app import units
from greenroom_app.state.chat.chat_store import ADVICE
from greenroom_app.state.chat.database import ChatEntry
from greenroom_app.state.chat.export import file_stem
from greenroom_app.state.chat.session import ChatSession
from greenroom_app.views.common.dialogs import about_damaged, ask_where_to_save, confirmation, open_dialog

FORMATS = {"Markdown (*.md)": "md", "JSON (*.json)": "json"}
LONGEST_TITLE = 200


class ChatActions(QObject):
    def __init__(self, session: ChatSession, page: QWidget) -> None:
        super().__init__(page)
        self._session = session
        self._page = page

    def show_menu(self, chat: ChatEntry, at: QPoint) -> None:
        menu = QMenu(self._page)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        for title, action in (("Rename…", self.rename), ("Export…", self.export), ("Delete…", self.delete)):
            menu.addAction(title, partial(action, chat))
        menu.popup(at)

    def rename(self, chat: ChatEntry) -> None:
        dialog = QInputDialog(self._page)
        dialog.setWindowTitle("Rename the chat")
        dialog.setLabelText("Name")
        dialog.setTextValue(chat.title)
        dialog.setOkButtonText("Rename")
        dialog.resize(420, 0)
        dialog.textValueSelected.connect(lambda title: self._session.rename(chat.id, title[:LONGEST_TITLE]))
        open_dialog(dialog)

    def delete(self, chat: ChatEntry) -> None:
        damaged = self._session.chats.damaged_files

        def delete() -> None:
            self._session.delete(chat.id)
            if damaged and box.checkBox().isChecked():
                self._session.chats.delete_damaged(damaged)

        text = f"Delete “{chat.title}”?\n\nThis cannot be undone."
        if damaged:
            text += f"\n\nIts text may also be in a damaged file that Greenroom kept. {about_damaged(damaged)}"
        box = confirmation(self._page, "Delete the chat", text, "Delete", "Keep", delete)
        if damaged:
            box.setCheckBox(QCheckBox(f"Also delete {units.count(len(damaged), 'damaged file')}", box))
        open_dialog(box)

    def ask_to_lose(self, titles: list[str], reason: str, close: Callable[[], None]) -> None:
        text = (
            f"Closing now loses the unsaved part of {units.quoted_list(titles)}.\n\n{reason}\n\n"
            f"{ADVICE} Or export the chat to another drive, under “More”."
        )
        answers = "Close and lose it", "Keep Greenroom open"
        open_dialog(confirmation(self._page, "Chats are not saved", text, *answers, close))

    def export(self, chat: ChatEntry) -> None:
        folder = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.DocumentsLocation)
        start = Path(folder, f"{file_stem(chat.title)}.md")
        ask_where_to_save(self._page, "Export the chat", start, FORMATS, partial(self._session.export, chat.id))
