#!/usr/bin/env python3
"""What lag, the PCIe share and Foresight each gain on the stand-in, at equal total slots. Prints a table.

A host's speed drifts by more than some of these differences. So several engines are loaded at once, sharing one copy
of the experts in RAM, and take turns at decoding the same few tokens. Two engines with equal settings can differ too,
so each round loads new ones, in a new order. It needs about 11 GiB of VRAM for each variant.
"""

import argparse
import gc
import hashlib
import random
import time
from contextlib import ExitStack
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import mean, stdev
from unittest.mock import patch

import torch

from benchmarks.engines import load, side_by_side
from greenroom.backends.cuda.decode_ops import DecodeOps
from greenroom.cli.terminal import counted_since
from greenroom.experts.counters import Counters
from greenroom.generation.sampling import GREEDY
from greenroom.settings import Settings
from greenroom.weights.gguf import GgufFile

COMMON = {"max_context": 4096, "prefill": 1024, "ram_mode": "pinned"}
NO_SHARE, GOVERNED = {"pcie_frac": 0.0, "foresight_slots": 0}, {"foresight_slots": 2}
# What is not named is the planner's.
VARIANTS = {
    "swaps": NO_SHARE,
    "lag-1": NO_SHARE | {"adapt_lag": 1},
    "nowait": NO_SHARE | {"adapt_lag": "nowait"},
    "share": {"foresight_slots": 0, "pcie_frac": None},
    "foresight": GOVERNED,
    "forced": GOVERNED | {"foresight_budget": 96},
    "wrong-router": GOVERNED,
}
WARM_UP, TURN = 96, 16  # tokens


@dataclass(frozen=True)
class Run:
    """One engine's turns."""

    settings: Settings
    seconds: float
    counted: Counters
    logits: bytes  # a digest


def wrong_router(ops, block):
    """That of a layer far away, whose choices are as good as random."""
    return ops.model.layers[block.layer - 9].moe.router if block else None


def take_turns(file, names, link_limit, turns, seed):
    order, engines, replies = random.Random(seed), {}, {}
    first = order.randrange(1000, 28000)
    with ExitStack() as stack:
        for name in order.sample(names, len(names)):
            router = wrong_router if name == "wrong-router" else DecodeOps.prefetch_router
            with patch.object(DecodeOps, "prefetch_router", router):
                engines[name] = stack.enter_context(load(file, 4900, link_limit=link_limit, **COMMON | VARIANTS[name]))
            replies[name] = engines[name].generate(range(first, first + 48), None, GREEDY)
            for _ in range(WARM_UP):
                next(replies[name])
        before = {name: engine.counters for name, engine in engines.items()}
        seconds, digests = dict.fromkeys(names, 0.0), {name: hashlib.sha256() for name in names}
        for _ in range(turns):
            for name in order.sample(names, len(names)):
                next(replies[name])  # wakes the pool, and completes the copies that the other turns left time for
                start = time.perf_counter()
                last = [next(replies[name]) for _ in range(TURN)][-1]
                seconds[name] += time.perf_counter() - start
                digests[name].update(last.logits)
                time.sleep(0.005)  # lets its copies end
        return {
            name: Run(
                engine.settings, seconds[name], counted_since(engine.counters, before[name]), digests[name].digest()
            )
            for name, engine in engines.items()
        }


def baseline(settings, names):
    """Foresight is compared with the variant that lacks nothing else."""
    return "share" if settings.foresight_slots and settings.pcie_frac is None and "share" in names else names[0]


def print_row(name, rounds, turns):
    runs = [each[name] for each in rounds]
    chosen, total = runs[0].settings, sum(run.seconds for run in runs)
    base = baseline(chosen, list(rounds[0]))
    gains = [each[base].seconds / each[name].seconds - 1 for each in rounds]

    def a_token(counter):
        return mean(getattr(run.counted, counter) for run in runs) / (turns * (TURN + 1))

    places = map(a_token, ("cache_hits", "foresight_hits", "pcie_fetches", "cpu_experts"))
    cells = (
        name,
        f"{chosen.adapt_lag}, {chosen.adapt_swaps}, {chosen.pcie_frac}",
        f"{len(runs) * turns * TURN / total:.1f}",
        f"{mean(gains):+.1%} ± {stdev(gains) / sqrt(len(gains)):.1%} on {base}",
        f"{min(gains):+.1%} to {max(gains):+.1%}",
        ", ".join(f"{count:.0f}" for count in places),
        f"{a_token('foresight_copies'):.1f}",
        f"{sum(run.counted.swap_wait_ms for run in runs) / 1e3 / total:.2%}",
        "same" if all(each[name].logits == each[base].logits for each in rounds) else "DIFFERENT",
    )
    print(" | ".join(cells), flush=True)


def compare(file, names, link_limit, round_count, turns):
    rounds = []
    for seed in range(round_count):
        runs = take_turns(file, names, link_limit, turns, seed)
        rounds.append({name: runs[name] for name in names})
        print(f"Round {seed + 1}, s:", *(f"{name} {runs[name].seconds:.3f}" for name in names), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    print(f"\nLink limit {link_limit}. Counts are for a token. A gain is the rounds' mean, with its standard error.")
    print("variant | lag, swaps, share | tok/s | gain | range | cache, Foresight, PCIe, CPU | copies | waits | logits")
    for name in names:
        print_row(name, rounds, turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--links", nargs="+", default=["full", "6"], help="limits in GB/s, or 'full'")
    parser.add_argument(
        "--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS, help="the first is the baseline"
    )
    parser.add_argument("--rounds", type=int, default=4, choices=range(2, 100), metavar="N")
    parser.add_argument("--turns", type=int, default=32, help="of each engine")
    args = parser.parse_args()
    file = GgufFile(args.model)
    with side_by_side():
        for link in args.links:
            compare(file, args.variants, None if link == "full" else float(link), args.rounds, args.turns)


if __name__ == "__main__":
    main()
