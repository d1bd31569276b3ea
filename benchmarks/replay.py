#!/usr/bin/env python3
"""Replay recorded routing through the cache's policy, and through LRU and Belady's rule at equal slots.

A hit is an expert that was in the cache before its token began. All three load only between tokens, at lag 1 unless a
column says otherwise, and LRU and Belady as much as they like. LRU is the better of one list for all layers and one
for each. Belady keeps, of what is cached or was just used, whatever is needed soonest. Misses, swaps and the limit on
swaps are a token's, scaled to the real model's 480 lookups. The first 100 tokens only warm the caches.

A trace's `routed` is (tokens, layers, used). granite-routing.npz is Granite's on six prompts in three languages, and
standin-routing.npz comes from record_routing.py.
"""

import argparse
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from greenroom.experts.policy import DecayedLfu
from greenroom.settings import Settings

TRACES = {"stand-in": "standin-routing.npz", "Granite": "granite-routing.npz"}
SHARES = (0.125, 0.2, 0.25, 0.5)
COUNTED = slice(100, None)
REAL_LOOKUPS = 480


@dataclass(frozen=True)
class Trace:
    experts: np.ndarray  # (tokens, layers * used), numbered over all layers
    layers: int
    per_layer: int

    @property
    def expert_count(self) -> int:
        return self.layers * self.per_layer

    @property
    def scale(self) -> float:
        """This model's lookups a token, as a share of the real model's."""
        return self.experts.shape[1] / REAL_LOOKUPS

    def slots(self, share: float) -> int:
        """Rounded to a whole number for each layer, so that both kinds of LRU have as many as the policy."""
        return round(share * self.per_layer) * self.layers


def load_trace(path: Path) -> Trace:
    with np.load(path) as file:
        routed = file["routed"].astype(np.int64)
    tokens, layers, _ = routed.shape
    per_layer = int(routed.max()) + 1
    return Trace((routed + np.arange(layers)[:, None] * per_layer).reshape(tokens, -1), layers, per_layer)


def named_trace(name: str) -> Trace:
    return load_trace(Path(__file__).with_name(TRACES[name]))


def replay_policy(trace: Trace, usage: DecayedLfu, slots: int, limit: int, lag: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's hit rate and swaps. A victim goes at once; an expert chosen after token t serves from t + lag."""
    ready = np.zeros(trace.expert_count, bool)
    ready[usage.hottest(np.arange(trace.expert_count), slots)] = True
    absent = ~ready
    under_way = deque([np.empty(0, np.int64)] * lag)
    hits, swaps = [], []
    for experts in trace.experts:
        ready[under_way.popleft()] = True
        hits.append(ready[experts].mean())
        usage.note(experts)
        cached = np.flatnonzero(ready)
        victims, incoming = usage.choose_swaps(cached, absent, limit)
        ready[cached[victims]], absent[cached[victims]], absent[incoming] = False, True, False
        under_way.append(incoming)
        swaps.append(len(incoming))
        usage.age()
    return np.array(hits), np.array(swaps)


def replay_lru(trace: Trace, slots: int, lists: int, lag: int = 1) -> np.ndarray:
    """Each token's hit rate. Within a token, a layer's best-ranked expert counts as its latest."""
    last_use, due = np.full(trace.expert_count, -1), np.zeros(trace.expert_count, np.int64)
    order = np.arange(trace.experts.shape[1]).reshape(trace.layers, -1)[:, ::-1].ravel()
    length, hits = slots // lists, []
    for token, experts in enumerate(trace.experts):
        oldest_kept = np.partition(last_use.reshape(lists, -1), -length)[:, -length].clip(0)
        listed = last_use[experts] >= oldest_kept[experts * lists // trace.expert_count]
        hits.append(np.mean(listed & (due[experts] <= token)))
        last_use[experts], due[experts[~listed]] = token * len(order) + order, token + lag
    return np.array(hits)


def replay_better_lru(trace: Trace, slots: int, lag: int = 1, counted: slice = COUNTED) -> float:
    """The hit rate of one list for all layers or of one for each, whichever is higher."""
    return max(replay_lru(trace, slots, lists, lag)[counted].mean() for lists in (1, trace.layers))


def replay_belady(trace: Trace, slots: int) -> np.ndarray:
    """Each token's hit rate."""
    next_use = np.full(trace.expert_count, len(trace.experts))
    following = np.empty_like(trace.experts)
    for token in reversed(range(len(trace.experts))):
        following[token] = next_use[trace.experts[token]]
        next_use[trace.experts[token]] = token
    cached = np.zeros(trace.expert_count, bool)
    hits = []
    for experts, then in zip(trace.experts, following, strict=True):
        hits.append(cached[experts].mean())
        cached[experts], next_use[experts] = True, then
        held = np.flatnonzero(cached)
        cached[held[np.argsort(next_use[held], kind="stable")[slots:]]] = False
    return np.array(hits)


def print_rows(name: str, trace: Trace, args: argparse.Namespace) -> None:
    counted = slice(len(trace.experts) // 2, None) if args.second_half else COUNTED
    limit = round(args.swaps * trace.scale)

    def policy(slots: int, lag: int) -> tuple[float, float]:
        hits, swaps = replay_policy(trace, DecayedLfu(trace.layers, trace.per_layer, args.decay), slots, limit, lag)
        return hits[counted].mean(), swaps[counted].mean() / trace.scale

    for share in SHARES:
        slots = trace.slots(share)
        lru, late_lru = (replay_better_lru(trace, slots, lag, counted) for lag in (1, args.lag))
        belady = replay_belady(trace, slots)[counted].mean()
        (rate, swaps), (late_rate, _) = policy(slots, 1), policy(slots, args.lag)
        print(
            f"| {name} | {slots / trace.expert_count:.1%} | {lru:.1%} | {rate:.1%} | {belady:.1%} "
            f"| {(rate - lru) / (belady - lru):.0%} | {(1 - lru) * REAL_LOOKUPS:.0f} | {swaps:.0f} "
            f"| {late_lru:.1%} | {late_rate:.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path, help="instead of the two beside this script")
    parser.add_argument("--decay", type=float, default=Settings().adapt_decay)
    parser.add_argument("--swaps", type=int, default=Settings().adapt_swaps, help="the most after each token")
    parser.add_argument("--lag", type=int, choices=range(2, 9), default=2, help="of the last two columns")
    parser.add_argument("--second-half", action="store_true", help="count only the part not used for tuning")
    args = parser.parse_args()
    heads = ["Trace", "Cached", "LRU", "Greenroom", "Belady", "Of the way", "LRU's misses", "Greenroom's swaps"]
    heads += [f"LRU, lag {args.lag}", f"Greenroom, lag {args.lag}"]
    print("|", " | ".join(heads), "|")
    print("|---|" + "---:|" * (len(heads) - 1))
    traces = {path.stem: load_trace(path) for path in args.traces} or {name: named_trace(name) for name in TRACES}
    for name, trace in traces.items():
        print_rows(name, trace, args)


if __name__ == "__main__":
    main()
