"""How long a context and how large a prompt chunk to plan. Both take their memory from the weights."""

from collections.abc import Callable
from dataclasses import dataclass

Shape = tuple[int, int]
"""The context and the chunk."""

# From the most comfortable to the smallest. Halving the chunk halves a prompt's speed where experts cross PCIe.
LADDERS: dict[str, tuple[Shape, ...]] = {
    "cuda": (
        (65536, 4096),
        (32768, 4096),
        (32768, 2048),
        (16384, 2048),
        (16384, 1024),
        (8192, 1024),
        (8192, 512),
        (4096, 256),
    ),
    "cpu": ((65536, 256), (32768, 256), (16384, 256), (8192, 256), (4096, 256), (2048, 128)),
}
MODEST: dict[str, Shape] = {"cuda": (16384, 1024), "cpu": (16384, 256)}
"""What a model that reasons needs for a conversation. It is only given up for much speed."""

MODEST_COST = 0.15
"""The most of the smallest shape's decode speed that the modest one may cost."""

COMFORT_COST = 0.06
"""The most of the modest shape's decode speed that a larger one may cost."""

COMFORT_SLOTS = 0.25
"""The most of the modest shape's cache that a larger one may take. A small cache's hit rate falls steeply."""


@dataclass(frozen=True)
class Outcome:
    """What comes of planning with a shape."""

    tok_s: float  # 0 if it does not fit
    slots: int = 0
    all_cached: bool = False
    locked: bool = False  # the uncached experts are page-locked, so the card can fetch them
    from_disk: bool = False
    forgetful: bool = False  # the RAM that is left is too little for a prompt cache to serve follow-ups


def choose_shape(device: str, outcome_of: Callable[[Shape], Outcome]) -> Shape:
    """The smallest shape if none fits."""
    ladder = LADDERS[device]
    outcomes = {shape: outcome_of(shape) for shape in ladder}
    fastest = max(outcome.tok_s for outcome in outcomes.values())
    if not fastest:
        return ladder[-1]
    lean = ladder[ladder.index(MODEST[device]) :]
    base = next((shape for shape in lean if outcomes[shape].tok_s >= (1 - MODEST_COST) * fastest), None)
    least = outcomes[base] if base else max(outcomes.values(), key=lambda outcome: outcome.tok_s)
    affordable = [shape for shape in ladder if _is_nearly_as_good(outcomes[shape], least)]
    # A card that holds every expert needs no copy of them in RAM, which is worth a step or two.
    return next((shape for shape in affordable[:3] if outcomes[shape].all_cached), affordable[0])


def _is_nearly_as_good(outcome: Outcome, least: Outcome) -> bool:
    loses_lock = (least.locked or least.all_cached) and not (outcome.locked or outcome.all_cached)
    starts_paging = outcome.from_disk and not least.from_disk
    starves_cache = outcome.slots < (1 - COMFORT_SLOTS) * least.slots
    forgets = outcome.forgetful and not least.forgetful
    is_slower = outcome.tok_s < (1 - COMFORT_COST) * least.tok_s
    return not (loses_lock or starts_paging or starves_cache or forgets or is_slower)
