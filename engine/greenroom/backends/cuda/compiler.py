"""Compiles kernels with NVRTC on first use, and keeps the results on disk."""

import contextlib
import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock

from cuda.bindings import nvrtc

from greenroom.backends.cuda.launch import Kernel
from greenroom.files import atomic_write
from greenroom.native.cuda_sources import source_folder
from greenroom.paths import data_home

_CACHE_FORMAT = "1"
_IMPORTING = Lock()  # cuda.core replaces itself as it is imported, and a second thread would find it empty
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@dataclass(frozen=True)
class Cubin:
    symbol: bytes
    image: bytes


def compile_kernel(kernel: Kernel, architecture: str) -> Cubin:
    """`architecture` is like "sm_86". Needs no GPU, and may run on many threads at once."""
    with _IMPORTING:
        from cuda.core import Program, ProgramOptions  # slow to import, and most starts compile nothing

    source = _source(source_folder() / f"{kernel.file}.cuh")
    options = ProgramOptions(name=f"{kernel.file}.cu", arch=architecture, std="c++17", fma=False)
    code = Program(source, "c++", options).compile("cubin", name_expressions=(kernel.name,))
    symbol = code.symbol_mapping[kernel.name]
    return Cubin(symbol if isinstance(symbol, bytes) else symbol.encode(), bytes(code.code))


def cached_kernel(kernel: Kernel, architecture: str) -> Cubin:
    """A cache file is a digest of the rest, the symbol, a newline and the image. A damaged one is compiled again."""
    source = _source(source_folder() / f"{kernel.file}.cuh")
    key = "\n".join([_CACHE_FORMAT, str(nvrtc.nvrtcVersion()[1:]), architecture, kernel.name, source])
    path = data_home() / "kernels" / hashlib.sha256(key.encode()).hexdigest()[:32]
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
