"""The share of the routed experts that a cache of some size holds when they are needed."""

from typing import Any

import numpy as np

from greenroom.models.blocks import Model
from greenroom.settings import Settings

# The share of experts cached and the hit rate, as published for Qwen3.8-Flash-Next. The adaptive ones below an eighth
# are from replays of the stand-in's routing.
ADAPTIVE_HITS = (0, 0.01, 0.02, 0.04, 0.0625, 0.085, 0.125, 0.25, 0.5, 1), (
    0, 0.15, 0.24, 0.38, 0.49, 0.56, 0.67, 0.81, 0.92, 1,
)  # fmt: skip
# A model whose tokens use more of its experts than Flash-Next's hits less. The adaptive rates are raised to a power,
# which grows with that share. From the figures published for other families, and Granite's routing.
USED_SHARE, POWER_BY_USED_SHARE = 0.02, 7
STATIC_HITS = (0, 0.06, 0.13, 0.29, 1), (0, 0.17, 0.30, 0.52, 1)
# Experts that join the cache for each lookup, and the share of those hit rates that is left. From the same replays.
FEW_SWAPS = (0, 0.025, 0.05, 0.11, 0.2), (0.5, 0.8, 0.9, 0.96, 1)
FEW_MISSES = 0.12  # a cache that misses less needs proportionally fewer swaps
# So does a model whose tokens use more than this share of its experts, by this power. From the acted RTX 2060 Super.
HIGH_USED_SHARE, HIGH_USED_POWER = 0.03, 1.7
PROMOTED = 0.1  # the fetched experts that join the cache besides, with no copy, for each lookup
REUSED = 0.06  # the share of the misses that the last step's copies serve
STALE_MISSES = 0.08  # what each of up to 3 draft tokens adds to the misses, as the cache lags by more tokens

# As published for Qwen3.8-Flash-Next, steps of 1 to 4 rows need these multiples of one row's experts and of its misses.
# Longer steps are extrapolated.
EXPERTS_BY_ROWS = 1, 1.75, 2.4, 3.05, 3.6, 4.1, 4.5, 4.9

Numbers = Any
"""A float, or an array of them for several choices at once."""


def lookups(model: Model, rows: int = 1) -> float:
    """The distinct experts of a decode step."""
    return len(model.routed_layers) * model.experts_used * (1 if model.is_dense else EXPERTS_BY_ROWS[rows - 1])


def hit_rate(model: Model, slots: float, adaptive: bool = True) -> float:
    if model.is_dense:
        return slots / model.expert_count
    hits = float(np.interp(slots / model.expert_count, *(ADAPTIVE_HITS if adaptive else STATIC_HITS)))
    if adaptive:
        hits **= 1 + POWER_BY_USED_SHARE * max(0, _used_share(model) - USED_SHARE)
    return min(hits, slots / lookups(model))


def hit_rate_at(model: Model, slots: int, swaps_per_step: Numbers, rows: int, fetching: float = 0) -> Numbers:
    """`fetching` is 1 for steps that can fetch any miss over fast PCIe, and 0 for those that fetch none."""
    static = hit_rate(model, slots, adaptive=False)
    if static == 1 or model.is_dense or not np.any(swaps_per_step):
        return static
    hits, rounds = hit_rate(model, slots), np.minimum(swaps_per_step, 1)
    joining = swaps_per_step / lookups(model, rows) + PROMOTED * fetching * rounds
    worth = max(1, FEW_MISSES / (1 - hits), (_used_share(model) / HIGH_USED_SHARE) ** HIGH_USED_POWER)
    kept = np.interp(joining * worth, *FEW_SWAPS)
    misses = (1 - hits * kept) * (1 + STALE_MISSES * min(rows - 1, 3)) * (1 - REUSED * fetching)
    return np.maximum(1 - misses, static)


def expected_hit_rate(model: Model, settings: Settings) -> float:
    fetches = settings.device == "cuda" and settings.pcie_frac != 0
    return float(hit_rate_at(model, settings.expert_cache, settings.adapt_swaps / settings.adapt_every, 1, fetches))


def _used_share(model: Model) -> float:
    return model.experts_used / model.experts_per_layer
