"""The cache's eviction policy, LFU with decay: slots go to the experts with the highest decayed count of uses.

The constants were chosen on replays of Granite's routing and the stand-in's. benchmarks/replay_tier.py judges them.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

RATIO, MARGIN = 1.5, 1.0
"""To be worth a copy over PCIe, an expert's count must exceed its victim's times the ratio, plus the margin.
Near-equals would only trade places for ever: the ratio parts those used often, whose counts are noisy, and the margin
those hardly used. An expert that is in VRAM already need only exceed its victim's."""

WRITE_BACK_RATIO = 1.35
"""To be worth a write-back, an expert must be this many times less wanted than one that could leave without."""

USED_AGAIN, USED_OFTEN = 4.0, 5.5
"""Between the count that one use leaves and that of two in a row, and between that and the count of three."""

# A count is the sum of three, each with its weight and with a power of `decay` as its own decay. The fast one follows
# the last few tokens, the main one the passage, and the slow one orders the experts that the others have forgotten.
_FAST, _MAIN, _SLOW = range(3)
_WEIGHTS = (2.0, 1.0, 0.02)
_POWERS = (14.0, 1.0, 0.1)

_REPEAT = np.float32(0.3)  # what a step's further uses of an expert count, since one miss would serve them all
_RECENT = 0.1  # the main count that earns a vacant slot: at a decay of 0.95, one use in the last 45 rounds
_NEGLIGIBLE = 0.01  # a prompt's token whose uses have decayed to this is left out
_PRIOR = 0.4  # what a profile adds at most, so that one use in the conversation outweighs it
_PRIOR_HALFWAY = 4  # an expert with this many times the mean use gets half of that
_PROFILE_USES = 200  # a profile's mean is scaled down to this, so that later runs can still change it
_FLOOR = np.float32(1e-9)  # keeps idle counts out of the subnormal range, where arithmetic is slow
_ALL, _NOBODY = slice(None), np.empty(0, np.int64)


class DecayedLfu:
    """Experts are numbered `layer * experts_per_layer + index`. `counts` is up to date after every call."""

    def __init__(self, layers: int, experts_per_layer: int, decay: float, profile: Floats | None = None) -> None:
        self._per_layer, size = experts_per_layer, layers * experts_per_layer
        self._weights = np.array(_WEIGHTS, np.float32)[:, None]
        self._decays = decay ** np.array(_POWERS)[:, None]
        self.more_than_one_use = USED_AGAIN * float(np.average(self._decays.ravel(), weights=_WEIGHTS))  # after `age`
        self._parts = np.zeros((len(_WEIGHTS), size), np.float32)  # weighted, as of the last `age`
        self._fresh = np.zeros(size, np.float32)  # uses since then. `note` is in a hurry, so `age` sorts them in
        self._lasting = np.zeros(size) if profile is None else profile.astype(np.float64).reshape(size)
        # Where nothing is known, a slight slope spreads the cache evenly over the layers.
        self._parts[_SLOW] = np.tile(np.linspace(1e-3, 1e-4, experts_per_layer), layers)
        known = self._lasting > 0
        uses = self._lasting[known]
        self._parts[_SLOW, known] = 1e-3 + _PRIOR * uses / (uses + _PRIOR_HALFWAY * self._lasting.mean())
        self.counts: Floats = self._parts.sum(axis=0)

    def note(self, experts: Integers) -> None:
        """Count a step's uses. An expert may be named more than once."""
        before = self._fresh[experts]
        self._fresh[experts] = before + (1 - _REPEAT)
        np.add.at(self._fresh, experts, _REPEAT)
        self.counts[experts] += (self._fresh[experts] - before) * np.float32(sum(_WEIGHTS))

    def age(self, rounds: float = 1, experts: slice = _ALL) -> None:
        parts, fresh = self._parts[:, experts], self._fresh[experts]
        self._lasting[experts] += fresh
        parts += self._weights * fresh
        fresh.fill(0)
        parts *= (self._decays**rounds).astype(np.float32)
        parts += _FLOOR
        parts.sum(axis=0, out=self.counts[experts])

    def note_prompt(self, routed: NDArray[np.integer[Any]], rounds_per_token: float, first_layer: int = 0) -> None:
        """Count some layers' uses as if their tokens had been decoded one by one. `routed` is (layers, tokens, used),
        and numbered within a layer.

        They stay out of the profile, where one long document would outweigh many replies.
        """
        layers, tokens, _ = routed.shape
        experts = slice(first_layer * self._per_layer, (first_layer + layers) * self._per_layer)
        self.age(tokens * rounds_per_token, experts)
        parts, starts = self._parts[:, experts], np.arange(layers)[:, None, None] * self._per_layer
        for part, weight, decay in zip(parts, _WEIGHTS, self._decays.ravel().tolist(), strict=True):
            left = _left_of_uses(decay, tokens, rounds_per_token)
            recent = routed[:, tokens - len(left) :] + starts
            by_use = np.broadcast_to(weight * left[:, None], recent.shape)
            part += np.bincount(recent.ravel(), by_use.ravel(), len(part))
        parts.sum(axis=0, out=self.counts[experts])

    def profile(self) -> Floats:
        """Each expert's long-term use, this run's and the given profile's together, for the next run to start from."""
        uses = self._lasting + self._fresh
        return (uses / max(1.0, float(uses.mean()) / _PROFILE_USES)).astype(np.float32)

    def hottest(self, experts: Integers, count: int) -> Integers:
        """Positions in `experts` of the `count` most wanted, the most wanted first."""
        return _lowest(-self.counts[experts], count)

    def coldest(self, experts: Integers, count: int) -> Integers:
        """Positions in `experts` of the `count` least wanted, the least wanted first."""
        return _lowest(self.counts[experts], count)

    def choose_swaps(
        self, cached: Integers, absent: NDArray[np.bool_], limit: int, vacancies: int = 0, fetched: Integers = _NOBODY
    ) -> tuple[Integers, Integers]:
        """Victims, as positions in `cached`, and the experts that join the cache, the most deserving first: up to
        `limit` that are `absent`, and any number of the `fetched`, which are in VRAM already.

        The first `vacancies` of those need no victim, only to have been asked for recently. Each of the others
        replaces the next victim. `cached` need hold only the coldest.
        """
        if vacancies:
            wanted = self._parts[_MAIN] + self._fresh > _RECENT
        else:
            wanted = self.counts > self.counts[cached].min(initial=np.inf) * RATIO + MARGIN
        wanted[fetched] = False
        return self.choose_swaps_among(cached, np.flatnonzero(wanted & absent), limit, vacancies, fetched)

    def choose_swaps_among(
        self, cached: Integers, absent: Integers, limit: int, vacancies: int, fetched: Integers = _NOBODY
    ) -> tuple[Integers, Integers]:
        """The same for a few distinct `absent` experts, all asked for recently."""
        incoming = np.concatenate((fetched, absent[self.hottest(absent, limit)]))
        bids = self.counts[incoming]
        bids[len(fetched) :] = (bids[len(fetched) :] - MARGIN) / RATIO
        order = (-bids).argsort()
        victims = self.coldest(cached, max(0, len(order) - vacancies))
        wins = int(np.count_nonzero(bids[order[vacancies:][: len(victims)]] > self.counts[cached[victims]]))
        return victims[:wins], incoming[order[: vacancies + wins]]


@lru_cache(8)
def _left_of_uses(decay: float, tokens: int, rounds_per_token: float) -> NDArray[np.float64]:
    """For a prompt's last tokens, as far back as it is not negligible. Every layer asks for the same."""
    left: NDArray[np.float64] = decay ** (np.arange(tokens)[::-1] * rounds_per_token)
    return left[left >= _NEGLIGIBLE]


def _lowest(values: Floats, count: int) -> Integers:
    if count >= len(values):
        return values.argsort()
    chosen = values.argpartition(count)[:count]
    return chosen[values[chosen].argsort()]
