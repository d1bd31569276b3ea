"""The parts that the side panel and the page share."""

from collections.abc import Sequence

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QGridLayout, QProgressBar, QWidget

from greenroom_app import units
from greenroom_app.state.engine.api_client import Json
from greenroom_app.state.engine.stats_history import StatsHistory
from greenroom_app.views.common.theme import colours
from greenroom_app.views.common.widgets import BAR_STEPS, column, discard, label, row, set_tone
from greenroom_app.views.monitor.plan_text import Fact
from greenroom_app.views.monitor.plots import PLACE_COLOURS, PlacementPlot
from greenroom_app.views.monitor.stats_text import BLANK, ENDED, is_dense, warnings

PLACE_NAMES = ("Cache", "Foresight", "PCIe", "CPU")
PLACE_MEANINGS = (
    "The expert was in the cache",
    "Foresight had prefetched it just before it was needed",
    "It was fetched over PCIe when it was needed",
    "The CPU computed it from RAM",
)


class Figure(QWidget):
    def __init__(self, caption: str, meaning: str) -> None:
        super().__init__()
        self._caption = caption
        self.value = label(BLANK, "figure")
        self.setToolTip(meaning)
        self.setAccessibleDescription(meaning)
        layout = column(self.value, label(caption, "caption"), spacing=0)
        layout.setAlignment(Qt.AlignmentFlag.AlignTop)  # or a tall neighbour pulls the two apart
        self.setLayout(layout)

    def show_value(self, text: str) -> None:
        self.value.setText(text)
        self.setAccessibleName(f"{self._caption}: {text}")


class HeadlineFigures:
    """The three headline figures, for a layout to place."""

    def __init__(self) -> None:
        self.rate = Figure("tok/s", "Tokens written each second, over the latest reply")
        self.hit_rate = Figure(
            "hit rate", "The share of experts that were cached or prefetched, in the last few seconds"
        )
        self.swaps = Figure("swaps", "Experts taken into the cache since the model was loaded")

    def show_history(self, history: StatsHistory) -> None:
        stats = history.stats
        cached = stats is not None and stats["settings"]["expert_cache"] > 0
        self.rate.show_value(units.rate(stats["decode_tok_s"]) if stats and stats["decode_tok_s"] else BLANK)
        self.hit_rate.show_value(f"{history.hit_rate:.0%}" if cached and history.hit_rate is not None else BLANK)
        for figure in self.hit_rate, self.swaps:
            figure.setHidden(is_dense(stats))
        self.swaps.show_value(units.brief(stats["counters"]["swaps"]) if stats and cached else BLANK)


class Swatch(QWidget):
    def __init__(self, ink: str) -> None:
        super().__init__()
        self._ink = ink  # a field of Colours
        self.setFixedSize(10, 10)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(getattr(colours(), self._ink)))
            painter.drawRoundedRect(self.rect(), 3, 3)


class Placement(QWidget):
    """Where experts ran: the plot, over a legend that gives the recent shares."""

    def __init__(self, height: int, columns: int) -> None:
        super().__init__()
        self.plot = PlacementPlot(height)
        self.legend = [label(name, "caption") for name in PLACE_NAMES]
        grid = QGridLayout()
        grid.setVerticalSpacing(3)
        for at, entry in enumerate(self.legend):
            entry.setToolTip(PLACE_MEANINGS[at])
            grid.addLayout(row(Swatch(PLACE_COLOURS[at]), entry, spacing=6), *divmod(at, columns))
            grid.setColumnStretch(at % columns, 1)
        self.setLayout(column(self.plot, grid, spacing=6))

    def show_history(self, history: StatsHistory) -> None:
        self.plot.show_shares(history.shares)
        shares = history.recent_shares
        for at, entry in enumerate(self.legend):
            entry.setText(f"{PLACE_NAMES[at]} {shares[at]:.0%}" if shares else PLACE_NAMES[at])


class Meter(QWidget):
    def __init__(self, name: str, meaning: str) -> None:
        super().__init__()
        self.value = label(BLANK, "value")
        self.bar = QProgressBar(textVisible=False, maximum=BAR_STEPS)
        self.bar.setAccessibleName(name)
        self.setToolTip(meaning)
        self.setLayout(column(row(label(name, "small"), None, self.value), self.bar, spacing=4))

    def show_share(self, share: float, text: str) -> None:
        self.bar.setValue(round(min(share, 1) * BAR_STEPS))
        self.value.setText(text)

    def show_bytes(self, used: int, total: int) -> None:
        self.show_share(used / total, f"{units.size(used)} of {units.size(total)}")


class Memory(QWidget):
    def __init__(self, without_gpu: str) -> None:
        """With no GPU, VRAM and load read `without_gpu`, or are left out if that is empty."""
        super().__init__()
        self._without_gpu = without_gpu
        self.vram = Meter("VRAM", "In use on the GPU, by all programs")
        self.ram = Meter("RAM", "Held by the engine")
        self.load = Meter("GPU load", "The share of the time in which the GPU was busy")
        self.gpus: list[Meter] = []  # in the place of `vram`, if there are several
        self._layout = column(self.vram, self.ram, self.load, spacing=10)
        self.setLayout(self._layout)

    def show_history(self, history: StatsHistory, has_gpu: bool) -> None:
        """`has_gpu` counts while no engine reports its memory."""
        self._show_memory(history.memory, BLANK if has_gpu and not history.memory else self._without_gpu)
        gpus = history.stats["gpus"] if history.stats and history.live else []
        gpus = [gpu for gpu in gpus if gpu["vram_total_bytes"]] if len(gpus) > 1 else []
        names = [f"VRAM, GPU {gpu['index']}" for gpu in gpus]
        if names != [meter.bar.accessibleName() for meter in self.gpus]:
            for meter in self.gpus:
                discard(meter)
            self.gpus = [Meter(name, self.vram.toolTip()) for name in names]
            for at, meter in enumerate(self.gpus):
                self._layout.insertWidget(at, meter)
        for meter, gpu in zip(self.gpus, gpus, strict=True):
            meter.show_bytes(gpu["vram_used_bytes"], gpu["vram_total_bytes"])
            set_tone(meter.bar, "danger" if gpu["vram_overfilled"] else "")
        self.vram.setVisible(bool(self.vram.value.text()) and not gpus)
        self.load.setVisible(bool(self.load.value.text()))

    def _show_memory(self, memory: Json | None, no_figure: str) -> None:
        for meter, kind in ((self.vram, "vram"), (self.ram, "ram")):
            if memory and (total := memory[f"{kind}_total_bytes"]):
                meter.show_bytes(memory[f"{kind}_used_bytes"], total)
            else:
                meter.show_share(0, no_figure if meter is self.vram else BLANK)
        if memory and memory["gpu_load"] is not None:
            self.load.show_share(memory["gpu_load"], f"{memory['gpu_load']:.0%}")
        else:
            self.load.show_share(0, no_figure)
        set_tone(self.vram.bar, "danger" if memory and memory["vram_overfilled"] else "")


class Warnings(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.text = label(role="warning", wrap=True)
        self.setLayout(column(self.text))

    def show_history(self, history: StatsHistory) -> None:
        stats = history.stats
        self.text.setText("" if stats is None else "\n\n".join(warnings(stats)) if history.live else ENDED)
        self.setVisible(bool(self.text.text()))


class FactRow(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._name, self._value = label(role="small"), label(role="value", wrap=True)
        self._remark = label(role="caption", wrap=True)
        self._value.setAlignment(Qt.AlignmentFlag.AlignRight)
        heading = row(self._name, self._value)
        heading.setStretch(1, 1)
        self.setLayout(column(heading, self._remark, spacing=1))

    def show_fact(self, fact: Fact) -> None:
        for part, text in ((self._name, fact.name), (self._value, fact.value), (self._remark, fact.remark)):
            part.setText(text)
            part.setVisible(bool(text))
        set_tone(self._remark, fact.tone)


class FactsCard(QFrame):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._rows: list[FactRow] = []
        self._layout = column(spacing=9)
        self.setProperty("role", "card")
        self.setAccessibleName(name)
        self.setLayout(column(self._layout, None, spacing=0, margins=(16, 14, 16, 14)))

    def show_facts(self, facts: Sequence[Fact]) -> None:
        while len(self._rows) > len(facts):
            discard(self._rows.pop())
        while len(self._rows) < len(facts):
            self._rows.append(FactRow())
            self._layout.addWidget(self._rows[-1])
            self._rows[-1].show()
        for each, fact in zip(self._rows, facts, strict=True):
            each.show_fact(fact)
