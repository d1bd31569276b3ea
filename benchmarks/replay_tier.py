"""Replay recorded routing through the whole expert tier, at lag 2: `python -m benchmarks.replay_tier`.

For every 100 lookups of accepted rows, it prints the steps' distinct misses / the copies that the tier makes between
steps, write-backs included. A miss is an expert that had no slot when its step began. With drafts a step accepts 2.8
rows on average, and ends with a wrong draft unless it accepts 4.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from benchmarks.replay import TRACES, named_trace
from greenroom.backends.cpu.dispatch import decide
from greenroom.experts import first_placement
from greenroom.settings import Settings
from tests.support.feeding import load
from tests.support.tiers import LateCopies, tier_for
from tests.support.tiny import write_tiny

LAG, MOST_ROWS = 2, 4
SHARES = {"stand-in": (0.1, 0.2), "Granite": (0.5, 0.625)}
FETCHING = {"pcie_frac": 0.5, "foresight_slots": 2, "foresight_budget": 10**6}
VARIANTS = {
    "CPU": {},
    "fetching": FETCHING,
    "CPU, drafts": {"drafts": True},
    "fetching, drafts": FETCHING | {"drafts": True},
    "the same, resident": FETCHING | {"drafts": True, "ram_mode": "resident"},
}


def model_for(trace, folder):
    """One with the trace's numbers of layers and experts. It is never run."""
    sizes = {"layers": trace.layers, "experts": trace.per_layer, "used": trace.experts.shape[1] // trace.layers}
    return load(write_tiny(folder / f"{trace.layers}.gguf", "granitemoe", hidden=64, width=32, **sizes))


def steps_of(trace, drafts):
    """Yields a step's accepted tokens, and its routing and the look-ahead's guesses as (layers, rows, used)."""
    guessed, rejected, guessed_rejected = (trace.extras[name] for name in ("guessed", "rejected", "guessed_rejected"))
    routed, rng, start = (trace.experts % trace.per_layer).reshape(guessed.shape), np.random.default_rng(0), 0
    while (end := start + (min(rng.integers(1, 6), MOST_ROWS) if drafts else 1)) <= len(routed):
        wrong = slice(end - (drafts and end - start < MOST_ROWS), end)
        pairs = (routed, rejected), (guessed, guessed_rejected)
        rows = [np.concatenate([right[start:end], other[wrong]]) for right, other in pairs]
        yield range(start, end), *(each.swapaxes(0, 1).astype(np.int32) for each in rows)
        start = end


def replay_tier(trace, model, slots, drafts=False, **chosen):
    """Misses and copies, as shares of the lookups."""
    swaps, counted = round(Settings.adapt_swaps * trace.scale), []
    with patch.object(first_placement, "load_profile", lambda model: None):
        tier = tier_for(model, executor=LateCopies(), expert_cache=slots, adapt_lag=LAG, adapt_swaps=swaps, **chosen)
    with patch.object(tier.copies, "add", wraps=tier.copies.add) as add:
        for tokens, routed, guessed in steps_of(trace, drafts):
            with tier.step(routed.shape[1]) as dispatch:
                misses = sum(np.count_nonzero(dispatch.table[at, np.unique(own)] == 0) for at, own in enumerate(routed))
                for layer, choices in enumerate(routed):
                    decide(dispatch, layer, choices, guessed[layer + 1] if layer + 1 < trace.layers else None)
            if tokens.start >= trace.counted.start:
                counted.append((len(tokens), misses, sum(len(call.args[0].slots) for call in add.call_args_list)))
            add.reset_mock()
    tokens, *totals = np.sum(counted, 0)
    return np.array(totals) / (tokens * trace.experts.shape[1])


def main():
    print("Trace | Cached |", " | ".join(VARIANTS))
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in TRACES:
            trace = named_trace(name)
            model = model_for(trace, Path(folder))
            for slots in map(trace.slots, SHARES[name]):
                results = (100 * replay_tier(trace, model, slots, **chosen) for chosen in VARIANTS.values())
                shown = (f"{misses:.1f} / {copies:.1f}" for misses, copies in results)
                print(name, f"{slots / trace.expert_count:.1%}", *shown, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
