"""The engine's recent figures, from successive answers of /stats."""

from collections import deque

from PySide6.QtCore import QObject, Signal

from greenroom_app.state.engine.api_client import Json

HISTORY = 150  # samples in a plot: about half a minute of decoding
HIT_RATE_SAMPLES = 15
RATE_SECONDS = 1.0  # a plotted rate is taken over at least this long, once the reply is that old
REQUESTS = 50
PLACES = ("cache_hits", "foresight_hits", "pcie_fetches", "cpu_experts")  # they add up to the lookups

Shares = tuple[float, ...]  # one for each of PLACES; they add up to 1


class StatsHistory(QObject):
    """Samples are taken only while the engine decodes, so the last reply's figures stay up afterwards.

    The plots and the requests outlast an engine, and go on with the next one of the same model.
    """

    changed = Signal()

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self.stats: Json | None = None
        self.live = False  # the engine that gave `stats` is still there
        self._earlier: list[Json] = []  # the requests of engines before it
        self.rates: deque[float] = deque(maxlen=HISTORY)
        self.shares: deque[Shares] = deque(maxlen=HISTORY)
        self._progress = deque([(0, 0.0)])  # of the present reply: its tokens, and the engine's seconds for them
        self._totals: deque[tuple[int, ...]] = deque([(0,) * len(PLACES)], maxlen=HIT_RATE_SAMPLES + 1)

    def clear(self) -> None:
        self.stats, self.live, self._earlier = None, False, []
        self.rates.clear()
        self.shares.clear()
        self._count_afresh()
        self.changed.emit()

    def end(self) -> None:
        if self.live:
            self.live = False
            self.changed.emit()

    @property
    def requests(self) -> list[Json]:
        return [*self._earlier, *(self.stats["recent_requests"] if self.stats else ())][-REQUESTS:]

    @property
    def memory(self) -> Json | None:
        return self.stats["memory"] if self.stats and self.live else None

    def add(self, stats: Json) -> None:
        if not self.live:
            self._earlier, self.stats, self.live = self.requests, None, True
            self._count_afresh()
        if stats == self.stats:
            return
        if self.stats is None or stats["decode_tok_s"] != self.stats["decode_tok_s"]:
            self._add_rate(stats["decode_tokens"], stats["decode_tok_s"])
        if self.stats and stats["recent_requests"] != self.stats["recent_requests"]:  # the reply is over
            self._progress = deque([(0, 0.0)])
        totals = tuple(stats["counters"][place] for place in PLACES)
        if shares := _shares(self._totals[-1], totals):
            self.shares.append(shares)
            self._totals.append(totals)
        self.stats = stats
        self.changed.emit()

    def _count_afresh(self) -> None:
        self._totals.clear()
        self._totals.append((0,) * len(PLACES))
        self._progress = deque([(0, 0.0)])

    def _add_rate(self, tokens: int, average: float) -> None:
        """The reply's average so far would hide a dip, and the cache's warming up."""
        progress, seconds = self._progress, tokens / average if average else 0
        if tokens <= progress[-1][0] or seconds <= progress[-1][1]:  # another reply has begun
            progress = self._progress = deque([(0, 0.0)])
        if seconds:
            progress.append((tokens, seconds))
            while progress[1][1] <= seconds - RATE_SECONDS:
                progress.popleft()
            self.rates.append((tokens - progress[0][0]) / (seconds - progress[0][1]))

    @property
    def recent_shares(self) -> Shares | None:
        """Where the experts of the last few seconds of decoding ran."""
        return _shares(self._totals[0], self._totals[-1])

    @property
    def hit_rate(self) -> float | None:
        """The share of recent lookups that the cache or Foresight served."""
        shares = self.recent_shares
        return sum(shares[:2]) if shares else None

    @property
    def synthetic(self) -> bool:
        return bool(self.stats and self.stats["model"]["synthetic"])


def _shares(before: tuple[int, ...], after: tuple[int, ...]) -> Shares | None:
    steps = [new - old for old, new in zip(before, after, strict=True)]
    return tuple(step / sum(steps) for step in steps) if sum(steps) > 0 else None
