"""The Monitor page."""

from PySide6.QtGui import QHideEvent, QShowEvent
from PySide6.QtWidgets import QBoxLayout, QWidget

from greenroom_app import units
from greenroom_app.state.engine.expert_usage import ExpertUsagePoller
from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.stats_history import StatsHistory
from greenroom_app.views.common.widgets import card, column, label, page, retitle, row, section
from greenroom_app.views.monitor.expert_map import ExpertMap
from greenroom_app.views.monitor.panels import FactsCard, Figure, HeadlineFigures, Memory, Placement, Swatch, Warnings
from greenroom_app.views.monitor.plan_text import Fact, hardware_facts, plan_facts
from greenroom_app.views.monitor.plots import RatePlot
from greenroom_app.views.monitor.request_table import RequestTable
from greenroom_app.views.monitor.stats_text import (
    BLANK,
    WAITING,
    about_cache,
    counter_facts,
    gpu_facts,
    is_dense,
    placement_title,
)

MAP_HINT = "A row for each layer. The stronger the colour, the more the expert is used."
MAP_KEY = {"accent": "Cache", "foresight": "Foresight", "muted": "RAM or file"}


class MonitorPage(QWidget):
    """It does no work while it is hidden."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        self._launcher = launcher
        self.warnings = Warnings()
        self.figures = HeadlineFigures()
        self.prompt_rate = Figure("prompt tok/s", "Tokens prefilled each second, over the latest prompt")
        self.running = Figure("running", "Requests that the engine is working on")
        self.waiting = Figure("waiting", "Requests that wait for one of those to end")
        self.plot = RatePlot(122)
        self.placement = Placement(100, columns=4)
        self.remark = label(role="caption", wrap=True)
        self.memory = Memory(without_gpu="no GPU")
        self.counters = FactsCard("Counters")
        self.gpus = FactsCard("GPUs")
        self._gpus = section("GPUs", self.gpus)
        self.map = ExpertMap()
        self.map_caption = label(MAP_HINT, "caption", wrap=True)
        self.map.picked.connect(lambda words: self.map_caption.setText(words or MAP_HINT))
        self.requests = RequestTable()
        self._no_requests = label("None yet. Requests from other programs appear here too.", "caption")
        self.hardware, self.plan = FactsCard("This PC"), FactsCard("Plan")

        speeds = row(self.figures.rate, self.prompt_rate, self.running, self.waiting, None, spacing=24)
        caching = row(self.figures.hit_rate, self.figures.swaps, self.remark, spacing=36)
        caching.setStretch(2, 1)
        key = row(
            self.map_caption,
            *(row(Swatch(ink), label(name, "caption"), spacing=6) for ink, name in MAP_KEY.items()),
            spacing=16,
        )
        key.setStretch(0, 1)
        self._where = section(placement_title(None), card(caching, None, self.placement))
        self._experts = section("Experts", card(self.map, key))
        body = page(
            "Monitor",
            "",
            self.warnings,
            _halves(
                section("Speed", card(speeds, None, self.plot)),
                self._where,
            ),
            self._gpus,
            self._experts,
            _halves(section("Memory", card(self.memory, None)), section("Since loading", self.counters)),
            section("Recent requests", card(self.requests, self._no_requests)),
            _halves(section("This PC", self.hardware), section("Plan", self.plan)),
            widest=1320,
        )
        self.setLayout(column(body))
        self.setFocusProxy(body)

        self._usage = ExpertUsagePoller(launcher, self)
        self._usage.changed.connect(self.map.show_experts)
        launcher.history.changed.connect(self._show)
        launcher.changed.connect(self._show)

    def showEvent(self, event: QShowEvent) -> None:
        self._show()
        self._usage.start()

    def hideEvent(self, event: QHideEvent) -> None:
        self._usage.stop()

    def _show(self) -> None:
        launcher = self._launcher
        if self.isVisible():
            self._show_history(launcher.history)
            self.hardware.show_facts(hardware_facts(launcher.hardware, launcher.probing))
            self.plan.show_facts(plan_facts(launcher.plan))

    def _show_history(self, history: StatsHistory) -> None:
        stats = history.stats
        self.warnings.show_history(history)
        self.figures.show_history(history)
        self.prompt_rate.show_value(units.rate(stats["prompt_tok_s"]) if stats and stats["prompt_tok_s"] else BLANK)
        self.running.show_value(str(len(stats["running"])) if stats and history.live else BLANK)
        self.waiting.show_value(str(stats["waiting"]) if stats and history.live else BLANK)
        self.plot.show_rates(history.rates)
        self.placement.show_history(history)
        retitle(self._where, placement_title(stats))
        for part in self.placement, self._experts:
            part.setHidden(is_dense(stats))
        self.remark.setText(about_cache(stats) if stats else WAITING)
        hardware = self._launcher.hardware
        self.memory.show_history(history, has_gpu=hardware is None or bool(hardware["gpus"]))
        self.gpus.show_facts(gpus := gpu_facts(stats) if stats else [])
        self._gpus.setVisible(bool(gpus))
        self.counters.show_facts(counter_facts(stats) if stats else [Fact(remark=WAITING)])
        requests = history.requests
        self.requests.show_requests(requests)
        self.requests.setVisible(bool(requests))
        self._no_requests.setVisible(not requests)


def _halves(left: QWidget, right: QWidget) -> QBoxLayout:
    layout = row(spacing=18)
    for half in (left, right):
        half.setMinimumWidth(1)
        layout.addWidget(half, 1)
    return layout
