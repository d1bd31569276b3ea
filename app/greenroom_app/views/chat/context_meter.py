"""How much of the model's context the chat takes."""

from PySide6.QtWidgets import QFrame, QProgressBar

from greenroom_app.views.common.widgets import label, row, set_tone

NEARLY_FULL = 0.85


class ContextMeter(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.text = label(role="caption")
        self.bar = QProgressBar(textVisible=False)
        self.bar.setProperty("role", "meter")
        self.bar.setFixedWidth(48)
        self.setLayout(row(self.text, self.bar, margins=(0, 0, 8, 0)))

    def show_use(self, used: int, exact: bool, limit: int) -> None:
        self.setVisible(limit > 0)
        self.text.setText(f"{'' if exact or not used else '≈ '}{used:,} / {limit:,}")
        self.bar.setMaximum(max(limit, 1))
        self.bar.setValue(min(used, limit))
        words = f"Context: {'' if exact else 'about '}{used:,} of {limit:,} tokens"
        self.bar.setAccessibleName(words)
        self.setToolTip(words)
        for part in (self.text, self.bar):
            set_tone(part, "danger" if used >= limit else "warning" if used >= NEARLY_FULL * limit else "")
