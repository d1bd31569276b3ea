"""Selectable text that is exactly as tall as its content: prose, tables and the user's own words."""

from math import ceil

from PySide6.QtCore import QEvent, QSize, Qt, QUrl
from PySide6.QtGui import QCursor, QDesktopServices, QKeyEvent, QTextCursor
from PySide6.QtWidgets import QSizePolicy, QTextBrowser, QToolTip

from greenroom_app.markdown.blocks import Prose, Table
from greenroom_app.markdown.parser import is_web_link
from greenroom_app.markdown.to_html import Renderer
from greenroom_app.views.common.theme import colours
from greenroom_app.views.common.widgets import plain_tooltip

SCROLL_BAR_ROOM = 12
PROSE_STYLE = """
p, li {{ line-height: 128%; }}
p, ul, ol, pre {{ margin-top: 0; margin-bottom: 10px; }}
li {{ margin-bottom: 3px; }}
.item {{ margin-left: 28px; }}
h1, h2, h3, h4, h5, h6 {{ margin-top: 10px; margin-bottom: 8px; font-weight: 600; }}
h1 {{ font-size: x-large; }}
h2, h3 {{ font-size: large; }}
h4, h5, h6 {{ font-size: medium; }}
strong, th {{ font-weight: 600; }}
a {{ color: {0.accent}; }}
blockquote {{ color: {0.muted}; margin-left: 16px; }}
code {{
    font-family: 'Cascadia Mono', Consolas, Menlo, 'DejaVu Sans Mono', monospace;
    font-size: 13px; background-color: {0.sunken};
}}
pre {{ white-space: pre-wrap; background-color: {0.sunken}; }}
hr {{ background-color: {0.line}; }}
table {{ border-collapse: collapse; }}
td, th {{ padding: 7px 10px; border-bottom: 1px solid {0.line}; }}
th {{ background-color: {0.sunken}; }}
"""
SCROLL_KEYS = (Qt.Key.Key_PageUp, Qt.Key.Key_PageDown)


class FittedText(QTextBrowser):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setOpenLinks(False)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        self.setTextInteractionFlags(self.textInteractionFlags() | Qt.TextInteractionFlag.TextSelectableByKeyboard)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMinimumWidth(1)
        self.document().setDocumentMargin(0)
        self.document().setIndentWidth(28)
        self.document().setUndoRedoEnabled(False)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self.horizontalScrollBar().rangeChanged.connect(self._fit)

    def loadResource(self, kind: int, name: QUrl | str) -> None:
        """Nothing in a message may read a file."""

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in SCROLL_KEYS:
            event.ignore()  # for the transcript
        else:
            super().keyPressEvent(event)

    def _fit(self) -> None:
        bar = self.horizontalScrollBar()
        self.setFixedHeight(ceil(self.document().size().height()) + (SCROLL_BAR_ROOM if bar.maximum() else 0))


class PlainText(FittedText):
    """Asks to be no wider than its longest line."""

    def __init__(self, name: str, text: str) -> None:
        super().__init__(name)
        self.setPlainText(text)
        self.ensurePolished()
        self._width = max(self.fontMetrics().horizontalAdvance(line[:300].expandtabs(24)) for line in text.split("\n"))

    def sizeHint(self) -> QSize:
        return QSize(self._width + 4, self.height())


class ProseView(FittedText):
    def __init__(self, name: str, renderer: Renderer) -> None:
        self.block: Prose | Table = Prose("")
        self._html = ""
        self._colours = colours()
        super().__init__(name)
        self._renderer = renderer
        self.document().setDefaultStyleSheet(PROSE_STYLE.format(self._colours))
        self.anchorClicked.connect(self._open)
        self.highlighted.connect(self._preview)

    def show_block(self, block: Prose | Table) -> None:
        self.block, self._html = block, self._renderer.html(block)
        self._draw()

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and self._colours is not colours():
            self._colours = colours()
            self.document().setDefaultStyleSheet(PROSE_STYLE.format(self._colours))
            self._draw()

    def _draw(self) -> None:
        """Keeps what the reader has selected."""
        anchor, position = self.textCursor().anchor(), self.textCursor().position()
        self.setHtml(self._html)
        if anchor != position and max(anchor, position) < self.document().characterCount():
            cursor = self.textCursor()
            cursor.setPosition(anchor)
            cursor.setPosition(position, QTextCursor.MoveMode.KeepAnchor)
            self.setTextCursor(cursor)

    def _open(self, url: QUrl) -> None:
        if is_web_link(url.toString()):
            QDesktopServices.openUrl(url)

    def _preview(self, url: QUrl) -> None:
        QToolTip.showText(QCursor.pos(), "" if url.isEmpty() else plain_tooltip(url.toDisplayString()), self)
