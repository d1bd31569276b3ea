"""Write a stand-in: a real GGUF with a published model's shapes and tensor types, and made-up weights.

It counts: after a token n from 1,000 to 33,766 it says n + 1, and any other token leads into that walk. So every engine
generates the same tokens with the same routing, which is about as local as published for the real model.

A model of over 45 GB is cut to fewer layers unless --layers says otherwise, so that the file and an engine's own copy
fit 128 GiB of RAM together. Every engine gets the same file.
"""

import argparse
from pathlib import Path

from . import flash_next
from .families import FAMILIES
from .weights import tensors
from .writer import write

FLASH_NEXT = "flash-next"


def main(argv: list[str] | None = None) -> None:
    listing = "\n".join(f"  {name:16}{family.description}" for name, family in FAMILIES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"families:\n  {FLASH_NEXT:16}Qwen3.8-Flash-Next\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--family", choices=[FLASH_NEXT, *FAMILIES], default=FLASH_NEXT, metavar="NAME")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--experts", type=int, help="a layer")
    parser.add_argument("--hollow", action="store_true", help="the header over a sparse file, for planning")
    own = parser.add_argument_group("only for Flash-Next")
    own.add_argument("--draft", type=Path, metavar="DRAFT_PATH", help="where to write the MTP layer, even with no path")
    own.add_argument("--acceptance", type=float, default=0.78, help="the share of right draft tokens")
    own.add_argument("--mix", choices=flash_next.MIXES, help="quantisation of the experts (default: Q2_0)")
    args = parser.parse_args(argv)
    if not (args.path or args.draft) or not 0 <= args.acceptance <= 1:
        parser.error("give a path, --draft or both, and an --acceptance from 0 to 1")

    def save(path, keys, sources):
        write(path, keys, sources, args.hollow)
        print(f"{path}: {len(sources)} tensors, {path.stat().st_size / 1e9:.1f} GB")

    family = FAMILIES.get(args.family)
    allowed = family.layer_counts if family else flash_next.LAYER_COUNTS
    if args.layers not in (None, *allowed):
        parser.error(f"--layers of {args.family} is one of {', '.join(map(str, allowed))}")
    if family:
        if args.draft or args.mix:
            parser.error(f"{args.family} has no --draft and no --mix")
        keys, randoms = family.header(args.layers, args.experts)
        return save(args.path, keys, tensors(family, keys, randoms))
    shape = args.mix or "Q2_0", args.layers or allowed[-1], args.experts or flash_next.EXPERTS
    if args.path:
        save(args.path, flash_next.metadata(*shape), flash_next.tensors(*shape).sources())
    if args.draft:
        layer = flash_next.draft_tensors(*shape[1:], args.acceptance)
        save(args.draft, flash_next.draft_metadata(*shape), layer.sources())


if __name__ == "__main__":
    main()
