"""Messages about the app itself, shown along the top of the window until they are dismissed."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame

from greenroom_app.views.common.widgets import announce, button, label, row


class Banner(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self._messages: list[str] = []
        self.setProperty("role", "banner")
        self.text = label(role="small", wrap=True)
        self.text.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.dismiss = button("Dismiss")
        self.dismiss.clicked.connect(lambda: self._show([]))
        layout = row(self.text, self.dismiss, spacing=16, margins=(16, 8, 16, 8))
        layout.setStretchFactor(self.text, 1)
        self.setLayout(layout)
        self.hide()

    def tell(self, message: str) -> None:
        if message and message not in self._messages:
            self._show([*self._messages, message])
            announce(self, message)

    def _show(self, messages: list[str]) -> None:
        self._messages = messages
        self.text.setText("\n".join(messages))
        self.setVisible(bool(messages))
