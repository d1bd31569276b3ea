"""The list of saved chats."""

from datetime import date

from PySide6.QtCore import QAbstractListModel, QModelIndex, QPersistentModelIndex, QPoint, QSize, Qt, QTimer, Signal
from PySide6.QtGui import QColor, QKeyEvent, QPainter
from PySide6.QtWidgets import QFrame, QLineEdit, QListView, QStyle, QStyledItemDelegate, QStyleOptionViewItem

from greenroom_app.state.chat.chat_store import ChatStore
from greenroom_app.state.chat.database import ChatEntry
from greenroom_app.views.common.theme import colours
from greenroom_app.views.common.widgets import button, column, label, plain_tooltip

WIDTH = 216
ROW_HEIGHT = 48
SEARCH_DELAY_MS = 120

Index = QModelIndex | QPersistentModelIndex


def day_name(moment: float) -> str:
    day, today = date.fromtimestamp(moment), date.today()
    recent = {0: "Today", 1: "Yesterday"}.get((today - day).days)
    return recent or f"{day.day} {day:%B}{'' if day.year == today.year else f' {day.year}'}"


class Entries(QAbstractListModel):
    def __init__(self, parent: QListView) -> None:
        super().__init__(parent)
        self.entries: list[ChatEntry] = []
        self.replying: str | None = None  # the chat that the engine is writing in

    def rowCount(self, parent: Index | None = None) -> int:
        return 0 if parent is not None and parent.isValid() else len(self.entries)

    def data(self, index: Index, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        entry = self.entries[index.row()]
        if role in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.AccessibleTextRole):
            return entry.title
        if role == Qt.ItemDataRole.AccessibleDescriptionRole:
            return "Replying…" if entry.id == self.replying else day_name(entry.updated)
        return plain_tooltip(entry.title) if role == Qt.ItemDataRole.ToolTipRole else None


class EntryPainter(QStyledItemDelegate):
    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(1, ROW_HEIGHT)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        state, area = option.state, option.rect  # type: ignore[attr-defined]  # the stubs lack fields
        look, box = colours(), area.adjusted(1, 1, -1, -1)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QColor(look.accent) if state & QStyle.StateFlag.State_HasFocus else Qt.PenStyle.NoPen)
        if state & (QStyle.StateFlag.State_Selected | QStyle.StateFlag.State_MouseOver):
            painter.setBrush(QColor(look.accent_wash if state & QStyle.StateFlag.State_Selected else look.sunken))
        painter.drawRoundedRect(box, 8, 8)
        box, font = box.adjusted(9, 6, -7, -6), painter.font()
        for role, pixels, colour, side in (
            (Qt.ItemDataRole.DisplayRole, 13, look.text, Qt.AlignmentFlag.AlignTop),
            (Qt.ItemDataRole.AccessibleDescriptionRole, 11, look.muted, Qt.AlignmentFlag.AlignBottom),
        ):
            font.setPixelSize(pixels)
            painter.setFont(font)
            painter.setPen(QColor(colour))
            text = painter.fontMetrics().elidedText(index.data(role), Qt.TextElideMode.ElideRight, box.width())
            painter.drawText(box, side | Qt.AlignmentFlag.AlignLeft, text)
        painter.restore()


class Sidebar(QFrame):
    opened = Signal(ChatEntry)
    rename_requested = Signal(ChatEntry)
    delete_requested = Signal(ChatEntry)
    menu_requested = Signal(ChatEntry, QPoint)

    def __init__(self, chats: ChatStore) -> None:
        super().__init__()
        self._chats = chats
        self._current = ""
        self.setProperty("role", "chats")
        self.setFixedWidth(WIDTH)
        self.new_chat = button("New chat")
        self.new_chat.setToolTip("Start a new chat (Ctrl+N)")
        self.search = QLineEdit(placeholderText="Search chats", clearButtonEnabled=True, maxLength=200)
        self.search.setAccessibleName("Search chats")
        self.search.setToolTip("Search titles and messages (Ctrl+F)")
        self.list = QListView(uniformItemSizes=True)
        self.list.setMouseTracking(True)
        self.list.setAccessibleName("Chats")
        self.list.setAccessibleDescription("Enter opens, F2 renames, Delete deletes.")
        self.list.setVerticalScrollMode(QListView.ScrollMode.ScrollPerPixel)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.model = Entries(self.list)
        self.list.setModel(self.model)
        self.list.setItemDelegate(EntryPainter(self.list))
        self.remark = label(role="caption", wrap=True)
        self.remark.setContentsMargins(4, 4, 4, 0)
        self.setLayout(column(self.new_chat, self.search, self.remark, self.list, margins=(10, 10, 10, 4)))

        self._typing = QTimer(self, singleShot=True, interval=SEARCH_DELAY_MS)
        self._typing.timeout.connect(lambda: chats.search(self.search.text()))
        self.search.textChanged.connect(lambda: self._typing.start())
        self.list.clicked.connect(lambda index: self.opened.emit(self.model.entries[index.row()]))
        self.list.customContextMenuRequested.connect(self._ask_for_menu)
        chats.listed.connect(self._show_entries)

    def show_current(self, chat_id: str, replying: str | None) -> None:
        self.model.replying = replying
        self.list.viewport().update()
        if chat_id != self._current:
            self._current = chat_id
            self._select(chat_id)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """The keys that the search box and the list pass on."""
        key, entries = event.key(), self.model.entries
        enter = key in (Qt.Key.Key_Return, Qt.Key.Key_Enter)
        chosen = self._chosen()
        if self.search.hasFocus() and entries and (enter or key == Qt.Key.Key_Down):
            self._select(entries[0].id)
            self.list.setFocus()
            if enter:
                self.opened.emit(entries[0])
        elif self.list.hasFocus() and chosen and enter:
            self.opened.emit(chosen)
        elif self.list.hasFocus() and chosen and key in (Qt.Key.Key_F2, Qt.Key.Key_Delete):
            (self.rename_requested if key == Qt.Key.Key_F2 else self.delete_requested).emit(chosen)
        else:
            super().keyPressEvent(event)

    def _chosen(self) -> ChatEntry | None:
        index = self.list.currentIndex()
        return self.model.entries[index.row()] if index.isValid() else None

    def _select(self, chat_id: str) -> None:
        at = next((at for at, entry in enumerate(self.model.entries) if entry.id == chat_id), -1)
        self.list.setCurrentIndex(self.model.index(at))

    def _show_entries(self) -> None:
        chats = self._chats
        if chats.entries != self.model.entries:
            self.model.beginResetModel()
            self.model.entries = chats.entries
            self.model.endResetModel()
            self._select(self._current)
        self.remark.setText("No chat holds these words." if chats.query else "Your chats are kept here, on this PC.")
        self.remark.setVisible(not chats.entries)

    def _ask_for_menu(self, point: QPoint) -> None:
        if chosen := self._chosen():
            self.menu_requested.emit(chosen, self.list.viewport().mapToGlobal(point))
