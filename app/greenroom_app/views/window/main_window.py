"""The window: the wizard, or the navigation bar and its pages."""

from PySide6.QtCore import QByteArray, QSize, Qt, QTimer, Signal
from PySide6.QtGui import QCloseEvent, QGuiApplication, QKeySequence, QResizeEvent, QShortcut
from PySide6.QtWidgets import QMainWindow, QMessageBox, QStackedWidget, QSystemTrayIcon, QWidget

from greenroom_app.state.app_state import AppState
from greenroom_app.state.engine.api_client import Json
from greenroom_app.state.settings.labels import without_flags
from greenroom_app.state.setup.runtime_download import REMINDER, lacks_runtime
from greenroom_app.views.chat.page import ChatPage
from greenroom_app.views.common.dialogs import open_dialog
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
from greenroom_app.views.window.tray import Tray
from greenroom_app.views.wizard.wizard import Wizard

ROOM_FOR_SIDE_PANEL = 1150  # the narrowest window in which the side panel leaves the chat a useful width
STAYS_RUNNING = (
    "Greenroom can keep running in the tray, so that other programs can still use the model through its API.\n\n"
    "The tray icon opens the window, frees the memory or quits. Your choice is kept, and Settings can change it."
)


class MainWindow(QMainWindow):
    finished = Signal()  # the user has quit, and did not merely close the window

    def __init__(self, state: AppState) -> None:
        super().__init__()
        self.state = state
        self.store, self.launcher = store, launcher = state.store, state.launcher
        self.wizard: Wizard | None = None
        self.current = "chat"
        self._reminded = False
        self._fallbacks_told: set[str] = set()
        self._may_lose_chats = False

        self.chat = ChatPage(launcher, state.chat, store)
        self.side_panel = SidePanel(launcher)
        self.models = ModelsPage(launcher, state.models)
        self.monitor = MonitorPage(launcher)
        self.settings = SettingsPage(launcher, state.pending_settings, state.chat)
        self._pages: dict[str, QWidget] = {
            "chat": frame("", row(self.chat, self.side_panel, spacing=0)),
            "models": self.models,
            "monitor": self.monitor,
            "settings": self.settings,
        }
        self.nav_bar = NavBar(list(self._pages))
        self.header = Header(launcher, state.models)
        self.tray = Tray(launcher, self)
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
        self.setMinimumSize(900, 460)  # what 1080p at 200% leaves between a title bar and a taskbar
        self.resize((self.screen().availableSize() * 0.94).boundedTo(QSize(1360, 860)))
        self.restoreGeometry(QByteArray.fromBase64(store.get("window", "").encode()))  # Qt keeps it on a screen

        self._connect()
        self.banner.tell(store.problem)
        self.show_page("wizard" if state.needs_setup else "chat")

    def begin(self) -> None:
        """Start the work that can wait until the window is up."""
        self.tray.show()
        self.state.chat.toolbox.begin()
        if self.wizard:
            self.launcher.probe()
        else:
            self.launcher.begin(self.state.loads_at_once)

    def show_page(self, name: str) -> None:
        if self.wizard:
            return
        if name == "wizard":
            self.wizard = Wizard(self.state.begin_setup())
            self.wizard.setup.finished.connect(self._leave_wizard)
            self._screens.setCurrentIndex(self._screens.addWidget(self.wizard))
            self.wizard.setFocus()
            return
        if name == "tools":
            name = "settings"
            self.settings.show_tools()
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

    def quit(self) -> bool:
        """False if a chat is not saved, and the user is being asked about that."""
        self._save()
        titles, reason = self.state.chat.chats.finish()
        if titles and not self._may_lose_chats:
            self.come_forward()
            self.chat.chat_actions.ask_to_lose(titles, reason, self._close_anyway)
            return False
        self.hide()
        self.tray.hide()
        self.finished.emit()
        return True

    def closeEvent(self, event: QCloseEvent) -> None:
        application = QGuiApplication.instance()
        logging_out = isinstance(application, QGuiApplication) and application.isSavingSession()
        keep_running = self.store.get("keep_running")  # None until the user has been told
        if keep_running is False or logging_out or not QSystemTrayIcon.isSystemTrayAvailable():
            event.setAccepted(self.quit())
        elif keep_running:
            self._save()
        else:
            event.ignore()
            self._ask_to_keep_running()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._update_side_panel()

    def _connect(self) -> None:
        self.nav_bar.chosen.connect(self.show_page)
        self.launcher.page_requested.connect(self.show_page)
        self.launcher.setting_requested.connect(self._show_setting)
        self.launcher.changed.connect(self._remind_of_runtime)
        self.launcher.engine.measured.connect(self._tell_of_fallbacks)
        self.store.failed.connect(self.banner.tell)
        self.launcher.notified.connect(self.banner.tell)
        self.launcher.access.moved.connect(self.banner.tell)
        self.header.live_figures.setChecked(self.store.get("strip", True))
        self.header.live_figures.toggled.connect(lambda shown: self.store.set("strip", shown))
        self.header.live_figures.toggled.connect(self._update_side_panel)
        for number, name in enumerate(self._pages, 1):
            QShortcut(QKeySequence(f"Ctrl+{number}"), self).activated.connect(lambda name=name: self.show_page(name))
        QShortcut(QKeySequence("Ctrl+M"), self.header.live_figures).activated.connect(self.header.live_figures.toggle)
        QShortcut(QKeySequence("Ctrl+Q"), self).activated.connect(self.quit)
        QShortcut(QKeySequence("Ctrl+K"), self.header.model).activated.connect(self.header.model.showMenu)
        self.tray.open_requested.connect(self.come_forward)
        self.tray.new_chat_requested.connect(self._start_chat)
        self.tray.quit_requested.connect(self.quit)

    def _save(self) -> None:
        if self.isVisible():
            self.store.set("window", self.saveGeometry().toBase64().toStdString())
        self.state.chat.autosave()

    def _start_chat(self) -> None:
        self.come_forward()
        self.show_page("chat")
        self.chat.new_chat()

    def _ask_to_keep_running(self) -> None:
        def close(keep_running: bool) -> None:
            self.store.set("keep_running", keep_running)
            QTimer.singleShot(0, self, self.close)  # once the question has gone

        box = QMessageBox(self, text=STAYS_RUNNING)
        box.setWindowTitle("Keep Greenroom running?")
        box.setDefaultButton(box.addButton("Keep running", QMessageBox.ButtonRole.AcceptRole))
        box.defaultButton().clicked.connect(lambda: close(True))
        box.addButton("Quit", QMessageBox.ButtonRole.DestructiveRole).clicked.connect(lambda: close(False))
        box.addButton(QMessageBox.StandardButton.Cancel)
        open_dialog(box)

    def _close_anyway(self) -> None:
        self._may_lose_chats = True
        QTimer.singleShot(0, self, self.quit)  # once the question has gone

    def _show_setting(self, name: str) -> None:
        self.show_page("settings")
        self.settings.show_setting(name)

    def _remind_of_runtime(self) -> None:
        if not self._reminded and lacks_runtime(self.launcher.hardware):
            self._reminded = True
            if not self.wizard:  # which offers it by itself
                self.banner.tell(REMINDER)

    def _tell_of_fallbacks(self, stats: Json) -> None:
        """What the self-check has changed, once. The live figures say it too, but may be hidden."""
        for notice in stats["plan"]["notices"]:
            if notice not in self._fallbacks_told and not (self.side_panel.isVisible() or self.monitor.isVisible()):
                self.banner.tell(without_flags(notice))
            self._fallbacks_told.add(notice)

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
