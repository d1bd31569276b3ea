"""The panel of live figures beside the chat."""

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame

from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.views.common.widgets import card, column, label, retitle, row, scrolling, section
from greenroom_app.views.monitor.panels import FactsCard, HeadlineFigures, Memory, Placement, Warnings
from greenroom_app.views.monitor.plots import RatePlot
from greenroom_app.views.monitor.stats_text import WAITING, about_cache, counter_facts, is_dense, placement_title

WIDTH = 280


class SidePanel(QFrame):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        self._launcher, self._history = launcher, launcher.history
        self.setProperty("role", "sidepanel")
        self.setFixedWidth(WIDTH)
        self.warnings = Warnings()
        self.figures = HeadlineFigures()
        self.plot = RatePlot(76)
        self.placement = Placement(70, columns=2)
        self.remark = label(role="caption", wrap=True)
        self.memory = Memory(without_gpu="")
        self.counters = FactsCard("Counters")
        self._totals = section("Since loading", self.counters)
        self._where = section(placement_title(None), card(self.placement, self.remark, spacing=8))
        sections = column(
            self.warnings,
            section(
                "Speed", card(row(self.figures.rate, self.figures.hit_rate, self.figures.swaps), self.plot, spacing=6)
            ),
            self._where,
            section("Memory", card(self.memory)),
            self._totals,
            None,
            spacing=12,
            margins=(12, 12, 2, 12),
        )
        self.setLayout(column(scrolling("Live figures", sections)))
        launcher.history.changed.connect(self._show)
        launcher.changed.connect(self._show)

    def showEvent(self, event: QShowEvent) -> None:
        self._show()

    def _show(self) -> None:
        if not self.isVisible():
            return
        history, stats = self._history, self._history.stats
        self.warnings.show_history(history)
        self.figures.show_history(history)
        self.plot.show_rates(history.rates)
        self.placement.show_history(history)
        self.placement.setVisible(stats is None or (stats["settings"]["expert_cache"] > 0 and not is_dense(stats)))
        retitle(self._where, placement_title(stats))
        self.remark.setText(about_cache(stats) if stats else WAITING)
        hardware = self._launcher.hardware  # rows that the probe may yet take away are not shown
        self.memory.show_history(history, has_gpu=bool(hardware and hardware["gpus"]))
        at_work = [fact for fact in counter_facts(stats) if fact.value not in ("off", "0", "0 ms")] if stats else []
        self.counters.show_facts(at_work)
        self._totals.setVisible(bool(at_work))
