"""How deep the MTP layer drafts: when a draft token is worth a row, and when another is worth computing."""

from collections.abc import Sequence
from math import inf

import numpy as np

from greenroom.settings import MAX_STEP_ROWS

EDGES = (0.25, 0.45, 0.65, 0.8, 0.93)
"""Drafts fall into buckets by the layer's own probability."""

LEAST_CHANCE = 0.1
"""Of a draft that is given a row."""

_MIDDLES = (0.15, 0.35, 0.55, 0.73, 0.87, 0.98)
_REFUSED = len(_MIDDLES)  # the bucket of drafts under `--spec-min-p`
_CHANCES = np.linspace(0, 1, 21)


class MtpDepth:
    """A chain's *chance* is that of all its drafts being accepted. The layer's probabilities only sort the drafts: how
    often each bucket comes up and is right is counted, for a chain's first drafts and for its later ones apart."""

    def __init__(self) -> None:
        self.right = [[0.0] * (_REFUSED + 1)] * 2  # by whether it is a later draft, and by bucket
        self.min_to_verify = [inf] * MAX_STEP_ROWS  # by depth: the least chance, with this draft, that pays for its row
        self.min_to_draft = [inf] * MAX_STEP_ROWS  # by depth: the least chance, so far, that pays for another draft
        self.rate = 1.0  # tokens in the time of a single row, when these are followed
        self._hits, self._trials = ([[0.0] * (_REFUSED + 1) for _ in range(2)] for _ in range(2))
        self._scored = 0  # first drafts since the last plan

    def score(self, depth: int, bucket: int | None, right: bool) -> None:
        """Of a draft that followed only right ones, with a row or without. None is the bucket under the floor."""
        self._scored += not depth
        self._trials[depth > 0][_REFUSED if bucket is None else bucket] += 1
        if right and bucket is not None:
            self._hits[depth > 0][bucket] += 1

    def plan(self, steps: int, times: Sequence[float], draft_time: float) -> None:
        """After so many `steps`. `times` are by rows - 1, and `draft_time` is that of one draft."""
        fade, self._scored = 0.996**steps * 0.993**self._scored, 0
        self._hits, self._trials = ([[n * fade for n in row] for row in table] for table in (self._hits, self._trials))
        shares = self._estimate()
        self.min_to_verify, self.min_to_draft = [inf] * MAX_STEP_ROWS, [inf] * MAX_STEP_ROWS
        if max(self.right[0]) <= LEAST_CHANCE:
            self.rate = 1.0
            return
        # Time is priced at the rate itself. `value` is the best surplus of tokens that a chain can still gain, by
        # its chance so far, worked out from the deepest draft back to the first.
        price, value = self.rate / times[0], np.zeros_like(_CHANCES)
        reached = [_CHANCES[:, None] * right for right in self.right]
        for depth in reversed(range(len(times) - 1)):
            verified = _CHANCES + value - price * (times[depth + 1] - times[depth])
            drafted = (
                np.interp(reached[depth > 0], _CHANCES, np.maximum(verified, 0)) @ shares[depth > 0]
                - price * draft_time
            )
            self.min_to_verify[depth] = max(float(np.interp(0, verified, _CHANCES, right=inf)), LEAST_CHANCE)
            self.min_to_draft[depth] = float(np.interp(0, drafted, _CHANCES, right=inf))
            value = np.maximum(drafted, 0)
        # At the true rate a step has no surplus. Divided by the longest step's time, this update never overshoots.
        longest = (times[-1] + (len(times) - 1) * draft_time) / times[0]
        self.rate += (1 + float(value[-1]) - self.rate) / longest

    def _estimate(self) -> list[list[float]]:
        """Sets `right`, and returns how often each bucket comes up. Later drafts lean on first ones, and those on the
        layer's probabilities, as far as these have come true."""
        claimed = sum(middle * trials for middle, trials in zip(_MIDDLES, self._trials[0], strict=False))
        trust = sum(self._hits[0]) / (claimed + 0.5)
        right, share = [*(min(middle * trust, 1) for middle in _MIDDLES), 0], [1 / (_REFUSED + 1)] * (_REFUSED + 1)
        self.right, shares = [], []
        for hits, trials, weight in zip(self._hits, self._trials, (1, 12), strict=True):
            total = sum(trials) + weight
            right = [(hit + 6 * prior) / (tried + 6) for hit, tried, prior in zip(hits, trials, right, strict=True)]
            share = [(tried + weight * prior) / total for tried, prior in zip(trials, share, strict=True)]
            self.right.append(right)
            shares.append(share)
        return shares
