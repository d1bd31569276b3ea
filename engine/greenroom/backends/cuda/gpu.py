"""All that the CUDA backend asks of a GPU. `driver.CudaGpu` is the real one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from greenroom.backends.cuda.launch import Kernel, Launch
from greenroom.experts.slot_memory import SlotMemory
from greenroom.progress import Progress

QUAD = 16
"""Kernels move 16 bytes at a time, so this many must be readable behind every allocation, shared ones too."""

Link = tuple[torch.Tensor | None, int]
"""As in fetch.cuh."""


def paced_link(limit_gb_s: float | None, device: torch.device) -> Link:
    return (torch.zeros(3, dtype=torch.int64, device=device), round(1000 / limit_gb_s)) if limit_gb_s else (None, 0)


class Gpu(SlotMemory, Protocol):
    """Kernels and torch operations run in order on one stream, and copies of experts on a second."""

    @property
    def device(self) -> torch.device: ...

    @property
    def name(self) -> str: ...

    @property
    def uuid(self) -> str:
        """As NVML knows it."""

    @property
    def multiprocessors(self) -> int: ...

    @property
    def link(self) -> Link: ...

    @property
    def mapping_bytes(self) -> int:
        """The addresses and sizes that `map` takes are multiples of this."""

    def reserve_addresses(self, size: int) -> int:
        """A range without memory, which lasts as long as this object."""

    def map(self, address: int, size: int) -> int:
        """Backs `size` reserved bytes from `address` on, and keeps what those had. Says how many are backed: more if
        the end cannot be given up by itself, and fewer if the VRAM is full. No kernel may be using what goes."""

    def working(self) -> AbstractContextManager[None]:
        """A thread enters it before using this GPU, and works with this one until it enters another's. Inside it,
        torch's CUDA errors become the engine's."""

    def load(self, kernels: Iterable[Kernel], progress: Progress) -> None:
        """Get these kernels ready together, which is faster than one at each first launch."""

    def launch(self, launch: Launch) -> None: ...

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that starts all of these as one CUDA graph, each on its branch. Its end joins them all."""

    def multiply(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`x @ weights.T` for halves, summed and returned as floats. Both may be stacks of matrices."""

    def mark_for_others(self) -> Any:
        """A `mark` for another GPU's `await_mark`. It passes without the host asking after it."""

    def await_mark(self, mark: Any) -> None:
        """Later kernels wait for this event of another GPU, and then find what that one wrote to shared RAM."""

    def copy_ahead(self, pieces: NDArray[np.int64], after: Any) -> Any:
        """Start these copies once the event `after` (if not None) has passed. Returns the event of their completion."""

    def await_copies(self, landed: Any) -> None:
        """Later kernels wait for this event of `copy_ahead`, and so for all copies before it."""

    def has_landed(self, landed: Any) -> bool: ...

    def spare_vram(self) -> int | None:
        """What this process may still allocate, or None if that cannot be read. Any thread may ask."""

    def set_aside(self, size: int) -> None:
        """Have torch hold this much VRAM for tensors to come, instead of what it held unused."""

    def synchronize(self, mark: Any = None) -> None:
        """Wait for the kernels launched before this event, or so far."""

    def describe(self) -> dict[str, Any]: ...

    def close(self) -> None: ...
