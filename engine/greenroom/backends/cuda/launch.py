"""A kernel, and one launch of it with its arguments packed as the driver wants them."""

import struct
from array import array
from enum import Enum, auto
from functools import cache
from typing import NamedTuple, TypeAlias

import torch

Argument: TypeAlias = "torch.Tensor | int | float | tuple[Argument, ...] | None"
"""A tensor stands for its address, None for a null pointer, and a tuple for a struct of 8-byte members."""


class Kernel(NamedTuple):
    file: str  # in native/cuda, without ".cuh"
    name: str  # a C++ expression, template arguments included


class Branch(Enum):
    """Of a CUDA graph. It forks from the main line, and runs beside it up to the launch that joins it."""

    PREFETCH = auto()
    CACHED_EXPERTS = auto()


@cache
def template(name: str, *arguments: int | str) -> str:
    return f"{name}<{', '.join(item if isinstance(item, str) else str(int(item)) for item in arguments)}>"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Launch:
    """Holds addresses only: whoever builds a launch keeps its tensors alive. A start builds over ten thousand, and a
    short prompt waits for two thousand, so this is written for speed."""

    __slots__ = "_pointers", "branch", "cells", "grid", "joins", "kernel", "may_start_early", "threads"

    def __init__(self, kernel: Kernel, grid: tuple[int, ...], threads: int, *arguments: Argument) -> None:
        self.kernel, self.grid, self.threads = kernel, (*grid, 1, 1)[:3], threads
        self.branch: Branch | None = None  # it forks here, unless the launch before was on the same
        self.joins: Branch | None = None  # the main line waits for it first, before any fork
        self.may_start_early = True  # see await_inputs in intrinsics.cuh
        cells: list[int] = []
        starts: list[int] = []
        _pack(arguments, cells, starts)
        self.cells = array("q", cells)
        address, _ = self.cells.buffer_info()
        self._pointers = array("q", [address + 8 * start for start in starts])

    @property
    def parameters(self) -> int:
        """The address of the array of pointers to the arguments."""
        return self._pointers.buffer_info()[0]


def _pack(members: tuple[Argument, ...], cells: list[int], starts: list[int] | None = None) -> None:
    """A 4-byte parameter is read from the low half of its cell."""
    for member in members:
        if starts is not None:
            starts.append(len(cells))
        if member is None:
            cells.append(0)
        elif isinstance(member, int):
            cells.append(member)
        elif isinstance(member, tuple):
            _pack(member, cells)
        elif isinstance(member, float):
            cells.append(int.from_bytes(struct.pack("<f", member), "little"))
        else:
            cells.append(member.data_ptr() if isinstance(member, torch.Tensor) else int(member))
