"""Replay recorded routing through the whole expert tier, at lag 2: `python -m benchmarks.replay_tier`.

Hits are counted as in replay.py, which drives the policy alone. There is no Foresight.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from benchmarks.replay import COUNTED, SHARES, TRACES, named_trace, replay_better_lru
from greenroom.backends.cpu.dispatch import decide
from greenroom.experts import first_placement
from greenroom.experts.dispatch import Placement
from greenroom.settings import Settings
from tests.support.feeding import load
from tests.support.tiers import LateCopies, tier_for
from tests.support.tiny import write_tiny

LAG = 2
VARIANTS = {
    "pinned": {"ram_mode": "pinned"},
    "resident": {"ram_mode": "resident"},
    "pinned, share 0.5": {"ram_mode": "pinned", "pcie_frac": 0.5},
}


def model_for(trace, folder):
    """One with the trace's numbers of layers and experts. It is never run."""
    sizes = {"layers": trace.layers, "experts": trace.per_layer, "used": trace.experts.shape[1] // trace.layers}
    return load(write_tiny(folder / f"{trace.layers}.gguf", "granitemoe", hidden=64, width=32, **sizes))


def replay_tier(trace, model, slots, **chosen):
    swaps, hits = round(Settings().adapt_swaps * trace.scale), []
    with patch.object(first_placement, "load_profile", lambda model: None):
        tier = tier_for(model, executor=LateCopies(), expert_cache=slots, adapt_lag=LAG, adapt_swaps=swaps, **chosen)
    for routed in (trace.experts % trace.per_layer).astype(np.int32).reshape(-1, trace.layers, 1, model.experts_used):
        with tier.step(1) as dispatch:
            for layer, choices in enumerate(routed):
                decide(dispatch, layer, choices, None)
            hits.append(np.mean(dispatch.placement[:, 0] == Placement.SLOT))
    return np.mean(hits[COUNTED])


def main():
    print("Trace | Cached | LRU |", " | ".join(VARIANTS))
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in TRACES:
            trace = named_trace(name)
            model = model_for(trace, Path(folder))
            for slots in map(trace.slots, SHARES):
                rates = [replay_tier(trace, model, slots, **chosen) for chosen in VARIANTS.values()]
                shown = (slots / trace.expert_count, replay_better_lru(trace, slots, LAG), *rates)
                print(name, *(f"{value:.1%}" for value in shown), sep=" | ")


if __name__ == "__main__":
    main()
