"""Print the registers, spills and shared memory of a model's kernels. It needs NVRTC, and no GPU.

MODEL is a GGUF file, or the name of a stand-in, which need not have been written. Without any, it takes every stand-in.
It exits with 1 if a kernel spills, or needs more shared memory than a block can have.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from greenroom.backends.cuda.compiler import Compiled, compile_together
from greenroom.backends.cuda.kernel_list import kernels_of
from greenroom.backends.cuda.launch import Kernel
from greenroom.models.blocks import Model
from greenroom.planner.kv_cache import is_sparse
from greenroom.settings import Settings
from greenroom.weights import paging
from tests.support.feeding import load
from tests.support.hollow_gpu import HollowGpu

from .standin import flash_next
from .standin.families import FAMILIES
from .standin.weights import tensors
from .standin.writer import write

SHARED_BYTES = {"sm_75": 64 << 10, "sm_86": 99 << 10, "sm_89": 99 << 10, "sm_90": 227 << 10, "sm_120": 99 << 10}
"""The most that a block can have, from the CUDA programming guide's table of compute capabilities."""
GEFORCE = "sm_75", "sm_86", "sm_89", "sm_120"
STAND_INS = *(f"flash-next:{mix}" for mix in flash_next.MIXES), *FAMILIES

_TOGETHER = 24  # kernels in one compilation, which parses their file once


def compile_all(kernels: Iterable[Kernel], architecture: str) -> Iterator[tuple[Kernel, Compiled]]:
    by_file = [list(group) for _, group in groupby(sorted(kernels, key=str), lambda kernel: kernel.file)]
    groups = [group[first : first + _TOGETHER] for group in by_file for first in range(0, len(group), _TOGETHER)]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for compiled in threads.map(lambda group: compile_together(group, architecture), groups):
            yield from compiled.items()


def kernels_for(model: Model, multiprocessors: int = 48, spec: int | None = None) -> set[Kernel]:
    """With a part of its experts cached, and with each type and place of the KV cache."""
    usual = {"device": "cuda", "expert_cache": model.expert_count - 1, "foresight_slots": 1, "spec": spec}
    caches = [{}, {"kv": "int8"}, *({"kv": kv, "kv_resident": 64} for kv in ("f16", "int8") if is_sparse(model))]
    # Reading ahead would read the whole file, and a hollow one has zeros for RoPE's divisors.
    with patch.object(paging, "read_ahead"), np.errstate(divide="ignore"):
        found = [kernels_of(model, Settings(**usual | each), HollowGpu(multiprocessors)) for each in caches]
    return set().union(*found)


def hollow_stand_in(name: str, folder: Path) -> Model:
    """With its real sizes and types, its first layers, and Flash-Next's MTP layer. It has no weights or tokenizer."""

    def written(file: str, keys: dict[str, object], sources: list) -> Path:
        return write(folder / file, {k: v for k, v in keys.items() if "tokenizer" not in k}, sources, hollow=True)

    def unfilled(kind: str, count: int, rms: float) -> np.ndarray:
        return np.empty((count, flash_next.TYPES[kind].block_bytes), np.uint8)

    if family := FAMILIES.get(name):
        keys, randoms = family.header(next(count for count in family.layer_counts if count >= 8))
        return load(written(f"{name}.gguf", keys, tensors(family, keys, randoms)))
    shape = name.partition(":")[2] or "Q2_0", 8, flash_next.EXPERTS
    with patch.multiple(flash_next, random_blocks=unfilled, embeddings=list):
        own, draft = flash_next.tensors(*shape), flash_next.draft_tensors(*shape[1:], 0.5)
    flash_next.pool.cache_clear()
    return load(
        written(f"{shape[0]}.gguf", flash_next.metadata(*shape), own.sources()),
        written(f"{shape[0]}-draft.gguf", flash_next.draft_metadata(*shape), draft.sources()),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"stand-ins: {', '.join(STAND_INS)}")
    parser.add_argument("models", nargs="*", default=STAND_INS, metavar="MODEL")
    parser.add_argument("--draft", help="the MTP file of a GGUF file")
    parser.add_argument("--archs", nargs="+", choices=SHARED_BYTES, default=GEFORCE)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the kernels whose names match")
    parser.add_argument("--multiprocessors", type=int, default=48, help="the dense kernels' shapes depend on them")
    parser.add_argument("--brief", action="store_true", help="leave out the kernels that fit at the first attempt")
    args = parser.parse_args()
    kernels = set()
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in args.models:
            is_stand_in = name in (*STAND_INS, "flash-next")
            model = hollow_stand_in(name, Path(folder)) if is_stand_in else load(name, args.draft)
            kernels |= {each for each in kernels_for(model, args.multiprocessors) if re.search(args.match, each.name)}
    print(f"{len(kernels)} kernels. Attempts are compiler.py's, from 0, and the last three figures are bytes.")
    print("arch   attempt registers spilled stack shared")
    failures = 0
    for arch in args.archs:
        for kernel, found in compile_all(kernels, arch):
            failures += (fails := found.spilled_bytes > 0 or found.shared_bytes > SHARED_BYTES[arch])
            if fails or found.attempt or not args.brief:
                sizes = f"{found.spilled_bytes:>7} {found.stack_bytes:>5} {found.shared_bytes:>6}"
                print(f"{arch:<6} {found.attempt:>7} {found.registers:>9} {sizes}  {kernel.name}", flush=True)
    print(f"{failures} do not fit.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
