"""The column of buttons that leads to each page."""

from collections.abc import Sequence

from PySide6.QtCore import QEvent, QSize, Qt, Signal
from PySide6.QtGui import QColor, QIcon, QPainter
from PySide6.QtWidgets import QFrame, QToolButton

from greenroom_app.views.common.theme import RESOURCES, colours
from greenroom_app.views.common.widgets import column, logo, row

WIDTH = 76
ICON = QSize(22, 22)


class NavBar(QFrame):
    chosen = Signal(str)

    def __init__(self, names: Sequence[str]) -> None:
        self.buttons: dict[str, QToolButton] = {}
        super().__init__()
        self.setProperty("role", "navbar")
        self.setAccessibleName("Pages")
        self.setFixedWidth(WIDTH)
        for number, name in enumerate(names, 1):
            each = self.buttons[name] = QToolButton()
            each.setText(name.title())
            each.setProperty("role", "nav")
            each.setToolTip(f"{name.title()} (Ctrl+{number})")
            each.setCheckable(True)
            each.setIconSize(ICON)
            each.setFixedSize(WIDTH - 13, 56)
            each.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextUnderIcon)
            each.setCursor(Qt.CursorShape.PointingHandCursor)
            each.clicked.connect(lambda *, name=name: self.chosen.emit(name))
        brand = row(None, logo(32), None, margins=(0, 0, 0, 16))
        self.setLayout(column(brand, *self.buttons.values(), None, spacing=4, margins=(6, 12, 6, 12)))
        self._colour()

    def show_current(self, current: str) -> None:
        for name, each in self.buttons.items():
            each.setChecked(name == current)

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.StyleChange:
            self._colour()

    def _colour(self) -> None:
        for name, each in self.buttons.items():
            shape, icon = QIcon(str(RESOURCES / "icons" / f"{name}.svg")), QIcon()
            for state, colour in ((QIcon.State.Off, colours().muted), (QIcon.State.On, colours().accent)):
                for scale in (1, 2, 3):
                    pixmap = shape.pixmap(ICON, scale)
                    with QPainter(pixmap) as painter:
                        painter.setCompositionMode(QPainter.CompositionMode.CompositionMode_SourceIn)
                        painter.fillRect(pixmap.rect(), QColor(colour))
                    icon.addPixmap(pixmap, QIcon.Mode.Normal, state)
            each.setIcon(icon)
