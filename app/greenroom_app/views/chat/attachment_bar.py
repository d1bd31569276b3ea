"""The files that wait to go with the next message."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QFrame, QGridLayout, QMenu, QPushButton

from greenroom.text_encoding import ENCODINGS
from greenroom_app.background import run_in_background
from greenroom_app.state.chat.attachments import TextFile, read_text_files, within_limits
from greenroom_app.state.chat.conversation import estimate_tokens
from greenroom_app.views.common.widgets import (
    button,
    column,
    discard,
    frame,
    label,
    plain_tooltip,
    quiet_button,
    row,
    set_tone,
)

NAME_CHARS = 26
COLUMNS = 2


class AttachmentBar(QFrame):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.files: list[TextFile] = []
        self.tokens = 0  # an estimate
        self.loading = 0  # calls of `attach` that have not finished
        self.chips: list[QPushButton] = []
        self.refusals = label(role="caption", wrap=True)
        set_tone(self.refusals, "danger")
        self.guesses = label(role="caption", wrap=True)
        self._cells: list[QFrame] = []
        self._grid = QGridLayout()
        self._grid.setSpacing(6)
        self._grid.setColumnStretch(COLUMNS, 1)
        self.setLayout(column(self._grid, self.guesses, self.refusals, spacing=6, margins=(4, 2, 4, 0)))
        self.show_files([])

    def attach(self, paths: Sequence[Path]) -> None:
        self.loading += 1
        self.changed.emit()
        run_in_background(self, partial(read_text_files, paths), self._take)

    def show_files(self, files: Sequence[TextFile], refusals: Sequence[str] = ()) -> None:
        self.files = list(files)
        self.tokens = estimate_tokens(file.attachment.text for file in files)
        for cell in self._cells:
            self._grid.removeWidget(cell)
            discard(cell)
        self.chips = [self._chip(file) for file in files]
        self._cells = [self._cell(file, chip) for file, chip in zip(files, self.chips, strict=True)]
        for at, cell in enumerate(self._cells):
            self._grid.addWidget(cell, *divmod(at, COLUMNS))
        guesses = [
            f"{file.attachment.name} was read as {ENCODINGS[file.encoding]}. Click it to check or change that."
            for file in files
            if file.guessed
        ]
        for remark, lines in ((self.guesses, guesses), (self.refusals, refusals)):
            remark.setText("\n".join(lines))
            remark.setVisible(bool(lines))
        self.setVisible(bool(files or refusals))
        self.changed.emit()

    def add(self, results: Sequence[TextFile | str]) -> None:
        self.show_files(*within_limits(self.files, results))

    def _take(self, results: list[TextFile | str]) -> None:
        self.loading -= 1
        self.add(results)

    def _chip(self, file: TextFile) -> QPushButton:
        name = file.attachment.name
        chip = button((name if len(name) <= NAME_CHARS else f"{name[:14]}…{name[-11:]}").replace("&", "&&"), "chip")
        chip.setAccessibleName(f"Attached file {name}: choose its encoding")
        chip.setToolTip(plain_tooltip(f"{name}: about {estimate_tokens([file.attachment.text]):,} tokens"))
        menu = QMenu(chip)
        menu.aboutToShow.connect(partial(self._fill_menu, menu, file))
        chip.setMenu(menu)
        return chip

    def _cell(self, file: TextFile, chip: QPushButton) -> QFrame:
        remove = quiet_button("×", "Remove this file")  # noqa: RUF001
        remove.setAccessibleName(f"Remove {file.attachment.name}")
        remove.clicked.connect(lambda: self.show_files([each for each in self.files if each is not file]))
        return frame("chip", row(chip, None, remove, spacing=0, margins=(2, 2, 2, 2)))

    def _fill_menu(self, menu: QMenu, file: TextFile) -> None:
        """Each encoding with how it reads a line that tells them apart."""
        menu.clear()
        wide = file.encoding.startswith(("utf-16", "utf-32"))
        line = file.data if wide else next((each for each in file.data.splitlines() if not each.isascii()), file.data)
        start = 0 if wide else max(len(line) - len(line.lstrip(bytes(range(128)))) - 12, 0)
        for encoding, title in ENCODINGS.items():
            words = line[start : start + 160].decode(encoding, errors="replace").split()
            sample = "".join(each for each in " ".join(words)[:32] if each.isprintable()).replace("&", "&&")
            action = menu.addAction(f"{title}\t{sample}", partial(self._read_as, file, encoding))
            action.setCheckable(True)
            action.setChecked(encoding == file.encoding)

    def _read_as(self, file: TextFile, encoding: str) -> None:
        again = TextFile.decode(file.attachment.name, file.data, encoding)
        self.show_files([again if each is file else each for each in self.files])
