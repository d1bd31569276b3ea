"""Transfers as kernels, over VRAM and mapped RAM."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from greenroom.backends.cuda.gpu import QUAD, Gpu
from greenroom.backends.cuda.launch import Kernel, Launch, ceil_div

_THREADS = 256
_MOST_PIECES = 16  # as in elementwise.cuh


def twin_of(gpu: Gpu, array: NDArray[Any]) -> torch.Tensor:
    """Zeroed VRAM of the same shape and type, with a quad to spare."""
    store = torch.zeros(array.nbytes + QUAD, dtype=torch.uint8, device=gpu.device)
    return store[: array.nbytes].view(torch.from_numpy(array).dtype).view(array.shape)


def to_device(*pairs: tuple[NDArray[Any], torch.Tensor]) -> Launch:
    """Copies each host array to the start of its tensor."""
    return _copy([(tensor.data_ptr(), array.ctypes.data, ceil_div(array.nbytes, QUAD)) for array, tensor in pairs])


def to_host(*pairs: tuple[NDArray[Any], torch.Tensor]) -> Launch:
    """Fills each host array from the start of its tensor."""
    return _copy([(array.ctypes.data, tensor.data_ptr(), ceil_div(array.nbytes, QUAD)) for array, tensor in pairs])


def copy_now(gpu: Gpu, pieces: Iterable[Sequence[int]]) -> None:
    """Launches copies of (target, source, bytes). Either address may be in VRAM or in shared RAM."""
    quads = [(target, source, ceil_div(size, QUAD)) for target, source, size in pieces]
    for first in range(0, len(quads), _MOST_PIECES):
        gpu.launch(_copy(quads[first : first + _MOST_PIECES]))


def _copy(pieces: list[tuple[int, int, int]]) -> Launch:
    assert len(pieces) <= _MOST_PIECES
    blocks = min(128, 1 + max(quads for *_, quads in pieces) // _THREADS)
    unused = [(0, 0, 0)] * (_MOST_PIECES - len(pieces))
    return Launch(Kernel("elementwise", "copy_pieces"), (blocks, len(pieces)), _THREADS, (*pieces, *unused))
