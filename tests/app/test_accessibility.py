"""The whole window can be used with the keyboard and with a screen reader."""

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QAccessible, QColor
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractSpinBox,
    QApplication,
    QComboBox,
    QHeaderView,
    QLineEdit,
    QProgressBar,
    QScrollBar,
    QTabBar,
    QWidget,
)

from greenroom.settings import SPECS
from greenroom_app.state.app_state import AppState
from greenroom_app.state.engine.model_choice import DEMO_CHOICE
from greenroom_app.state.settings.purposes import GROUP_TITLES, PURPOSES
from greenroom_app.state.setup.flow import Step
from greenroom_app.views.chat.notices import Offer
from greenroom_app.views.common.theme import DARK, LIGHT
from greenroom_app.views.window.main_window import MainWindow

CONTROLS = (QAbstractButton, QAbstractSpinBox, QComboBox, QLineEdit, QTabBar)
WHOLES = (QAbstractSpinBox, QComboBox, QLineEdit, QTabBar, QHeaderView)  # Qt builds these of nameless parts


def is_part(widget):
    while widget := widget.parentWidget():
        if isinstance(widget, WHOLES):
            return True
    return False


def interactive(root):
    """Hidden ones too."""
    return [
        each
        for each in root.findChildren(QWidget)
        if (isinstance(each, (*CONTROLS, QProgressBar)) or each.focusPolicy() & Qt.FocusPolicy.TabFocus)
        and not (each.focusProxy() or is_part(each) or isinstance(each, QScrollBar | QHeaderView))
        and each.metaObject().className() != "QTableCornerButton"
    ]


def nameless(root):
    def name(widget):
        if isinstance(widget, QComboBox):  # on Linux, Qt gives its current text as its name
            return widget.accessibleName()
        return QAccessible.queryAccessibleInterface(widget).text(QAccessible.Text.Name)

    return [each for each in interactive(root) if not any(map(str.isalpha, name(each)))]


def test_every_interactive_widget_has_a_name_and_can_be_reached_with_tab(open_window):
    user = open_window("demo", "--device", "cpu")
    user.window.begin()
    user.wait_until_ready()
    user.qtbot.keyClicks(user.window.chat.composer.editor, "Hello\r")
    user.wait(lambda: user.launcher.history.stats["recent_requests"])
    user.window.activateWindow()
    user.wait(user.window.isActiveWindow)
    library = user.window.models.library
    assert library.last_scan is None and nameless(user.window) == []
    user.go("Models")
    user.wait(lambda: library.last_scan)  # which brings the models' cards
    for page, tab in [("Chat", None), ("Models", None), ("Monitor", None)] + [
        ("Settings", tab) for tab in ("Engine", "API", "App", "Tools", "Log")
    ]:
        user.go(page, tab)
        QApplication.processEvents()
        controls = {each for each in interactive(user.window) if isinstance(each, CONTROLS)}
        unreached = {each for each in controls if each.isVisible() and each.isEnabled()}
        for _ in range(2 * len(unreached) + 30):
            user.qtbot.keyClick(QApplication.focusWidget(), Qt.Key.Key_Tab)
            unreached.discard(QApplication.focusWidget())
        assert not unreached, (page, tab, QApplication.focusWidget())
    assert len(interactive(user.window)) > 60
    assert nameless(user.window) == []

    user.go("Settings", "App")
    user.press("Run the set-up again", user.settings)
    assert user.window.wizard.isVisible() and not user.window.nav_bar.isVisible()
    wizard = user.window.wizard
    for step in Step:  # its buttons get their words when their step is reached
        wizard.setup.step = step
        wizard.setup.changed.emit()
        QApplication.processEvents()
        assert [each for each in nameless(wizard) if each.isVisible()] == [], step


def test_the_keys_change_the_page_and_hide_the_side_panel(open_window):
    user = open_window("demo")
    window = user.window
    window.activateWindow()
    user.wait(window.isActiveWindow)
    for key, page in zip("4321", (window.settings, window.monitor, window.models, window.chat), strict=True):
        user.qtbot.keyClick(window, key, Qt.KeyboardModifier.ControlModifier)
        assert page.isVisible() and page.isAncestorOf(QApplication.focusWidget())
    assert window.side_panel.isVisible()
    user.qtbot.keyClick(window, "m", Qt.KeyboardModifier.ControlModifier)
    assert not window.side_panel.isVisible()
    assert user.launcher.store.get("strip") is False


def test_a_setting_that_another_page_asks_for_comes_into_view_and_the_size_is_remembered(open_window):
    user = open_window("demo")
    user.go("Settings", "Log")
    user.go("Chat")
    user.window.resize(900, 520)
    user.window.chat.notice.accepted.emit(Offer.MORE_CONTEXT)
    editor = user.settings.engine.rows["max_context"].editor
    user.wait(lambda: editor.visibleRegion().boundingRect() == editor.rect())
    assert user.window.focusWidget() is editor

    user.window.close()
    user.state.close()
    state = AppState(DEMO_CHOICE, [])
    state.setParent(again := MainWindow(state))
    user.qtbot.addWidget(again)
    assert again.height() == 520


def luminance(colour):
    linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in QColor(colour).getRgbF()]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("colours", [LIGHT, DARK], ids=["light", "dark"])
def test_text_has_the_contrast_that_wcag_aa_asks_for(colours):
    inks, grounds = ("text", "muted", "accent", "warning", "danger"), ("page", "panel", "raised", "sunken")
    pairs = [(ink, ground) for ink in inks for ground in grounds]
    for pair in (*pairs, ("on_accent", "accent"), ("accent", "accent_wash"), ("text", "warning_wash")):
        dark, light = sorted(luminance(getattr(colours, name)) for name in pair)
        assert (light + 0.05) / (dark + 0.05) >= 4.5, pair


def test_every_setting_says_what_it_does_for_a_user():
    assert set(PURPOSES) == {spec.name for spec in SPECS} and set(GROUP_TITLES) == {spec.group for spec in SPECS}
