"""A block of code, filled and coloured a step at a time."""

import re
from functools import partial
from typing import Any

from pygments.lexer import Lexer
from PySide6.QtCore import QEvent, Signal
from PySide6.QtGui import QColor, QTextCharFormat, QTextCursor, QTextLayout
from PySide6.QtWidgets import QFrame, QTextBrowser

from greenroom_app.background import run_in_background
from greenroom_app.markdown.blocks import Code
from greenroom_app.markdown.highlight import Highlighter, Line, find_lexer
from greenroom_app.views.chat.text_views import FittedText
from greenroom_app.views.common.theme import DARK, colours
from greenroom_app.views.common.widgets import column, copy_button, label, row

STEP_CHARS = 2000
WIDEST_LINE = 1000  # characters; a longer line is broken on screen, since Qt lays a line out as a whole


class CodeView(QFrame):
    woke = Signal()  # it has become `pending` by itself

    def __init__(self, lexers: dict[str, Lexer | None]) -> None:
        """`lexers` is shared, and remembers those that have been looked up."""
        self._colours = colours()
        self.highlighter: Highlighter | None = None
        super().__init__()
        self.block = Code("", "")
        self._lexers = lexers
        self._looking = False  # for a lexer
        self._shown = ""  # the document's text
        self._taken = ""  # the start of the block's text that it stands for
        self.setProperty("role", "code")
        self._language = label(role="caption")
        self.text = FittedText("Code")
        self.text.setProperty("role", "source")
        self.text.setLineWrapMode(QTextBrowser.LineWrapMode.NoWrap)
        self.text.setTabStopDistance(32)
        copy = copy_button("Copy the code", lambda: self.block.text, quiet=True)
        self.setLayout(column(row(self._language, None, copy), self.text, spacing=4, margins=(14, 8, 8, 12)))

    @property
    def pending(self) -> bool:
        return len(self._taken) < len(self.block.text) or bool(self.highlighter and self.highlighter.pending)

    def show_block(self, block: Code) -> None:
        previous, self.block = self.block, block
        if not block.text.startswith(self._taken):
            self._take_back()
        self._language.setText(block.info)
        if block.language != previous.language:
            self.highlighter = None
        self._follow()

    def step(self) -> None:
        if piece := self.block.text[len(self._taken) : len(self._taken) + STEP_CHARS]:
            self._append(piece)
            self._follow()
        if self.highlighter and self.highlighter.pending:
            self._paint(self.highlighter.advance())

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and self._colours is not colours():
            self._colours = colours()
            if self.highlighter:
                self.highlighter.restart()
                self.woke.emit()

    def _append(self, piece: str) -> None:
        self._taken += piece
        last_line = self._shown[self._shown.rfind("\n") + 1 :]
        piece = re.sub("[\u2029\ufdd0\ufdd1]", "\ufffd", piece)  # Qt would start a line at these
        piece = re.sub(f"(.{{{WIDEST_LINE}}})(?=.)", "\\1\n", last_line + piece)[len(last_line) :]
        self._shown += piece
        cursor = QTextCursor(self.text.document())
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.insertText(piece)

    def _take_back(self) -> None:
        """The last line has turned out to be the closing fence."""
        line = self._taken.rpartition("\n")[2]
        kept = len(self._taken) - len(line) - 1
        cursor = QTextCursor(self.text.document().lastBlock())
        if kept > 0 and len(line) <= WIDEST_LINE and self.block.text.startswith(self._taken[:kept]):
            cursor.movePosition(QTextCursor.MoveOperation.PreviousCharacter)
            self._taken, self._shown = self._taken[:kept], self._shown[: -len(line) - 1]
        else:
            cursor.movePosition(QTextCursor.MoveOperation.Start)
            self._taken = self._shown = ""
            self.highlighter = None
        cursor.movePosition(QTextCursor.MoveOperation.End, QTextCursor.MoveMode.KeepAnchor)
        cursor.removeSelectedText()

    def _follow(self) -> None:
        language = self.block.language
        if self.highlighter is None and language and self._shown:  # once there is code, the language is whole
            if language not in self._lexers:
                if not self._looking:
                    self._looking = True
                    run_in_background(self, partial(find_lexer, language), partial(self._take_lexer, language))
            elif lexer := self._lexers[language]:
                self.highlighter = Highlighter(lexer)
        if self.highlighter and len(self._taken) == len(self.block.text):
            self.highlighter.follow(self._shown, self.block.closed)

    def _take_lexer(self, language: str, lexer: Lexer | None) -> None:
        self._lexers[language], self._looking = lexer, False
        self._follow()
        self.woke.emit()

    def _paint(self, lines: list[Line]) -> None:
        document = self.text.document()
        lines = [line for line in lines if line[0] < document.blockCount()]
        if not lines:
            return
        first = block = document.findBlockByNumber(lines[0][0])
        styles: dict[str, QTextCharFormat] = {}
        for number, spans in lines:
            block = document.findBlockByNumber(number)
            ranges = []
            for start, length, shades in spans:
                if (colour := shades[self._colours is DARK]) not in styles:
                    styles[colour] = QTextCharFormat()
                    styles[colour].setForeground(QColor(colour))
                span: Any = QTextLayout.FormatRange()  # the stubs lack its fields
                span.start, span.length, span.format = start, length, styles[colour]
                ranges.append(span)
            block.layout().setFormats(ranges)
        document.markContentsDirty(first.position(), block.position() + block.length() - first.position())
