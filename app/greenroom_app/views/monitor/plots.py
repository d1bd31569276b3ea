"""Plots of recent samples, as filled curves.

They are painted here. pyqtgraph takes too long to import on the UI thread, and crashes PySide if imported on another.
"""

from collections.abc import Sequence
from itertools import accumulate

from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from greenroom_app.state.engine.stats_history import Shares
from greenroom_app.views.common.theme import colours

FEWEST_SAMPLES = 30  # the width of a plot, until more have been taken
PLACE_COLOURS = ("accent", "foresight", "pcie", "cpu")  # fields of Colours, in the order of stats_history.PLACES
GUTTER, MARGIN = 38, 8  # room for the ticks' labels: on the left, and above and below

Ticks = list[tuple[float, str]]  # from 0 to the top


class Plot(QWidget):
    """Each curve is filled down to 0, over those that follow it."""

    def __init__(self, name: str, height: int, inks: Sequence[str], wash: float) -> None:
        super().__init__()
        self.series: list[list[float]] = [[] for _ in inks]
        self._ticks: Ticks = [(0, "0"), (1, "")]
        self._inks, self._wash = inks, wash
        self.setAccessibleName(name)
        self.setFixedHeight(height)

    def paintEvent(self, event: QPaintEvent) -> None:
        area, look = QRectF(self.rect().adjusted(GUTTER, MARGIN, 0, -MARGIN)), colours()
        step, scale = area.width() / max(len(self.series[0]) - 1, FEWEST_SAMPLES), area.height() / self._ticks[-1][0]
        font = self.font()
        font.setPixelSize(11)
        with QPainter(self) as painter:
            painter.setFont(font)
            for value, text in self._ticks:
                level = round(area.bottom() - value * scale)
                painter.setPen(QColor(look.line))
                painter.drawLine(QLineF(area.left(), level, area.right(), level))
                painter.setPen(QColor(look.muted))
                side = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
                painter.drawText(QRectF(0, level - MARGIN, GUTTER - 6, 2 * MARGIN), side, text)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for values, ink in reversed(list(zip(self.series, self._inks, strict=True))):
                curve = [QPointF(area.left() + at * step, area.bottom() - y * scale) for at, y in enumerate(values)]
                if curve:
                    self._paint_curve(painter, curve, area.bottom(), QColor(getattr(look, ink)))

    def _paint_curve(self, painter: QPainter, curve: list[QPointF], floor: float, colour: QColor) -> None:
        if self._wash < 1:
            painter.setPen(QPen(colour, 1.5))
            painter.drawPolyline(curve)
        colour.setAlphaF(self._wash)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(colour)
        painter.drawPolygon([*curve, QPointF(curve[-1].x(), floor), QPointF(curve[0].x(), floor)])

    def _show_series(self, series: list[list[float]], ticks: Ticks) -> None:
        if (series, ticks) != (self.series, self._ticks):
            self.series, self._ticks = series, ticks
            self.update()


class RatePlot(Plot):
    def __init__(self, height: int) -> None:
        super().__init__("Plot of the decode rate, in tokens a second", height, ["accent"], wash=0.16)

    def show_rates(self, rates: Sequence[float]) -> None:
        highest = max(rates, default=10)
        top = next(
            step * 10.0**power
            for power in range(-1, 12)
            for step in (1, 2, 3, 4, 6, 8)
            if step * 10.0**power >= highest
        )
        self._show_series([list(rates)], [(value, f"{value:g}") for value in (0, top / 2, top)])


class PlacementPlot(Plot):
    def __init__(self, height: int) -> None:
        super().__init__("Plot of where experts ran: cache, Foresight, PCIe and CPU", height, PLACE_COLOURS, wash=1)

    def show_shares(self, shares: Sequence[Shares]) -> None:
        stacked = [list(accumulate(sample)) for sample in shares]
        series = [[sample[place] for sample in stacked] for place in range(len(PLACE_COLOURS))]
        self._show_series(series, [(0, "0"), (0.5, "50%"), (1, "100%")])
