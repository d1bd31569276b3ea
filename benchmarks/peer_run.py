"""The standard run as every peer makes it. It imports nothing of Greenroom's, since a peer may have its own Python."""

import argparse
import json
import sys
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

PROMPT, GENERATE, CONTEXT, THREADS = 4096, 256, 32768, 6  # GENERATE follows the token that the prompt itself gives
WARM_UP, STRETCHES = 28000, (1000, 9000, 14000)  # of a stand-in's walk. None overlaps another, so no prefix is reused


class Reply(NamedTuple):
    prompt_tok_s: float
    decode_tok_s: float
    ids: list[int]


def share(text: str) -> float:
    if text != "all" and not (text.endswith("%") and 0 < float(text[:-1]) <= 100):
        raise argparse.ArgumentTypeError(f"{text} is neither 'all' nor a share such as 25%")
    return 1 if text == "all" else float(text[:-1]) / 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("cached", type=share, help="the experts in VRAM: a share such as 25%%, or 'all'")
    parser.add_argument("--repeats", type=int, choices=range(1, len(STRETCHES) + 1), default=len(STRETCHES))
    parser.add_argument("--wait", action="store_true", help="after the warm-up, wait for a line on standard input")


def say(**line: object) -> None:
    print(json.dumps(line), flush=True)


def await_turn(args: argparse.Namespace) -> None:
    say(what="ready")
    if args.wait and not sys.stdin.readline():
        raise SystemExit("Standard input ended before this peer's turn.")


def measure(reply: Callable[[int], Reply], repeats: int) -> dict[str, object]:
    runs = {first: reply(first) for first in STRETCHES[:repeats]}
    return {
        "prompt_tok_s": round(median(run.prompt_tok_s for run in runs.values())),
        "decode_tok_s": round(median(run.decode_tok_s for run in runs.values()), 1),
        "each": [round(run.decode_tok_s, 1) for run in runs.values()],
        "counted_right": all(
            run.ids == list(range(first + PROMPT, first + PROMPT + GENERATE + 1)) for first, run in runs.items()
        ),
    }
