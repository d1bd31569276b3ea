"""The disk cache's key. State on disk is used only by an engine that would have computed the same bytes."""

import hashlib
import json
import sys
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

import greenroom
from greenroom.backends.base import Backend
from greenroom.hub.checksums import content_digest
from greenroom.kvcache.device_state import SequenceMemory
from greenroom.native.cuda_sources import sources_digest
from greenroom.native.library import FILE_NAME
from greenroom.progress import Progress
from greenroom.settings import Settings
from greenroom.weights.mapped_file import MappedFile

BIT_SETTINGS = "backend", "kv", "prefill", "short_read"
"""With the model, its MTP file and the kind of device, these decide the logits' bytes. The others only place things."""

_COMPUTING_PACKAGES = "backends", "experts", "generation", "kvcache", "models", "native", "vision", "weights"


class CacheKey:
    """All but the model's content is noted at once, since an update may replace the engine's files while it runs."""

    def __init__(
        self, files: list[MappedFile], settings: Settings, backend: Backend[Any], memory: SequenceMemory
    ) -> None:
        self._files = files
        self._rest = {
            "settings": [getattr(settings, name) for name in BIT_SETTINGS],
            "layout": memory.layout,
            "build": engine_build(),
            "gpu": [*_gpu_kinds(backend), *_cuda_build()] if settings.gpus else None,
        }

    def __call__(self, progress: Progress) -> str:
        """A file whose SHA-256 is not known yet is read whole."""
        model = [content_digest(file.path, file.stamp, progress) for file in self._files]
        return hashlib.sha256(json.dumps([model, self._rest]).encode()).hexdigest()[:32]


def _gpu_kinds(backend: Backend[Any]) -> list[object]:
    """Each kind of GPU with its first layer. A cut between two of one kind changes no bit."""
    stages = backend.describe()["stages"]
    kinds = (([stage["gpu"].get(key) for key in ("name", "architecture")], stage["first_layer"]) for stage in stages)
    return [next(alike) for _, alike in groupby(kinds, key=itemgetter(0))]


@cache
def engine_build() -> list[str]:
    """By content, since a version number does not change with each commit."""
    folders = [Path(root, package) for root in greenroom.__path__ for package in _COMPUTING_PACKAGES]
    files = (path for folder in folders for pattern in ("*.py", FILE_NAME) for path in folder.rglob(pattern))
    return [_digest(files), sys.platform, np.__version__]


@cache
def _cuda_build() -> list[str]:
    from importlib.metadata import distributions

    import torch

    libraries = (found.version for name in ("nvidia-cuda-nvrtc", "nvidia-cublas") for found in distributions(name=name))
    return [sources_digest(), str(torch.__version__), *libraries]


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(sorted({hashlib.sha256(path.read_bytes()).digest() for path in paths}))).hexdigest()
