"""All that the CUDA backend asks of a card. `driver.CudaGpu` is the real one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from greenroom.backends.cuda.launch import Kernel, Launch
from greenroom.experts.memory import SlotMemory
from greenroom.progress import Progress

QUAD = 16
"""Kernels move 16 bytes at a time, so this many must be readable behind every allocation, shared ones too."""

Link = tuple[torch.Tensor | None, int]
"""As in fetch.cuh."""


class Gpu(SlotMemory, Protocol):
    """Kernels and torch operations run in order on one stream, and copies of experts on a second."""

    @property
    def device(self) -> torch.device: ...

    @property
    def multiprocessors(self) -> int: ...

    @property
    def link(self) -> Link: ...

    def working(self) -> AbstractContextManager[None]:
        """Surrounds any use of the card from a thread, and turns CUDA's errors into the engine's."""

    def load(self, kernels: Iterable[Kernel], progress: Progress) -> None:
        """Get these kernels ready together, which is faster than one at each first launch."""

    def launch(self, launch: Launch) -> None: ...

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that starts all of these as one graph, with a second branch for those that are `aside`."""

    def multiply(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`x @ weights.T` for halves, summed and returned as floats."""

    def mark(self) -> Any:
        """An event for the kernels launched so far."""

    def copy_ahead(self, pieces: NDArray[np.int64], after: Any) -> None:
        """Start these copies once the event `after` (if not None) has passed."""

    def await_copies(self) -> None:
        """Later kernels wait for the copies started so far."""

    def synchronize(self, mark: Any = None) -> None:
        """Wait for the kernels launched before this event, or so far."""

    def describe(self) -> dict[str, Any]: ...

    def close(self) -> None: ...
