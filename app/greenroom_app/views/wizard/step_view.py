"""What the pages of all steps have in common."""

from collections.abc import Callable
from dataclasses import dataclass

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QFrame, QWidget

from greenroom_app.views.common.widgets import Item, centred, column, frame, label, scrolling, set_tone

WIDEST = 860


@dataclass(frozen=True)
class Action:
    text: str
    call: Callable[[], object] | None  # None while it is not possible


@dataclass(frozen=True)
class Actions:
    primary: Action  # what Enter does
    secondary: Action | None = None
    back: Callable[[], object] | None = None


class StepView(QWidget):
    changed = Signal()  # its actions, for a reason that the set-up does not know of

    def __init__(self, *parts: Item) -> None:
        super().__init__()
        self.title = label(role="headline", wrap=True)
        self.lead = label(role="muted", wrap=True)
        body = frame("", column(column(self.title, self.lead, spacing=3), *parts, None, spacing=14))
        self.area = scrolling("Step of the set-up", centred(body, WIDEST, (32, 26, 22, 20)))
        self.setLayout(column(self.area))
        self.setFocusProxy(self.area)

    def enter(self) -> None:
        """The step has just been reached."""
        self.area.verticalScrollBar().setValue(0)

    def refresh(self) -> Actions:
        """Show the present state."""
        raise NotImplementedError

    def head(self, title: str, lead: str) -> None:
        self.title.setText(title)
        self.lead.setText(lead)
        self.area.setAccessibleName(title)
        self.area.setAccessibleDescription(lead)


class Callout(QFrame):
    """A conclusion on a coloured ground. The tones are "good", "plain" and, as a warning, none."""

    def __init__(self) -> None:
        super().__init__()
        self.setProperty("role", "callout")
        self.title = label(role="title", wrap=True)
        self.text = label(role="small", wrap=True)
        self.text.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setLayout(column(self.title, self.text, spacing=3, margins=(16, 12, 16, 13)))

    def tell(self, title: str, text: str = "", tone: str = "") -> None:
        """Without a title it is hidden."""
        self.title.setText(title)
        self.text.setText(text)
        self.text.setVisible(bool(text))
        set_tone(self, tone)
        self.setVisible(bool(title))
