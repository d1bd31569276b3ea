"""The order in which Tab visits the controls.

Qt's own is the order of making, which goes wrong as soon as a page makes a control late, or has a focus proxy.
"""

from collections.abc import Iterator

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLayout, QScrollArea, QWidget


def move_focus(window: QWidget, forwards: bool) -> bool:
    """Give the focus to the next control in reading order. False if there is none."""
    order = list(_in_reading_order(window))[:: 1 if forwards else -1]
    focused = window.focusWidget()
    after = order.index(focused) + 1 if focused in order else 0
    for each in order[after:] + order[:after]:
        if each.focusPolicy() & Qt.FocusPolicy.TabFocus and each.isEnabled() and not each.focusProxy():
            each.setFocus(Qt.FocusReason.TabFocusReason if forwards else Qt.FocusReason.BacktabFocusReason)
            reveal(each)
            return True
    return False


def reveal(widget: QWidget) -> None:
    """Scroll until `widget` is in view."""
    area = widget.parentWidget()
    while area:
        if isinstance(area, QScrollArea):
            return area.ensureWidgetVisible(widget)
        area = area.parentWidget()


def _in_reading_order(widget: QWidget) -> Iterator[QWidget]:
    yield widget
    others = (child for child in widget.children() if isinstance(child, QWidget))  # viewports, overlays
    for child in dict.fromkeys([*_laid_out(widget.layout()), *others]):
        if child.isVisible() and not child.isWindow():
            yield from _in_reading_order(child)


def _laid_out(layout: QLayout | None) -> Iterator[QWidget]:
    if layout is None:
        return
    for item in filter(None, map(layout.itemAt, range(layout.count()))):
        if widget := item.widget():
            yield widget
        else:
            yield from _laid_out(item.layout())
