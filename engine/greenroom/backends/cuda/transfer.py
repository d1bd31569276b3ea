"""Transfers between the host and the card, as kernels over mapped RAM."""

from typing import Any

import torch
from numpy.typing import NDArray

from greenroom.backends.cuda.gpu import QUAD, Gpu
from greenroom.backends.cuda.launch import Kernel, Launch, ceil_div, template

_THREADS = 256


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


def between(target: int, source: int, size: int) -> Launch:
    """Either address may be in VRAM or in shared RAM."""
    return _copy([(target, source, ceil_div(size, QUAD))])


def _copy(pieces: list[tuple[int, int, int]]) -> Launch:
    blocks = min(128, 1 + max(quads for *_, quads in pieces) // _THREADS)
    kernel = Kernel("elementwise", template("copy_pieces", len(pieces)))
    return Launch(kernel, (blocks, len(pieces)), _THREADS, tuple(pieces))
