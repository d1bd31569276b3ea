"""Runs a model's operations: `reference`, `cpu` and `cuda` implement one interface.

Each is imported only when chosen, since two of them need torch.
"""

from typing import Any

from greenroom.backends.base import Backend
from greenroom.models.blocks import Model
from greenroom.progress import Progress, silent
from greenroom.settings import Settings


def open_backend(model: Model, settings: Settings, progress: Progress = silent) -> Backend[Any]:
    if settings.backend == "reference":
        from greenroom.backends.reference import ReferenceBackend

        return ReferenceBackend(model)
    if settings.gpus:
        from greenroom.backends.cuda.startup import open_cuda_backend

        return open_cuda_backend(model, settings, progress)
    from greenroom.backends.cpu.backend import CpuBackend

    return CpuBackend(model, settings, progress)
