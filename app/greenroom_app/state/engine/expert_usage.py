"""Where each expert is and how much it is used, polled from /stats/experts."""

from base64 import b64decode
from dataclasses import dataclass
from functools import partial

from PySide6.QtCore import QObject, QTimer, Signal

from greenroom_app.state.engine.api_client import ApiClient, Json
from greenroom_app.state.engine.launcher import Launcher

POLL_MS = 700
PLACE_WORDS = ("in RAM or the file", "in the cache", "in a Foresight slot")


@dataclass(frozen=True)
class ExpertUsage:
    """The answer of /stats/experts. Both maps have a byte for each expert, layer by layer."""

    layers: int
    per_layer: int
    places: bytes
    heat: bytes  # 255 times the square root of its use, as a share of the busiest expert's

    @classmethod
    def from_json(cls, answer: Json) -> "ExpertUsage":
        return cls(answer["layers"], answer["experts"], b64decode(answer["places"]), b64decode(answer["heat"]))

    def describe(self, layer: int, expert: int) -> str:
        at = layer * self.per_layer + expert
        use = f"used {(self.heat[at] / 255) ** 2:.0%} as much as the busiest" if self.heat[at] else "no recent use"
        return f"Layer {layer}, expert {expert}: {PLACE_WORDS[self.places[at]]}, {use}"


class ExpertUsagePoller(QObject):
    changed = Signal(object)  # an ExpertUsage, or None once the engine has ended

    def __init__(self, launcher: Launcher, parent: QObject) -> None:
        super().__init__(parent)
        self._launcher = launcher
        self._waiting = False  # for an answer
        self._timer = QTimer(self, interval=POLL_MS)
        self._timer.timeout.connect(self._poll)
        launcher.history.changed.connect(self._follow_engine)

    def start(self) -> None:
        self._poll()
        self._timer.start()

    def stop(self) -> None:
        self._timer.stop()

    def _follow_engine(self) -> None:
        if not self._launcher.history.live:
            self._waiting = False
            self.changed.emit(None)

    def _poll(self) -> None:
        api = self._launcher.engine.api
        if api and self._launcher.history.live and not self._waiting:
            self._waiting = True
            api.get("/stats/experts", partial(self._take, api))

    def _take(self, source: ApiClient, answer: Json | None) -> None:
        self._waiting = False
        if source is self._launcher.engine.api and answer and "places" in answer:
            self.changed.emit(ExpertUsage.from_json(answer))
