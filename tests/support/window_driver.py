"""Working the window's frame, its Monitor and its Settings, and calling its engine as another program would."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, Request, build_opener

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QAbstractButton, QLabel, QTextBrowser

from greenroom_app.state.app_state import AppState
from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.engine.supervisor import Phase
from greenroom_app.views.window.main_window import MainWindow

PATIENCE_MS = 120_000


def shown(widget):
    return "\n".join(each.text() for each in widget.findChildren(QLabel) if each.isVisible() and each.text())


def visible_text(widget):
    """Its labels, and the messages of a chat."""
    texts = [each.toPlainText() for each in widget.findChildren(QTextBrowser) if each.isVisible()]
    return "\n".join(filter(None, [shown(widget), *texts]))


def call(url, key, body=None):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with build_opener(ProxyHandler({})).open(Request(url, body and json.dumps(body).encode(), headers)) as answer:
        return json.load(answer)


class WindowDriver:
    def __init__(self, qtbot, theme, model, flags):
        self.qtbot = qtbot
        self.state = AppState(model and ModelChoice(model), flags)
        with theme.lifted():
            self.window = MainWindow(self.state)
        self.state.setParent(self.window)  # so that its timers end with the test
        self.launcher, self.engine, self.settings = (
            self.window.launcher,
            self.state.launcher.engine,
            self.window.settings,
        )
        qtbot.addWidget(self.window)
        self.window.resize(1280, 720)
        self.window.show()

    @property
    def status(self):
        return self.window.header.status.text()

    def start(self):
        """The engine alone, without the probe."""
        self.launcher.restart()
        self.wait_until_ready()
        return self

    def wait(self, condition):
        self.qtbot.waitUntil(lambda: bool(condition()), timeout=PATIENCE_MS)

    def wait_until_ready(self):
        self.wait(lambda: self.engine.phase in (Phase.READY, Phase.FAILED))
        assert self.engine.failure is None

    def buttons(self, name, within=None):
        buttons = (within or self.window).findChildren(QAbstractButton)
        return [each for each in buttons if name in (each.text(), each.accessibleName()) and each.isVisible()]

    def press(self, name, within=None):
        # A click would miss a button that has only just been made, and has not been given any room yet.
        self.wait(lambda: not any(each.rect().isEmpty() for each in self.buttons(name, within)))
        (button,) = self.buttons(name, within)
        assert button.isEnabled()
        self.qtbot.mouseClick(button, Qt.MouseButton.LeftButton)

    def go(self, page, tab=None):
        self.press(page, self.window.nav_bar)
        if tab:
            tabs = self.settings.tabs
            tabs.setCurrentIndex([tabs.tabText(at) for at in range(tabs.count())].index(tab))

    def fill(self, box, text):
        box.selectAll()
        self.qtbot.keyClick(box, Qt.Key.Key_Delete)
        self.qtbot.keyClicks(box, text)
        self.qtbot.keyClick(box, Qt.Key.Key_Return)

    def get(self, path):
        return call(self.engine.api.address + path, self.engine.api.key)

    def request(self, prompt):
        """One chat completion from outside the window, which goes on handling its events meanwhile."""
        api, body = self.engine.api, {"messages": [{"role": "user", "content": prompt}]}
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(call, api.address + "/v1/chat/completions", api.key, body)
            self.wait(answer.done)
        return answer.result()["choices"][0]["message"]["content"]
