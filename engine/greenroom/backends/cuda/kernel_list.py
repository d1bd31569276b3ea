"""The kernels that a model launches, found by loading it without running any."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any, cast

import torch

from greenroom.backends.cuda.backend import CudaBackend
from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.launch import Kernel, Launch
from greenroom.models.blocks import Model
from greenroom.progress import Progress
from greenroom.settings import Settings


class _ListingGpu:
    """Takes its memory from a GPU, and only notes what it is asked to compute."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.kernels = gpu, set[Kernel]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gpu, name)

    def load(self, kernels: Iterable[Kernel], progress: Progress) -> None:
        self.kernels.update(kernels)

    def launch(self, launch: Launch) -> None:
        self.kernels.add(launch.kernel)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        self.kernels.update(launch.kernel for launch in launches)
        return lambda: None

    def multiply(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return torch.empty(*x.shape[:-1], weights.shape[-2], device=x.device)

    def set_aside(self, size: int) -> None:
        """It would start cuBLAS."""


def kernels_of(model: Model, settings: Settings, gpu: Gpu) -> set[Kernel]:
    """It closes the GPU."""
    listing = _ListingGpu(gpu)
    with closing(CudaBackend(model, settings, cast(Gpu, listing))):
        return listing.kernels
