"""Copies within RAM."""

import numpy as np
from numpy.typing import NDArray

from greenroom.native.library import library


def copy_pieces(pieces: NDArray[np.int64]) -> None:
    """Rows of (target, source, bytes). Other threads run meanwhile, and a busy one delays only the return."""
    rows = np.ascontiguousarray(pieces, np.int64)
    library().gr_copy_pieces(rows.ctypes.data, len(rows))
