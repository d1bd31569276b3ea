"""A picture of every expert: where it is, and how much it is used."""

from PySide6.QtCore import QEvent, QLineF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QFocusEvent, QImage, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from greenroom_app.state.engine.expert_usage import ExpertUsage
from greenroom_app.views.common.theme import colours

SHADES = 64  # of each place's colour
GUTTER = 26  # for the layers' numbers
USUAL_HEIGHT = 220
STEPS = {Qt.Key.Key_Up: (-1, 0), Qt.Key.Key_Down: (1, 0), Qt.Key.Key_Left: (0, -1), Qt.Key.Key_Right: (0, 1)}


class ExpertMap(QWidget):
    """A row for each layer. The mouse or the arrow keys pick an expert."""

    picked = Signal(str)  # its description, or nothing

    def __init__(self) -> None:
        super().__init__()
        self.experts: ExpertUsage | None = None
        self._pixels = b""  # indices into `_colour_table`
        self._cursor: tuple[int, int] | None = None
        self.setAccessibleName("Map of the experts, by layer")
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setMouseTracking(True)
        self.setFixedHeight(USUAL_HEIGHT)

    def show_experts(self, experts: ExpertUsage | None) -> None:
        if experts == self.experts:
            return
        self.experts = experts
        if experts:
            pairs = zip(experts.places, experts.heat, strict=True)
            self._pixels = bytes([place * SHADES + heat * SHADES // 256 for place, heat in pairs])
            self.setFixedHeight(experts.layers * min(max(USUAL_HEIGHT // experts.layers, 4), 18))
        self._pick(self._cursor)

    def paintEvent(self, event: QPaintEvent) -> None:
        experts, area = self.experts, self._area()
        with QPainter(self) as painter:
            if experts is None:
                painter.fillRect(self.rect(), QColor(colours().panel))
                return
            image = QImage(
                self._pixels, experts.per_layer, experts.layers, experts.per_layer, QImage.Format.Format_Indexed8
            )
            image.setColorTable(_colour_table())
            painter.drawImage(area, image)
            width, height = area.width() / experts.per_layer, area.height() / experts.layers
            painter.setPen(QPen(QColor(colours().raised), 1))
            painter.drawLines([QLineF(GUTTER, at * height, area.right(), at * height) for at in range(experts.layers)])
            if width >= 6:
                edges = (GUTTER + at * width for at in range(experts.per_layer))
                painter.drawLines([QLineF(edge, 0, edge, area.bottom()) for edge in edges])
            font = self.font()
            font.setPixelSize(11)
            painter.setFont(font)
            painter.setPen(QColor(colours().muted))
            gutter = QRectF(0, 0, GUTTER - 7, area.height())
            painter.drawText(gutter, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignTop, "0")
            painter.drawText(
                gutter, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignBottom, str(experts.layers - 1)
            )
            if self._cursor:
                painter.setPen(QPen(QColor(colours().text), 2))
                painter.drawRect(QRectF(GUTTER + self._cursor[1] * width, self._cursor[0] * height, width, height))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self.experts:
            point, area = event.position(), self._area()
            layer = int(point.y() / area.height() * self.experts.layers)
            self._pick((layer, int((point.x() - GUTTER) / area.width() * self.experts.per_layer)))

    def keyPressEvent(self, event: QKeyEvent) -> None:
        step = next((step for key, step in STEPS.items() if key == event.key()), None)
        if step is None:
            return super().keyPressEvent(event)
        layer, expert = self._cursor or (0, 0)
        self._pick((layer + step[0], expert + step[1]))

    def focusInEvent(self, event: QFocusEvent) -> None:
        self._pick((0, 0))

    def focusOutEvent(self, event: QFocusEvent) -> None:
        self._pick(None)

    def leaveEvent(self, event: QEvent) -> None:
        if not self.hasFocus():
            self._pick(None)

    def _area(self) -> QRectF:
        return QRectF(self.rect().adjusted(GUTTER, 0, 0, 0))

    def _pick(self, cell: tuple[int, int] | None) -> None:
        self._cursor, words = None, ""
        if cell and (experts := self.experts):
            self._cursor = min(max(cell[0], 0), experts.layers - 1), min(max(cell[1], 0), experts.per_layer - 1)
            words = experts.describe(*self._cursor)
        self.setAccessibleDescription(words)
        self.picked.emit(words)
        self.update()


def _colour_table() -> list[int]:
    """Experts in RAM are grey. One in a slot has its colour however idle it is."""
    now = colours()
    ramps = ((now.muted, 0.0, 0.6), (now.accent, 0.3, 1.0), (now.foresight, 0.6, 1.0))
    return [_mix(now.sunken, ink, low + (top - low) * at / SHADES) for ink, low, top in ramps for at in range(SHADES)]


def _mix(ground: str, ink: str, share: float) -> int:
    pairs = zip(bytes.fromhex(ground[1:]), bytes.fromhex(ink[1:]), strict=True)
    return int.from_bytes([255, *(round(under + (over - under) * share) for under, over in pairs)])
