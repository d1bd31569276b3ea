"""How much of the way from LRU to Belady's rule an online policy can go: `python -m benchmarks.online_bound`.

A logistic model is fitted to a trace's first half, and gives each expert's chance of being used by the next token: from
its past uses, from what has followed the last token's experts, and in some rows from the earlier routing of the next
token's id. On the second half the cache holds the likeliest experts, with no lag: of those that it has or has just
missed, as LRU and Belady's rule do, or else of all, which takes more copies. Copies are a share of the lookups.

The control is routing drawn from the model itself, whose chances are then all that an online policy could know. What
Belady's rule still gains there comes from knowing the future.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.replay import SHARES, Trace, load_traces, replay_belady, replay_better_lru, replay_fetching

DECAYS = np.array([0, 0.5, 0.8, 0.95, 0.995], np.float32)[:, None, None]


class History:
    def __init__(self, trace, ids):
        self.ids, self.length = ids, 0
        self.by_id = {}  # what each token id has used beyond the usual, and how often it has come, both decayed
        layers, count = trace.layers, trace.per_layer
        self.rates = np.zeros((len(DECAYS), layers, count), np.float32)
        self.followed = np.zeros((layers, count, count), np.float32)  # [expert of one token][expert of the next]

    def features(self):
        """(experts, features)."""
        last, seen = self.rates[0], self.followed.sum(2)
        weights = last / (seen + last.sum(1, keepdims=True) + 1)
        follows = np.matmul(weights[:, None], self.followed)[:, 0]
        plain = np.concatenate([self.rates, follows[None]])
        unusual, times = self._of_next_id()
        others = np.ones_like(last), unusual / (times + 0.4)
        return np.concatenate([plain, np.log(plain[2:] + 1e-3), others]).reshape(-1, last.size).T

    def add(self, used):
        if self.ids is not None:
            unusual, times = self._of_next_id()
            self.by_id[self.ids[self.length]] = 0.8 * unusual + used - self.rates[-2], 0.8 * times + 1
        self.length += 1
        layers, experts = np.nonzero(self.rates[0])
        self.followed[layers, experts] += used[layers]
        self.rates += (1 - DECAYS) * (used - self.rates)

    def _of_next_id(self):
        return self.by_id.get(None if self.ids is None else self.ids[self.length], (np.zeros_like(self.rates[0]), 0))


def as_mask(trace, experts):
    return np.bincount(experts, minlength=trace.expert_count).reshape(trace.layers, -1).astype(np.float32)


def fit(trace, ids):
    """By Newton's method."""
    history, rows, labels, tokens = History(trace, ids), [], [], trace.counted.start
    for token, experts in enumerate(trace.experts[:tokens]):
        used = as_mask(trace, experts)
        if token >= tokens // 4:
            rows.append(history.features()), labels.append(used.ravel())
        history.add(used)
    x, y = np.concatenate(rows).astype(np.float64), np.concatenate(labels)
    weights = np.zeros(x.shape[1])
    for _ in range(10):
        chance = 1 / (1 + np.exp(-x @ weights))
        weights += np.linalg.solve((x.T * chance * (1 - chance)) @ x + np.eye(len(weights)), x.T @ (y - chance))
    return weights


def run(trace, ids, weights, is_control=False):
    """The routing, and the model's log odds before each token. A control's second half is drawn from them."""
    history, routing, odds, rng = History(trace, ids), trace.experts.copy(), [], np.random.default_rng(0)
    for token, experts in enumerate(routing):
        odds.append(history.features() @ weights)
        if is_control and token >= trace.counted.start:  # independent uses, given their number, nearly
            noisy = (odds[-1] + rng.logistic(size=trace.expert_count)).reshape(trace.layers, -1)
            chosen = np.argsort(-noisy, 1)[:, : len(experts) // trace.layers]
            experts[:] = (chosen + np.arange(trace.layers)[:, None] * trace.per_layer).ravel()
        history.add(as_mask(trace, experts))
    return Trace(routing, trace.layers, trace.per_layer), np.array(odds)


def hold_likeliest(trace, odds, slots, copies_ahead):
    """The hit rate, and the misses and other copies together."""
    cached, at_hand, counted = np.zeros(trace.expert_count, bool), np.zeros(trace.expert_count, bool), []
    for experts, chances in zip(trace.experts, odds, strict=True):
        cached.fill(False)
        cached[np.argpartition(np.where(at_hand | copies_ahead, -chances, np.inf), slots)[:slots]] = True
        counted.append((np.count_nonzero(cached[experts]), np.count_nonzero(cached & ~at_hand)))
        at_hand[:], at_hand[experts] = cached, True
    hits, copies = np.mean(counted[trace.counted], 0) / trace.experts.shape[1]
    return hits, 1 - hits + copies


def print_rows(name, trace, odds, shares):
    for slots in map(trace.slots, shares):
        lru, belady = replay_better_lru(trace, slots), replay_belady(trace, slots)[trace.counted].mean()
        (kept, _), (ahead, copies) = (hold_likeliest(trace, odds, slots, each) for each in (False, True))
        ways = ((rate - lru) / (belady - lru) for rate in (replay_fetching(trace, slots), kept, ahead))
        shown = (f"{value:.0%}" for value in (*ways, copies, 1 - lru))
        print(f"| {name} | {slots / trace.expert_count:.1%} |", " | ".join(shown), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path, help="instead of the two beside this script")
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES, help="of the experts that are cached")
    args = parser.parse_args()
    traces = load_traces(args.traces)
    print("| Trace | Cached | Greenroom, of the way | The model | Copying ahead | Its copies | LRU's copies |")
    print("|---|" + "---:|" * 6)
    for name, trace in traces.items():
        weights = fit(trace, None)
        print_rows(name, *run(trace, None, weights), args.shares)
        print_rows(f"{name}, control", *run(trace, None, weights, is_control=True), args.shares)
        if (ids := trace.extras.get("tokens")) is not None:
            print_rows(f"{name}, token ids", *run(trace, ids, fit(trace, ids)), args.shares)


if __name__ == "__main__":
    main()
