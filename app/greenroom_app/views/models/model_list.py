"""The models as cards in groups. The wizard gives each card a radio button, and the Models page its own buttons."""

from collections.abc import Callable

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QFrame, QWidget

from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.models.listing import Group, Listing, ModelScan
from greenroom_app.views.common.widgets import (
    action_button,
    busy_bar,
    column,
    discard,
    frame,
    label,
    pill,
    row,
    section,
)
from greenroom_app.views.models import descriptions

VERDICT_TONES = {"fits": "good", "tight": "warning", "too big": "danger"}
WIDEST_TITLE = 330


def _is_own_refused(listing: Listing) -> bool:
    """A file that the user has named stays in sight, with the reason why it cannot be used."""
    return listing.added == listing.choice and not listing.usable


class ModelCard(QFrame):
    clicked = Signal()

    def __init__(self, listing: Listing) -> None:
        super().__init__()
        self.listing = listing
        self.setProperty("role", "model")
        title = label(role="title")
        title.ensurePolished()
        title.setText(title.fontMetrics().elidedText(listing.choice.title, Qt.TextElideMode.ElideMiddle, WIDEST_TITLE))
        marks = [] if listing.supported else [pill("Not supported", "danger")]
        if listing.verdict:
            marks.append(pill(listing.verdict.capitalize(), VERDICT_TONES[listing.verdict] * listing.supported))
        if listing.choice.is_starter:
            marks.append(pill("Small model"))
        if listing.vision or (listing.projector_bytes and listing.usable and not listing.ready):
            marks.append(pill("Sees images"))
        lines = [label(text, "caption", wrap=True) for text in (descriptions.facts(listing), listing.reason) if text]
        if listing.offered_as:
            marks.insert(0, pill(descriptions.offered_as(listing), "choice"))
        self._details = row(column(*lines, spacing=3))
        self._details.setStretch(0, 1)
        text = column(row(title, *marks, None), self._details, spacing=3)
        if listing.offered_as and listing.tok_s:
            lines.insert(0, label(descriptions.performance(listing), "small", wrap=True))
            text.insertWidget(1, lines[0])
        self.parts = row(text, spacing=12, margins=(14, 10, 14, 11))
        self.parts.setStretchFactor(text, 1)
        self.setLayout(self.parts)
        self.setAccessibleName(", ".join([listing.choice.title, *(mark.text() for mark in marks)]))
        self.setAccessibleDescription(". ".join(line.text() for line in lines))

    def add_quiet_button(self, button: QWidget) -> None:
        """Below the title's line, which has no room to spare."""
        self._details.addWidget(button, alignment=Qt.AlignmentFlag.AlignBottom)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton and self.rect().contains(event.position().toPoint()):
            self.clicked.emit()


class ModelList(QFrame):
    def __init__(self, add_controls: Callable[[ModelCard], None]) -> None:
        """`add_controls` adds the controls to each new card."""
        super().__init__()
        self.cards: dict[ModelChoice, ModelCard] = {}
        self._add_controls = add_controls
        self._scan: ModelScan | None = None
        self._body: QWidget = frame("", column(busy_bar("Looking"), label("Looking for models…", "caption")))
        self._unusable = frame("", column())
        self.unfold = action_button("", "quiet")
        self.unfold.setCheckable(True)
        self.unfold.toggled.connect(self._fold)
        self.unfold.hide()
        self._layout = column(self._body, row(self.unfold, None), self._unusable)
        self.setLayout(self._layout)
        self._fold()

    def show_scan(self, scan: ModelScan | None) -> None:
        if scan is None or scan == self._scan:
            return
        self._scan = scan
        self.cards = {listing.choice: ModelCard(listing) for listing in scan.listings}
        groups: dict[Group, list[QWidget]] = {}
        for card in self.cards.values():
            self._add_controls(card)
            groups.setdefault(Group.LOCAL if _is_own_refused(card.listing) else card.listing.group, []).append(card)
        groups[Group.BEST].append(frame("", row(label(scan.rule, "caption", wrap=True), margins=(2, 0, 2, 0))))
        unusable = groups.pop(Group.UNUSABLE, [])
        sections = [section(group.value, column(*groups[group])) for group in Group if group in groups]
        discard(self._body)
        discard(self._unusable)
        self._body, self._unusable = frame("", column(*sections, spacing=16)), frame("", column(*unusable))
        self._layout.insertWidget(0, self._body)
        self._layout.addWidget(self._unusable)
        self._body.show()
        self.unfold.setVisible(bool(unusable))
        self._fold()

    def _fold(self) -> None:
        shown = self.unfold.isChecked()
        self._unusable.setVisible(shown)
        count = len(self._unusable.findChildren(ModelCard))
        self.unfold.setText(f"{'▾' if shown else '▸'}  {count} more that cannot be run here")
