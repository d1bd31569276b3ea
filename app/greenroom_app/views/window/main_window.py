"""The window: the wizard, or the navigation bar and its pages."""

from PySide6.QtCore import QByteArray, QSize, Qt, QTimer
from PySide6.QtGui import QCloseEvent, QKeySequence, QResizeEvent, QShortcut
from PySide6.QtWidgets import QMainWindow, QStackedWidget, QWidget

from greenroom_app.state.app_state import AppState
from greenroom_app.state.setup.runtime_download import REMINDER, lacks_runtime
from greenroom_app.views.chat.page import ChatPage
from greenroom_app.views.common.tab_order import move_focus
from greenroom_app.views.common.theme import app_icon
from greenroom_app.views.common.widgets import column, frame, row
from greenroom_app.views.models.page import ModelsPage
from greenroom_app.views.monitor.page import MonitorPage
from greenroom_app.views.monitor.side_panel import SidePanel
from greenroom_app.views.settings.page import SettingsPage
from greenroom_app.views.window.banner import Banner
from greenroom_app.views.window.header import Header
from greenroom_app.views.window.nav_bar import NavBar
from greenroom_app.views.wizard.wizard import Wizard

ROOM_FOR_SIDE_PANEL = 1150  # the narrowest window in which the side panel leaves the chat a useful width


class MainWindow(QMainWindow):
    def __init__(self, state: AppState) -> None:
        super().__init__()
        self.state = state
        self.store, self.launcher = store, launcher = state.store, state.launcher
        self.wizard: Wizard | None = None
        self.current = "chat"
        self._reminded = False
        self._may_lose_chats = False

        self.chat = ChatPage(launcher, state.chat, store)
        self.side_panel = SidePanel(launcher)
        self.models = ModelsPage(launcher, state.models)
        self.monitor = MonitorPage(launcher)
        self.settings = SettingsPage(launcher, state.pending_settings, state.chat.chats)
        self._pages: dict[str, QWidget] = {
            "chat": frame("", row(self.chat, self.side_panel, spacing=0)),
            "models": self.models,
            "monitor": self.monitor,
            "settings": self.settings,
        }
        self.nav_bar = NavBar(list(self._pages))
        self.header = Header(launcher)
        self.banner = Banner()
        self._stack = QStackedWidget()
        for page in self._pages.values():
            self._stack.addWidget(page)
        pages = column(self.header, self.models.download_bar, self._stack, spacing=0)
        self._shell = frame("", row(self.nav_bar, pages, spacing=0))
        self._screens = QStackedWidget()
        self._screens.addWidget(self._shell)
        self.setCentralWidget(frame("", column(self.banner, self._screens, spacing=0)))
        self.setWindowTitle("Greenroom")
        self.setWindowIcon(app_icon())
        self.setMinimumSize(900, 500)
        self.resize((self.screen().availableSize() * 0.94).boundedTo(QSize(1360, 860)))
        self.restoreGeometry(QByteArray.fromBase64(store.get("window", "").encode()))  # Qt keeps it on a screen

        self._connect()
        self.banner.tell(store.problem)
        self.show_page("wizard" if state.needs_setup else "chat")

    def begin(self) -> None:
        """Start the work that can wait until the window is up."""
        if self.wizard:
            self.launcher.probe()
        else:
            self.launcher.begin()

    def show_page(self, name: str) -> None:
        if self.wizard:
            return
        if name == "wizard":
            self.wizard = Wizard(self.state.begin_setup())
            self.wizard.setup.finished.connect(self._leave_wizard)
            self._screens.setCurrentIndex(self._screens.addWidget(self.wizard))
            self.wizard.setFocus()
            return
        self.current = name
        self._stack.setCurrentWidget(self._pages[name])
        self.nav_bar.show_current(name)
        self._update_side_panel()
        (self.chat if name == "chat" else self._pages[name]).setFocus()

    def come_forward(self) -> None:
        self.setWindowState(self.windowState() & ~Qt.WindowState.WindowMinimized)
        self.show()
        self.raise_()
        self.activateWindow()

    def focusNextPrevChild(self, forwards: bool) -> bool:
        return move_focus(self, forwards)

    def closeEvent(self, event: QCloseEvent) -> None:
        self.store.set("window", self.saveGeometry().toBase64().toStdString())
        self.state.chat.autosave()
        titles, reason = self.state.chat.chats.finish()
        if titles and not self._may_lose_chats:
            event.ignore()
            self.chat.chat_actions.ask_to_lose(titles, reason, self._close_anyway)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._update_side_panel()

    def _connect(self) -> None:
        self.nav_bar.chosen.connect(self.show_page)
        self.launcher.page_requested.connect(self.show_page)
        self.launcher.setting_requested.connect(self._show_setting)
        self.launcher.changed.connect(self._remind_of_runtime)
        self.store.failed.connect(self.banner.tell)
        self.launcher.notified.connect(self.banner.tell)
        self.launcher.access.moved.connect(self.banner.tell)
        self.header.live_figures.setChecked(self.store.get("strip", True))
        self.header.live_figures.toggled.connect(lambda shown: self.store.set("strip", shown))
        self.header.live_figures.toggled.connect(self._update_side_panel)
        for number, name in enumerate(self._pages, 1):
            QShortcut(QKeySequence(f"Ctrl+{number}"), self).activated.connect(lambda name=name: self.show_page(name))
        QShortcut(QKeySequence("Ctrl+M"), self.header.live_figures).activated.connect(self.header.live_figures.toggle)
        QShortcut(QKeySequence("Ctrl+Q"), self).activated.connect(self.close)

    def _close_anyway(self) -> None:
        self._may_lose_chats = True
        QTimer.singleShot(0, self, self.close)  # once the question has gone

    def _show_setting(self, name: str) -> None:
        self.show_page("settings")
        self.settings.show_setting(name)

    def _remind_of_runtime(self) -> None:
        if not self._reminded and lacks_runtime(self.launcher.hardware):
            self._reminded = True
            if not self.wizard:  # which offers it by itself
                self.banner.tell(REMINDER)

    def _update_side_panel(self) -> None:
        possible = self.current == "chat" and self.width() >= ROOM_FOR_SIDE_PANEL
        self.header.live_figures.setVisible(possible)
        self.side_panel.setVisible(possible and self.header.live_figures.isChecked())

    def _leave_wizard(self) -> None:
        wizard, self.wizard = self.wizard, None
        if wizard is None:
            return
        self._screens.removeWidget(wizard)
        wizard.deleteLater()
        self.show_page("chat")
