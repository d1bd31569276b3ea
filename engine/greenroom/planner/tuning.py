"""The search of `greenroom tune`: which alternatives to a plan's settings are timed, and in what order."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, isclose

from greenroom.errors import UserError
from greenroom.hardware.description import Hardware
from greenroom.models.blocks import Model
from greenroom.planner.search import plan
from greenroom.progress import Progress

LEAST_GAIN = 0.03
TRIAL_PCIE_FRAC, TRIAL_FORESIGHT_SLOTS = 0.2, 2
SAME_CACHE = 0.01  # an alternative is planned afresh, which can move the cache's size by a few slots

Changes = Mapping[str, object]


@dataclass(frozen=True)
class Trial:
    settings: Changes
    gain: float  # at its first timing


@dataclass(frozen=True)
class Tuned:
    settings: dict[str, object]  # only those that gained
    gain: float  # 0.05: 5% more tokens a second
    tried: list[Trial]
    untried: list[Changes]  # for lack of time


def alternatives(hardware: Hardware, model: Model, overrides: Mapping[str, object]) -> list[Changes]:
    """One setting each, the likeliest to gain first. A setting that was given stays as it is."""
    planned = plan(hardware, model, overrides).settings
    on_gpu, misses = bool(planned.gpus), planned.expert_cache < model.expert_count
    fetches = on_gpu and misses and planned.ram_mode != "mmap"
    swaps = misses and planned.expert_cache > 0 and planned.adapt_swaps > 0
    candidates: list[tuple[bool, str, object]] = [
        (misses or not on_gpu, "pool_workers", max(planned.pool_workers + on_gpu, hardware.physical_cores - on_gpu)),
        (fetches, "pcie_frac", TRIAL_PCIE_FRAC if planned.pcie_frac == 0 else 0.0),
        (fetches, "foresight_slots", 0 if planned.foresight_slots else TRIAL_FORESIGHT_SLOTS),
        (swaps, "adapt_lag", "nowait"),
        (swaps, "adapt_swaps", max(1, planned.adapt_swaps // 2)),
        (misses or not on_gpu, "pool_workers", max(1, planned.pool_workers * 2 // 3)),
    ]
    found: list[Changes] = []
    for matters, name, value in candidates:
        if matters and overrides.get(name) is None and value != getattr(planned, name):
            with suppress(UserError):  # such as Foresight in a cache that is too small
                other = plan(hardware, model, {**overrides, name: value})
                if other.fits and isclose(other.settings.expert_cache, planned.expert_cache, rel_tol=SAME_CACHE):
                    found.append({name: value})
    return found


def search(
    options: Sequence[Changes], tok_s: Callable[[Changes], float], has_time: Callable[[], bool], progress: Progress
) -> Tuned:
    """A PC's speed drifts, so each timing is compared with the plan's own on both sides of it.

    What seems to gain is timed twice more on top of what has been kept, and must gain both times.
    """
    if not options:
        return Tuned({}, 0.0, [], [])
    done, total = 0, 1 + len(options) + ceil(len(options) / 2) + 3

    def timed(changes: Changes) -> float:
        nonlocal done
        progress("Timing the alternatives", done, max(total, done + 1))
        done += 1
        return tok_s(changes)

    gains: list[tuple[float, Changes]] = []
    before = timed({})
    while pair := options[len(gains) : len(gains) + 2]:
        if gains and not has_time():
            break
        rates, after = [timed(option) for option in pair], timed({})
        for place, (option, rate) in enumerate(zip(pair, rates, strict=True), 1):
            gains.append((rate / (before + (after - before) * place / (len(pair) + 1)) - 1, option))
        before = after

    kept: dict[str, object] = {}
    factor = 1.0
    for rank, (seeming, option) in enumerate(sorted(gains, key=lambda pair: -pair[0])):
        if seeming <= LEAST_GAIN or (rank and not has_time()):
            break
        if not option.keys() & kept.keys():
            first, without, second = timed({**kept, **option}), timed(kept), timed({**kept, **option})
            if min(first, second) > without * (1 + LEAST_GAIN):
                kept, factor = {**kept, **option}, factor * (first + second) / 2 / without
    progress("Timing the alternatives", max(total, done), max(total, done))
    tried = [Trial(option, round(gain, 3)) for gain, option in gains]
    return Tuned(kept, round(factor - 1, 3), tried, list(options[len(gains) :]))
