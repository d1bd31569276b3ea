"""What a 1080p screenshot adds to the time to the first token, on an acted PC with the planner's own plan.

    python -m benchmarks.image_prompt standin.gguf --draft draft.gguf

The projector has Flash-Next's sizes and random weights. Its rows route to all experts alike, which is the worst case.
The time includes decoding the PNG. Prints a JSON line for each figure.
"""

import argparse
import io
import json
import os
import time
from pathlib import Path
from statistics import median

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch

from benchmarks.home import fresh_home
from greenroom.backends.base import finished
from greenroom.chat.tokenizer import Tokenizer
from greenroom.generation.sampling import GREEDY
from greenroom.kvcache.segments import Prompt
from greenroom.models import load_model
from greenroom.planner.search import plan
from greenroom.planner.tower_memory import most_encoding_bytes
from greenroom.vision.image import Image
from greenroom.vision.patches import Scaler
from greenroom.vision.projector import Projector
from greenroom.weights.gguf import GgufFile
from tests.support.tiny_vision import PUBLISHED_TOWER, write_projector

from .acted.__main__ import REPLY, SHORT_PROMPT, STARTS, WARM_UP, reply
from .acted.backend import ActedEngine
from .acted.gpu import Partition
from .acted.pcs import PCS

MOST_ADDED_S = 1.5
QUESTION = 32  # tokens, which run as decode steps: the fastest first token to compare with


def say(what, **figures):
    print(json.dumps({"what": what, **figures}), flush=True)


def screenshot(seed):
    """Lines of text, as a PNG."""
    picture, rng, file = PIL.Image.new("RGB", (1920, 1080), "white"), np.random.default_rng(seed), io.BytesIO()
    for top in range(0, 1080, 18):
        PIL.ImageDraw.Draw(picture).text((8, top), rng.bytes(150).hex(" ", 3), "black")
    picture.save(file, "PNG")
    return file.getvalue()


def decoded(png):
    """Without `vision.decode`, whose HEIC library a GPU host may lack."""
    return Image(np.asarray(PIL.Image.open(io.BytesIO(png))))


def first_token_s(engine, first, projector=None, png=None):
    began = time.perf_counter()
    image = projector.parts(decoded(png)) if png else []
    tokens = engine.generate(Prompt([first], *image, range(first + 1, first + QUESTION)), 64, GREEDY)
    next(tokens)
    waited = time.perf_counter() - began
    list(tokens)  # the reply, during which the cache refills
    return waited


def decode_tok_s(engine):
    return median(reply(engine, first, SHORT_PROMPT, REPLY)["decode_tok_s"] for first in STARTS[:3])


def time_tower(engine, tile):
    began = time.perf_counter()
    patches = Scaler().patches(tile)
    scaled = time.perf_counter()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    finished(engine.backend.encode_image(tile.tower, patches))
    ended, peak = time.perf_counter(), torch.cuda.max_memory_reserved() - before
    engine.backend.end_prefill()
    say(
        "tower",
        tokens=tile.tokens,
        scaling_s=round(scaled - began, 3),
        encoding_s=round(ended - scaled, 3),
        peak_mib=peak >> 20,
        planned_mib=most_encoding_bytes(engine.model, engine.settings) >> 20,
    )


def run(args, folder):
    partition, file = Partition(pc := PCS[args.pc]), GgufFile(args.model)
    model = load_model(file, GgufFile(args.draft) if args.draft else None)
    overrides = {"device": "cuda", "cpu_isa": pc.isa, "link_limit": pc.link_gb_s, "prompt_cache": 0}
    mmproj = write_projector(folder / "mmproj.gguf", "BF16", s=PUBLISHED_TOWER)
    blind, seeing = (plan(pc.described(), model, overrides | {"mmproj": each}).settings for each in ("off", mmproj))
    say("plan", differs_in=[name for name in vars(blind) if getattr(blind, name) != getattr(seeing, name)])

    with ActedEngine(file, seeing, partition) as engine:
        tower, encode = engine.model.tower, Tokenizer(file.metadata).encode
        reply(engine, WARM_UP, SHORT_PROMPT, 160)
        text = {"decode_tok_s": decode_tok_s(engine), "slots": engine.report()["cache_slots"]}
        say("text before images", **text, held_gib=partition.vram.held_gib())
        plain_s = median(first_token_s(engine, first) for first in STARTS[:3])
        for most in seeing.image_max_tokens, *args.tokens:
            projector = Projector(tower, encode, most)
            first, *later = (first_token_s(engine, at, projector, screenshot(at + most)) - plain_s for at in STARTS)
            added = {"first_added_s": round(first, 3), "added_s": round(median(later), 3)}
            say("screenshot", most_tokens=most, plain_s=round(plain_s, 3), **added, ok=median(later) < MOST_ADDED_S)
            time_tower(engine, *projector.parts(decoded(screenshot(0))))
        text = {"decode_tok_s": decode_tok_s(engine), "slots": engine.report()["cache_slots"]}
        say("text after images", **text, held_gib=partition.vram.held_gib())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", type=Path, help="the MTP layer that is at hand. The planner decides on its use")
    parser.add_argument("--pc", choices=PCS, default="5070")
    parser.add_argument("--tokens", type=int, nargs="*", default=[], help="limits to time besides the default")
    args = parser.parse_args()
    with fresh_home() as home:
        os.environ["GREENROOM_HOME"] = str(home)
        run(args, home)


if __name__ == "__main__":
    main()
