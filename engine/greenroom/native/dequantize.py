"""Packed weights as floats, a few rows at a time."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from greenroom.native.library import address_of, library
from greenroom.weights.types import Tensor

_VALUES_A_THREAD = 2**19  # at least: about a millisecond's work


def dequantize_rows(tensor: Tensor, rows: ArrayLike, threads: int = 1) -> NDArray[np.float32]:
    """(len(rows), columns). Rows are counted through all the matrices of a stack, and only those asked for are read."""
    picks = np.asarray(rows, np.int64)
    out = np.empty((picks.size, tensor.columns), np.float32)
    if (parts := min(threads, out.size // _VALUES_A_THREAD)) > 1:
        with ThreadPoolExecutor(parts) as pool:
            list(pool.map(partial(_fill, tensor), np.array_split(picks.ravel(), parts), np.array_split(out, parts)))
    else:
        _fill(tensor, picks, out)
    return out


def _fill(tensor: Tensor, picks: NDArray[np.int64], out: NDArray[np.float32]) -> None:
    total = tensor.data.size // tensor.row_bytes
    matrix = tensor.type.id, tensor.address, total, tensor.columns
    if library().gr_dequantize(*matrix, picks.tobytes(), picks.size, address_of(out)):
        raise IndexError(f"{tensor.name} has rows 0 to {total - 1}, not {picks.min()} to {picks.max()}")
