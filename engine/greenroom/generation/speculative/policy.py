"""Chooses each window's source of drafts and their number, for the most tokens a second."""

from bisect import bisect
from collections import defaultdict, deque
from statistics import median_low

from greenroom.generation.speculative.mtp_depth import EDGES, LEAST_CHANCE, Chains
from greenroom.generation.speculative.prompt_lookup import LONG, LONGEST, SHORTEST
from greenroom.generation.speculative.step_time import Timing
from greenroom.settings import MAX_STEP_ROWS

_LEVELS = [max(match - SHORTEST, 0).bit_length() for match in range(LONGEST + MAX_STEP_ROWS)]  # by length of match
_PROBE_SHARE = 0.002  # of the time, for trying a draft layer that does not pay
_REVIEW_WINDOWS, _STALE_WINDOWS = 12, 32


class Policy:
    """A given `--spec`: windows are as large as that and the sources allow. It learns nothing."""

    def __init__(self, rows: int, has_layer: bool, min_p: float) -> None:
        self._drafts, self._has_layer, self._min_p = rows - 1, has_layer, min_p

    def looks_up(self, match: int) -> int:
        """How many drafts to take from a match of this length. With 0 it is the layer's turn."""
        return self._drafts if match >= (LONG if self._has_layer else SHORTEST) else 0

    def asks(self, depth: int) -> bool:
        """Whether to ask the layer for a guess, after `depth` that were kept."""
        return self._has_layer and depth < self._drafts

    def keeps(self, depth: int, probability: float, seconds: float) -> bool:
        """Whether that guess gets a row. If not, the chain ends."""
        return probability >= self._min_p

    def begin_reply(self) -> None: ...

    def timed_window(self, rows: int, seconds: float) -> None:
        """With the time that its drafts took."""

    def scored_guess(self, depth: int, right: bool) -> None:
        """Of a guess in the latest chain, kept or not, that followed only right ones."""

    def scored_match(self, match: int, right: bool) -> None:
        """Whether a match of this length foretold the next token, drafted or not."""


class Governor(Policy):
    """No source gets a row before it has been right without one. What it learns lasts from reply to reply."""

    def __init__(self, has_layer: bool, min_p: float) -> None:
        super().__init__(MAX_STEP_ROWS, has_layer, min_p)
        self._timing = Timing()
        self._times = self._timing.hopes()
        self._timings: defaultdict[int, list[float]] = defaultdict(list)
        self._warm: dict[int, int] = {}  # when each size last ran
        self._windows = self._due = 0

        self._chains = Chains()
        self._buckets: list[int | None] = [None] * MAX_STEP_ROWS  # of the latest chain's guesses
        self._chance, self._guessing = 1.0, 0.0  # of that chain, and its seconds
        self._guess_seconds: deque[float] = deque(maxlen=9)
        self._layer_windows = 0  # since the last review, those that lookup left to the layer
        self._pause, self._longest_pause, self._wait, self._lucky = 1.0, 1.0, 0.0, False  # of probes, in windows

        self._match_hits, self._match_trials = ([0.0] * (_LEVELS[-1] + 1) for _ in range(2))
        self._lookups: dict[int, int] = {}  # drafts by length of match, until the next review

    def looks_up(self, match: int) -> int:
        if self._windows >= self._due:
            self._review()
        if match and match not in self._lookups:
            self._lookups[match] = self._plan_lookup(match)
        return match and self._lookups[match]

    def asks(self, depth: int) -> bool:
        if depth or not self._has_layer:
            return self._chance >= self._chains.ask[depth]
        self._chance = 1.0
        self._layer_windows += 1
        if self._layer_pays:
            self._pause, self._wait = max(self._pause * 0.9, 1), 0
            return True
        self._wait -= 1
        if self._wait > (4 * self._pause if self._lucky else 0):  # a right guess is followed up at once, on credit
            return False
        self._pause = min(self._pause * 2, self._longest_pause)
        self._wait, self._lucky = max(self._wait, 0) + self._pause, False
        return True

    def keeps(self, depth: int, probability: float, seconds: float) -> bool:
        self._guess_seconds.append(seconds)
        self._guessing += seconds
        bucket = self._buckets[depth] = bisect(EDGES, probability) if probability >= self._min_p else None
        if bucket is None:
            return False
        self._chance *= self._chains.right[depth > 0][bucket]
        return self._chance >= self._chains.keep[depth]

    def begin_reply(self) -> None:
        self._review()
        self._timing.unsettle()
        self._guessing = 0.0

    def timed_window(self, rows: int, seconds: float) -> None:
        self._windows += 1
        if rows in self._warm:  # its first window also sets it up
            self._timings[rows].append(seconds - self._guessing)
        if self._windows - self._warm.get(rows, -_STALE_WINDOWS) >= _STALE_WINDOWS:  # a trial, which may be a bad one
            self._due = min(self._due, self._windows + 1)
        self._warm[rows], self._guessing = self._windows, 0.0

    def scored_guess(self, depth: int, right: bool) -> None:
        self._chains.score(depth, self._buckets[depth], right)
        if right and not self._layer_pays:
            self._lucky, self._due = True, 0

    def scored_match(self, match: int, right: bool) -> None:
        level = _LEVELS[match]
        self._match_hits[level] = self._match_hits[level] * 0.97 + right
        self._match_trials[level] = self._match_trials[level] * 0.97 + 1
        if right and self._lookups.get(match) == 0:
            del self._lookups[match]

    @property
    def _layer_pays(self) -> bool:
        return self._chains.ask[0] <= 1

    def _review(self) -> None:
        idle = not self._layer_pays and self._timings.keys() == {1}
        self._due = self._windows + min(1 + self._windows // 16, _STALE_WINDOWS if idle else _REVIEW_WINDOWS)
        if self._timings:
            self._timing.add(self._timings)
            self._timings.clear()
            self._times = self._timing.hopes()
        self._lookups.clear()
        if self._guess_seconds:
            # Until a window has been timed, the times have no unit.
            guess = median_low(self._guess_seconds) if self._timing.has_unit else 0.1 * self._times[0]
            self._chains.plan(self._layer_windows, self._times, guess)
            self._layer_windows, self._longest_pause = 0, max(guess / self._times[0] / _PROBE_SHARE, 1)

    def _plan_lookup(self, match: int) -> int:
        """0 unless it beats the layer, or a single row. A length with few trials leans on the shorter ones."""
        shares, share, weight = [], 0.0, 1
        for hits, trials in zip(self._match_hits, self._match_trials, strict=True):
            share, weight = (hits + weight * share) / (trials + weight), 4
            shares.append(share)
        best, rate, tokens, chance = 0, self._chains.rate / self._times[0], 1.0, 1.0
        for count in range(1, len(self._times)):
            chance *= shares[_LEVELS[match + count - 1]]
            tokens += chance
            if chance <= LEAST_CHANCE:
                break
            if tokens / self._times[count] > rate:
                best, rate = count, tokens / self._times[count]
        return best
