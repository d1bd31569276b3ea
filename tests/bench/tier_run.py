#!/usr/bin/env python3
"""What lag, the PCIe share and Foresight each gain on the stand-in, at equal total slots. Prints a table.

A host's speed drifts by more than some of these differences. So several engines are loaded at once, sharing one copy
of the experts in RAM, and take turns at decoding the same few tokens. It needs about 11 GiB of VRAM for each.
"""

import argparse
import hashlib
import random
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import quantiles
from unittest.mock import patch

from engines import load, side_by_side

from greenroom.backends.cuda.window import WindowOps
from greenroom.cli.terminal import counted_since
from greenroom.generation.sampling import GREEDY
from greenroom.weights.gguf import GgufFile

COMMON = {"max_context": 4096, "prefill": 1024, "ram_mode": "pinned"}
NO_SHARE, GOVERNED = {"pcie_frac": 0.0, "foresight_slots": 0}, {"foresight_slots": 2}
FORCED = GOVERNED | {"foresight_budget": 96}
# What is not named is the planner's. The first is the one that the others are compared with.
VARIANTS = {
    "swaps alone": NO_SHARE,
    "lag 1": {**NO_SHARE, "adapt_lag": 1},
    "nowait": {**NO_SHARE, "adapt_lag": "nowait"},
    "share, governed": {"foresight_slots": 0, "pcie_frac": None},
    "the same again": {"foresight_slots": 0, "pcie_frac": None},  # shows what a difference is worth
    "Foresight, governed": GOVERNED,
    "Foresight, forced": FORCED,
    "poor predictions, governed": GOVERNED,
}
WARM_UP, TURN = 96, 16  # tokens


def wrong_router(ops, block):
    """That of a layer far away, whose choices are as good as random."""
    return ops.model.layers[block.layer - 9].moe.router if block else None


def compare(file, variants, link_limit, turns):
    with ExitStack() as stack:
        engines, replies = {}, {}
        for name, wishes in variants.items():
            router = wrong_router if name.startswith("poor") else WindowOps.foreseeing_router
            with patch.object(WindowOps, "foreseeing_router", router):
                engines[name] = stack.enter_context(load(file, 4900, link_limit=link_limit, **COMMON | wishes))
            replies[name] = engines[name].generate(range(1000, 1048), None, GREEDY)
            for _ in range(WARM_UP):
                next(replies[name])
        before = {name: engine.counters for name, engine in engines.items()}
        seconds, digests = {name: [] for name in engines}, {name: hashlib.sha256() for name in engines}
        order = random.Random(0)
        for _ in range(turns):
            for name, reply in order.sample(list(replies.items()), len(replies)):
                next(reply)  # wakes the pool, and lands the copies that had all the other turns to finish in
                start = time.perf_counter()
                last = [next(reply) for _ in range(TURN)][-1]
                seconds[name].append(time.perf_counter() - start)
                digests[name].update(last.logits)
                time.sleep(0.005)  # lets its copies end

        print(f"\nLink limit {link_limit}. Counts are for a token; the gain's quartiles are over the turns.")
        print("variant | lag, swaps, share | tok/s | gain | cache, Foresight, PCIe, CPU | copies | waiting | logits")
        for name, engine in engines.items():
            done, tokens, total = counted_since(engine.counters, before[name]), turns * (TURN + 1), sum(seconds[name])
            baseline = next(iter(seconds.values()))
            low, _, high = quantiles([first / mine - 1 for first, mine in zip(baseline, seconds[name], strict=True)])
            chosen = engine.settings
            places = (done.cache_hits, done.foresight_hits, done.pcie_fetches, done.cpu_experts)
            print(
                f"{name} | {chosen.adapt_lag}, {chosen.adapt_swaps}, {chosen.pcie_frac} | {turns * TURN / total:.1f} | "
                f"{sum(baseline) / total - 1:+.1%} ({low:+.1%} to {high:+.1%}) | "
                f"{', '.join(f'{count / tokens:.0f}' for count in places)} | {done.foresight_copies / tokens:.1f} | "
                f"{done.swap_wait_ms / 1e3 / total:.1%} | {digests[name].hexdigest()[:8]}",
                flush=True,
            )
        for name, engine in engines.items():
            state = engine._backend.describe()["tier"]["governor"]
            print(name, *(f"{key}={value:.3g}" for key, value in state.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--links", nargs="+", default=["full", "6"], help="limits in GB/s, or 'full'")
    parser.add_argument("--turns", type=int, default=48)
    args = parser.parse_args()
    file = GgufFile(args.model)
    with side_by_side():
        for link in args.links:
            compare(file, VARIANTS, None if link == "full" else float(link), args.turns)


if __name__ == "__main__":
    main()
