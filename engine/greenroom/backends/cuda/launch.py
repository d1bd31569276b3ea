"""A kernel, and one launch of it with its arguments packed as the driver wants them."""

import struct
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import numpy as np
import torch

Argument: TypeAlias = "torch.Tensor | int | float | tuple[Argument, ...] | None"
"""A tensor stands for its address, None for a null pointer, and a tuple for a struct of 8-byte members."""


@dataclass(frozen=True)
class Kernel:
    file: str  # in native/cuda, without ".cuh"
    name: str  # a C++ expression, template arguments included


class Branch(Enum):
    """Of a CUDA graph. It forks from the main line, and runs beside it up to the launch that joins it."""

    PREFETCH = auto()
    CACHED_EXPERTS = auto()


def template(name: str, *arguments: int | str) -> str:
    return f"{name}<{', '.join(item if isinstance(item, str) else str(int(item)) for item in arguments)}>"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Launch:
    """Holds addresses only: whoever builds a launch keeps its tensors alive."""

    def __init__(self, kernel: Kernel, grid: tuple[int, ...], threads: int, *arguments: Argument) -> None:
        self.kernel, self.grid, self.threads = kernel, (*grid, 1, 1)[:3], threads
        self.branch: Branch | None = None  # it forks here, unless the launch before was on the same
        self.joins: Branch | None = None  # the main line waits for it first, before any fork
        self.may_start_early = True  # see await_inputs in intrinsics.cuh
        cells: list[int] = []
        starts = []
        for argument in arguments:
            starts.append(len(cells))
            _pack(argument, cells)
        self._cells = np.array(cells, np.int64)
        self._pointers = np.array(starts, np.int64) * 8 + self._cells.ctypes.data

    @property
    def parameters(self) -> int:
        """The address of the array of pointers to the arguments."""
        return self._pointers.ctypes.data


def _pack(argument: Argument, cells: list[int]) -> None:
    """A 4-byte parameter is read from the low half of its cell."""
    if isinstance(argument, tuple):
        for member in argument:
            _pack(member, cells)
    elif isinstance(argument, torch.Tensor):
        cells.append(argument.data_ptr())
    elif isinstance(argument, float):
        cells.append(int.from_bytes(struct.pack("<f", argument), "little"))
    else:
        cells.append(argument or 0)
