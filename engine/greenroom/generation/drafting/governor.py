"""Chooses each window's source of drafts and their number, for the most tokens a second."""

from collections import defaultdict, deque
from statistics import median_low

from greenroom.generation.drafting.lookup import LONG, LONGEST, SHORTEST
from greenroom.generation.drafting.timing import Timing
from greenroom.settings import WINDOW_ROWS

_DRAFTS = WINDOW_ROWS - 1
_LEVELS = [max(match - SHORTEST, 0).bit_length() for match in range(LONGEST + WINDOW_ROWS)]  # by length of match
_LEAST_CHANCE = 0.1  # of a draft that is given a row
_PROBE_SHARE = 0.002  # of the time, for trying a draft layer that does not pay
_REVIEW_WINDOWS, _STALE_WINDOWS = 8, 32


class Policy:
    """A given `--spec`: windows are as large as that and the sources allow. It learns nothing."""

    def __init__(self, rows: int, has_layer: bool) -> None:
        self._drafts, self._has_layer = rows - 1, has_layer

    def choose(self, match: int) -> tuple[int, int]:
        """How many drafts to look up and how many to ask the layer for, given the length of lookup's match.

        One of the two is 0. The layer's may be PROBE: one guess, which is only compared with the next token.
        """
        if match >= (LONG if self._has_layer else SHORTEST):
            return self._drafts, 0
        return 0, self._drafts * self._has_layer

    def begin_reply(self) -> None: ...

    def timed_window(self, rows: int, seconds: float) -> None: ...

    def guessed(self, depth: int, likely: bool, seconds: float) -> None:
        """The layer made a guess, after `depth` others. It is `likely` if it passes `--spec-min-p`."""

    def scored_guess(self, depth: int, right: bool) -> None:
        """Of a likely guess that followed only right ones."""

    def scored_match(self, match: int, right: bool) -> None:
        """Whether a match of this length foretold the next token, drafted or not."""


PROBE = -1


class _Shares:
    """How often something succeeded, by level. A level with few trials leans on the one before it."""

    def __init__(self, levels: int, prior: float) -> None:
        self._hits, self._trials, self._prior = [0.0] * levels, [0.0] * levels, prior

    def add(self, level: int, hit: bool, keep: float = 1.0) -> None:
        self._hits[level] = self._hits[level] * keep + hit
        self._trials[level] = self._trials[level] * keep + 1

    def fade(self, keep: float) -> None:
        self._hits, self._trials = [n * keep for n in self._hits], [n * keep for n in self._trials]

    def estimates(self) -> list[float]:
        shares, share, weight = [], self._prior, 1
        for hits, trials in zip(self._hits, self._trials, strict=True):
            share, weight = (hits + weight * share) / (trials + weight), 4
            shares.append(share)
        return shares


class Governor(Policy):
    """No source gets a row before it has been right without one. What it learns lasts from reply to reply."""

    def __init__(self, has_layer: bool) -> None:
        super().__init__(WINDOW_ROWS, has_layer)
        self._timing = Timing()
        self._timings: defaultdict[int, list[float]] = defaultdict(list)
        self._warm: dict[int, int] = {}  # when each size last ran
        self._windows = self._due = 0
        self._guess_seconds: deque[float] = deque(maxlen=9)
        self._matches = _Shares(_LEVELS[-1] + 1, 0.0)
        self._likely, self._right = _Shares(_DRAFTS, 1.0), _Shares(_DRAFTS, 0.0)
        self._layer_windows = 0  # since the last review, those that lookup left to the layer
        self._pause, self._longest_pause, self._wait, self._lucky = 1.0, 1.0, 0.0, False  # of probes, in windows
        self._times = self._timing.hopes()
        self._depth, self._rate = 0, 0.0  # the layer's best number of drafts, and its tokens a second
        self._lookups: dict[int, int] = {}  # drafts by length of match, until the next review

    def choose(self, match: int) -> tuple[int, int]:
        if self._windows >= self._due:
            self._review()
        if match:
            if match not in self._lookups:
                self._lookups[match] = self._plan_lookup(match)
            if count := self._lookups[match]:
                return count, 0
        if not self._has_layer:
            return 0, 0
        self._layer_windows += 1
        if self._depth:
            self._pause, self._wait = max(self._pause * 0.9, 1), 0
            return 0, self._depth
        self._wait -= 1
        if self._wait > (4 * self._pause if self._lucky else 0):  # a right guess is followed up at once, on credit
            return 0, 0
        self._pause = min(self._pause * 2, self._longest_pause)
        self._wait, self._lucky = max(self._wait, 0) + self._pause, False
        return 0, PROBE

    def begin_reply(self) -> None:
        self._review()
        self._timing.unsettle()

    def timed_window(self, rows: int, seconds: float) -> None:
        self._windows += 1
        if rows in self._warm:  # its first window also sets it up
            self._timings[rows].append(seconds)
        if self._windows - self._warm.get(rows, -_STALE_WINDOWS) >= _STALE_WINDOWS:  # a trial, which may be a bad one
            self._due = min(self._due, self._windows + 1)
        self._warm[rows] = self._windows

    def guessed(self, depth: int, likely: bool, seconds: float) -> None:
        self._guess_seconds.append(seconds)
        self._likely.add(depth, likely)

    def scored_guess(self, depth: int, right: bool) -> None:
        self._right.add(depth, right, keep=0.985)
        if not self._depth and right:
            self._lucky, self._due = True, 0

    def scored_match(self, match: int, right: bool) -> None:
        self._matches.add(_LEVELS[match], right, keep=0.97)
        if right and self._lookups.get(match) == 0:
            del self._lookups[match]

    def _review(self) -> None:
        idle = not self._depth and self._timings.keys() == {1}
        self._due = self._windows + min(1 + self._windows // 16, _STALE_WINDOWS if idle else _REVIEW_WINDOWS)
        if self._timings:
            self._timing.add(self._timings)
            self._timings.clear()
            self._times = self._timing.hopes()
        self._lookups.clear()
        self._depth, self._rate = 0, 1 / self._times[0]
        if self._guess_seconds:
            self._plan_layer()

    def _plan_layer(self) -> None:
        for shares in self._likely, self._right:
            shares.fade(0.995**self._layer_windows)
        self._layer_windows = 0
        times, guess = self._times, median_low(self._guess_seconds)
        self._longest_pause = max(guess / times[0] / _PROBE_SHARE, 1)
        tokens, seconds, offered, accepted = 1.0, times[0], 1.0, 1.0
        chances = zip(range(1, len(times)), self._likely.estimates(), self._right.estimates(), strict=False)
        for depth, likely, right in chances:
            seconds += offered * (guess + likely * (times[depth] - times[depth - 1]))
            offered, accepted = offered * likely, accepted * likely * right
            tokens += accepted
            if accepted <= _LEAST_CHANCE * offered:
                break
            if tokens / seconds > self._rate:
                self._depth, self._rate = depth, tokens / seconds

    def _plan_lookup(self, match: int) -> int:
        """0 unless it beats the layer, or a single row."""
        shares, best, rate, tokens, accepted = self._matches.estimates(), 0, self._rate, 1.0, 1.0
        for count in range(1, len(self._times)):
            accepted *= shares[_LEVELS[match + count - 1]]
            tokens += accepted
            if accepted <= _LEAST_CHANCE:
                break
            if tokens / self._times[count] > rate:
                best, rate = count, tokens / self._times[count]
        return best
