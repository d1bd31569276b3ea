#!/usr/bin/env python3
"""What drafts gain in the standard run. The stand-in's MTP layers, and so their acceptance, are constructed.

Engines with no MTP layer and with each of those given take turns at the same prompts. `--spec` is the governor's.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.engines import load, side_by_side
from benchmarks.standard_run import STRETCHES, WARM_UP, digest, measure
from greenroom.weights.gguf import GgufFile


def spread(values, digits):
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(engines):
    """The first is the one that the others are compared with."""
    runs = {name: [] for name in engines}
    for first in WARM_UP, *STRETCHES, 19000, 23000:
        for name, engine in engines.items():
            runs[name].append(measure(engine, first))
    print("draft | prompt tok/s | tok/s | ratio | drafts accepted, offered | hit rate | counted right | logits")
    for name, (_, *timed) in runs.items():
        prompts, rates = ([run[f"{what}_tok_s"] for run in timed] for what in ("prompt", "decode"))
        ratios = [rate / run["decode_tok_s"] for rate, run in zip(rates, next(iter(runs.values()))[1:], strict=True)]
        accepted, offered = (sum(run[f"drafts_{what}"] for run in timed) for what in ("accepted", "offered"))
        print(
            f"{name} | {spread(prompts, 0)} | {spread(rates, 1)} | {spread(ratios, 3)} | {accepted}, {offered} | "
            f"{median(run['hit_rate'] for run in timed)} | {all(run['counted_right'] for run in timed)} | "
            f"{digest(engines[name])}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("drafts", nargs="+", type=Path)
    parser.add_argument("--slots", nargs="+", default=["all", "4900"])
    args = parser.parse_args()
    file = GgufFile(args.model)
    with side_by_side():
        for slots in args.slots:
            with ExitStack() as stack:
                engines = {"none": stack.enter_context(load(file, slots))}
                for draft in args.drafts:
                    engines[draft.name] = stack.enter_context(load(file, slots, draft=str(draft), spec=None))
                print(f"\n{slots} slots")
                compare(engines)


if __name__ == "__main__":
    main()
