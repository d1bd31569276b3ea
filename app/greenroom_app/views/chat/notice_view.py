"""A notice, either filling an empty chat or as a card above the message box."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QFrame, QPushButton

from greenroom_app.views.chat.notices import Notice, Offer
from greenroom_app.views.common.widgets import (
    busy_bar,
    button,
    centred,
    column,
    discard,
    frame,
    label,
    logo,
    row,
    set_tone,
    show_progress,
)

LONGEST_TEXT = 900


class NoticeView(QFrame):
    accepted = Signal(Offer)

    def __init__(self, large: bool) -> None:
        super().__init__()
        self.title = label(role="headline" if large else "title", wrap=True)
        self.text = label(role="muted", wrap=True)
        self.text.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.stage = label(role="caption", wrap=True)
        self.bar = busy_bar("Loading")
        self.buttons: dict[Offer, QPushButton] = {}
        self._offers = row()
        self._offer_row = frame("", row(*[None] * large, self._offers, None, spacing=0, margins=(0, 6, 0, 0)))
        self._progress = frame("", column(self.bar, self.stage, margins=(48, 10, 48, 0) if large else (0, 4, 0, 0)))
        words = column(self.title, self.text, self._progress, self._offer_row, spacing=10 if large else 4)
        if large:
            for each in (self.title, self.text, self.stage):
                each.setAlignment(Qt.AlignmentFlag.AlignHCenter)
            body = centred(frame("", words), 560, (28, 0, 28, 0))
            self.setLayout(column(None, row(None, logo(64), None), body, None, spacing=18))
        else:
            self.setProperty("role", "card")
            words.setContentsMargins(16, 12, 16, 14)
            self.setLayout(words)

    def show_notice(self, notice: Notice) -> None:
        self.setAccessibleName(notice.title)
        self.title.setText(notice.title)
        set_tone(self.title, notice.tone)
        self.text.setText(notice.text if len(notice.text) <= LONGEST_TEXT else "…" + notice.text[-LONGEST_TEXT:])
        self.text.setVisible(bool(notice.text))
        self._progress.setVisible(notice.stage is not None)
        if notice.stage:
            show_progress(self.bar, notice.stage.done, notice.stage.total)
            self.stage.setText(notice.stage.text)
        if notice.offers != tuple(self.buttons):
            self._show_offers(notice.offers)
        self._offer_row.setVisible(bool(notice.offers))

    def _show_offers(self, offers: tuple[Offer, ...]) -> None:
        for old in self.buttons.values():
            discard(old)
        self.buttons = {offer: button(offer.value, "" if at else "primary") for at, offer in enumerate(offers)}
        for offer, new in self.buttons.items():
            new.clicked.connect(lambda *, offer=offer: self.accepted.emit(offer))
            self._offers.addWidget(new)
            new.show()
