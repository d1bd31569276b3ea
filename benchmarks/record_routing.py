#!/usr/bin/env python3
"""Record the stand-in's routing along its walk with the CPU backend, as a trace for replay.py.

standin-routing.npz comes from `standin PATH --layers 8` and this script's defaults.
"""

import argparse
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np

from greenroom.backends import open_backend
from greenroom.backends.base import finished
from greenroom.generation.inputs import embed
from greenroom.models import load_model
from greenroom.models.blocks import Model
from greenroom.settings import Settings
from greenroom.weights.gguf import GgufFile

CHUNK = 200


def record(model: Model, tokens: range, threads: int) -> np.ndarray:
    """(tokens, layers, used): the experts of each token, numbered within their layer."""
    chunks = [[] for _ in model.layers]
    settings = Settings(device="cpu", max_context=len(tokens), prefill=CHUNK, pool_workers=threads)

    def note(tier, routed, layer):
        chunks[layer].append(routed[0].astype(np.uint16))

    with (
        patch("greenroom.backends.cpu.backend.note_routing", note),
        closing(open_backend(model, settings)) as backend,
        closing(backend.new_sequence()) as sequence,
    ):
        for start in range(0, len(tokens), CHUNK):
            finished(backend.prefill(sequence, embed(model, tokens, start, min(start + CHUNK, len(tokens)))))
    return np.stack([np.concatenate(own) for own in chunks], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--first", type=int, default=1000, help="the first token id")
    parser.add_argument("--tokens", type=int, default=1200)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    model = load_model(GgufFile(args.model))
    np.savez_compressed(args.trace, routed=record(model, range(args.first, args.first + args.tokens), args.threads))


if __name__ == "__main__":
    main()
