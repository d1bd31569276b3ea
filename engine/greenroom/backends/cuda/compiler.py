"""Compiles kernels with NVRTC on first use, and keeps the results on disk."""

import contextlib
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from io import StringIO
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from cuda.bindings import nvrtc

from greenroom.backends.cuda.launch import Kernel
from greenroom.files import atomic_write
from greenroom.native.cuda_sources import source_folder
from greenroom.paths import kernels_folder

ATTEMPTS: tuple[tuple[str, ...], ...] = (
    ("FEWER_LOADS=0",),
    ("FEWER_LOADS=1",),
    ("FEWER_LOADS=3",),
    ("FEWER_LOADS=1", "--minnctapersm=1", "--override-directive-values"),
    ("FEWER_LOADS=2", "-O1"),
)
"""A macro of intrinsics.cuh, and flags for ptxas. What fits in the registers depends on a model's sizes and types,
and on the architecture. So a kernel that spills first keeps fewer loads in flight, then has fewer blocks on a
multiprocessor, and at last is optimised less. None of this changes a bit."""

TUNED_WITH_SPILLS = "sm_90"
"""The kernels were timed on it as they are, so it gets only the first attempt."""

_CACHE_FORMAT = "1"
_FIGURES = re.compile(
    r"Function properties for (\w+)\s+.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
    r".*Used (\d+) registers(?:.*?(\d+) bytes smem)?"
)
_IMPORTING = Lock()  # cuda.core replaces itself as it is imported, and a second thread would find it empty
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@dataclass(frozen=True)
class Cubin:
    symbol: bytes
    image: bytes


class Compiled(NamedTuple):
    """With ptxas's figures."""

    cubin: Cubin
    attempt: int  # an index of ATTEMPTS
    stack_bytes: int = 0  # spills, and arrays that are not in registers
    spilled_bytes: int = 0
    registers: int = 0
    shared_bytes: int = 0


def compile_kernel(kernel: Kernel, architecture: str) -> Cubin:
    """`architecture` is like "sm_86". Needs no GPU, and may run on many threads at once."""
    return compile_together([kernel], architecture)[kernel].cubin


def compile_together(kernels: Sequence[Kernel], architecture: str) -> dict[Kernel, Compiled]:
    """Kernels of one file, which is then parsed once. Each gets the first of ATTEMPTS in which it does not spill."""
    compiled: dict[Kernel, Compiled] = {}
    for attempt in range(1 if architecture == TUNED_WITH_SPILLS else len(ATTEMPTS)):
        if wanted := [kernel for kernel in kernels if not attempt or compiled[kernel].spilled_bytes]:
            compiled |= _attempt(wanted, architecture, attempt)
    return compiled


def cached_kernel(kernel: Kernel, architecture: str) -> Cubin:
    """A cache file is a digest of the rest, the symbol, a newline and the image. A damaged one is compiled again."""
    source = _source(source_folder() / f"{kernel.file}.cuh")
    options = str((nvrtc.nvrtcVersion()[1:], ATTEMPTS, TUNED_WITH_SPILLS))
    key = "\n".join([_CACHE_FORMAT, options, architecture, kernel.name, source])
    path = kernels_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return Cubin(*stored[32:].split(b"\n", 1))
    cubin = compile_kernel(kernel, architecture)
    body = cubin.symbol + b"\n" + cubin.image
    with contextlib.suppress(OSError):  # a full or read-only disk only costs the next start some time
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial:
            partial.write_bytes(hashlib.sha256(body).digest() + body)
    return cubin


def _attempt(kernels: Sequence[Kernel], architecture: str, attempt: int) -> dict[Kernel, Compiled]:
    with _IMPORTING:
        from cuda.core import Program, ProgramOptions  # slow to import, and most starts compile nothing

    file, (fewer_loads, *flags) = kernels[0].file, ATTEMPTS[attempt]
    options = ProgramOptions(
        name=f"{file}.cu",
        arch=architecture,
        std="c++17",
        fma=False,
        define_macro=fewer_loads,
        ptxas_options=["-v", *flags],
        no_cache=True,  # what comes from NVRTC's own cache has no report
    )
    program, report = Program(_source(source_folder() / f"{file}.cuh"), "c++", options), StringIO()
    code = program.compile("cubin", name_expressions=[kernel.name for kernel in kernels], logs=report)
    figures = {symbol.encode(): [int(n or 0) for n in rest] for symbol, *rest in _FIGURES.findall(report.getvalue())}
    image, symbols = bytes(code.code), (os.fsencode(code.symbol_mapping[kernel.name]) for kernel in kernels)
    return {
        kernel: Compiled(Cubin(symbol, image), attempt, *figures.get(symbol, ()))
        for kernel, symbol in zip(kernels, symbols, strict=True)
    }


@cache
def _source(path: Path) -> str:
    return _with_includes(path, set())


def _with_includes(path: Path, seen: set[Path]) -> str:
    """One text for the cache's key, which also spares NVRTC any path with accents in it."""
    path = path.resolve()
    if path in seen:
        return ""
    seen.add(path)
    text = path.read_text(encoding="utf-8").replace("#pragma once\n", "")
    return _INCLUDE.sub(lambda found: _with_includes(path.parent / found[1], seen), text)
