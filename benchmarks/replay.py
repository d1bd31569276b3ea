#!/usr/bin/env python3
"""Replay recorded routing through the cache's policy, and through LRU and Belady's rule at equal slots.

A hit is an expert that was in the cache before its token began. In the first columns every miss is fetched, and each
rule decides what to keep: Belady's keeps whatever is needed soonest. In the last, misses run on the CPU, and the cache
copies what it wants with a lag. LRU is the better of one list for all layers and one for each. Copies are a share of
the lookups. Only a trace's second half counts.

A trace is a file from record_routing.py, or a `route_trace v1` CSV from github.com/Helldez/BigMoeOnEdge.
"""

import argparse
import csv
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from greenroom.experts.policy import DecayedLfu
from greenroom.settings import Settings

TRACES = {"stand-in": "standin-routing.npz", "Granite": "granite-routing.npz"}
SHARES = (0.125, 0.25, 0.5)
CSV_COLUMNS = "turn", "step", "layer", "slot", "expert"
REAL_LOOKUPS = 480


@dataclass(frozen=True)
class Trace:
    experts: np.ndarray  # (tokens, layers * used), numbered over all layers
    layers: int
    per_layer: int
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # the rest of what record_routing.py saves

    @property
    def counted(self) -> slice:
        return slice(len(self.experts) // 2, None)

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


def read_csv(path: Path) -> tuple[np.ndarray, int]:
    """The decode steps' routing, and the experts of a layer."""
    lines = path.read_text(encoding="utf-8").splitlines()
    header = re.search(r"\bn_expert=(\d+)", " ".join(line for line in lines if line.startswith("#")))
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    if not header or not {"phase", *CSV_COLUMNS} <= set(rows.fieldnames or ()):
        raise SystemExit(f"{path} is not a route trace: it needs n_expert, phase, {', '.join(CSV_COLUMNS)}.")
    table = np.array(sorted([int(row[name]) for name in CSV_COLUMNS] for row in rows if row["phase"] == "1"))
    shape = [len(np.unique(key, axis=0)) for key in np.split(table, [2, 3, 4], 1)[:3]] if len(table) else [1]
    if len(table) != np.prod(shape):
        raise SystemExit(f"{path} has no decode steps, or one that lacks some of its layers or experts.")
    return table[:, -1].reshape(shape), int(header[1])


def load_trace(path: Path) -> Trace:
    if path.suffix == ".csv":
        (routed, per_layer), extras = read_csv(path), {}
    else:
        with np.load(path) as file:
            extras = {name: values.astype(np.int64) for name, values in file.items()}
        per_layer = int((routed := extras.pop("routed")).max()) + 1
    tokens, layers, _ = routed.shape
    return Trace((routed + np.arange(layers)[:, None] * per_layer).reshape(tokens, -1), layers, per_layer, extras)


def load_traces(paths: list[Path]) -> dict[str, Trace]:
    """Without any, the two beside this script."""
    return {path.stem: load_trace(path) for path in paths} or {name: named_trace(name) for name in TRACES}


def named_trace(name: str) -> Trace:
    return load_trace(Path(__file__).with_name(TRACES[name]))


def replay_policy(
    trace: Trace, usage: DecayedLfu, slots: int, limit: int, lag: int, fetches: bool = False
) -> tuple[np.ndarray, np.ndarray]:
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
        victims, incoming = usage.choose_swaps(cached, absent, limit, fetched=experts[absent[experts] & fetches])
        ready[cached[victims]], absent[cached[victims]], absent[incoming] = False, True, False
        under_way.append(incoming)
        swaps.append(len(incoming))
        usage.age()
    return np.array(hits), np.array(swaps)


def replay_fetching(trace: Trace, slots: int, decay: float = Settings.adapt_decay) -> float:
    """The policy's hit rate if it may keep any miss and copies nothing else, like LRU and Belady's rule."""
    usage = DecayedLfu(trace.layers, trace.per_layer, decay)
    return replay_policy(trace, usage, slots, 0, 1, fetches=True)[0][trace.counted].mean()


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


def replay_better_lru(trace: Trace, slots: int, lag: int = 1) -> float:
    """The hit rate of one list for all layers or of one for each, whichever is higher."""
    return max(replay_lru(trace, slots, lists, lag)[trace.counted].mean() for lists in (1, trace.layers))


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
    for slots in map(trace.slots, args.shares):
        lru, late_lru = (replay_better_lru(trace, slots, lag) for lag in (1, args.lag))
        ours, belady = replay_fetching(trace, slots, args.decay), replay_belady(trace, slots)[trace.counted].mean()
        usage = DecayedLfu(trace.layers, trace.per_layer, args.decay)
        replayed = replay_policy(trace, usage, slots, round(args.swaps * trace.scale), args.lag)
        late, swaps = (values[trace.counted].mean() for values in replayed)
        way = f"{(ours - lru) / (belady - lru):.0%}" if belady > lru else ""
        print(
            f"| {name} | {slots / trace.expert_count:.1%} | {lru:.1%} | {ours:.1%} | {belady:.1%} | {way} "
            f"| {late_lru:.1%} | {late:.1%} | {1 - lru:.1%} | {swaps / trace.experts.shape[1]:.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path, help="instead of the two beside this script")
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES, help="of the experts that are cached")
    parser.add_argument("--decay", type=float, default=Settings.adapt_decay)
    parser.add_argument("--swaps", type=int, default=Settings.adapt_swaps, help="the most copies for 480 lookups")
    parser.add_argument("--lag", type=int, choices=range(2, 9), default=2, help="of the last columns")
    args = parser.parse_args()
    traces = load_traces(args.traces)
    heads = ["Trace", "Cached", "LRU", "Greenroom", "Belady", "Of the way"]
    heads += [f"LRU, lag {args.lag}", f"Greenroom, lag {args.lag}", "LRU's copies", "Greenroom's copies"]
    print("|", " | ".join(heads), "|")
    print("|---|" + "---:|" * (len(heads) - 1))
    for name, trace in traces.items():
        print_rows(name, trace, args)


if __name__ == "__main__":
    main()
