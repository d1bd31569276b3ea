"""The GGUF tensor types that the engine computes with, and a tensor as it lies in the mapped file."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class QuantType:
    name: str
    id: int  # GGUF's number, which native/quant/types.h uses too
    block_values: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_values == 1

    @property
    def has_codebook(self) -> bool:
        return self.name.startswith(("IQ1", "IQ2", "IQ3"))

    def bytes_for(self, values: int) -> int:
        return values // self.block_values * self.block_bytes


TYPES = {
    kind.name: kind
    for kind in (
        QuantType("F32", 0, 1, 4),
        QuantType("F16", 1, 1, 2),
        QuantType("BF16", 30, 1, 2),
        QuantType("Q8_0", 8, 32, 34),
        QuantType("Q5_0", 6, 32, 22),
        QuantType("Q5_1", 7, 32, 24),
        QuantType("Q4_0", 2, 32, 18),
        QuantType("Q4_1", 3, 32, 20),
        QuantType("Q2_0", 42, 64, 18),
        QuantType("MXFP4", 39, 32, 17),
        QuantType("NVFP4", 40, 64, 36),
        QuantType("Q6_K", 14, 256, 210),
        QuantType("Q5_K", 13, 256, 176),
        QuantType("Q4_K", 12, 256, 144),
        QuantType("Q3_K", 11, 256, 110),
        QuantType("Q2_K", 10, 256, 84),
        QuantType("IQ4_NL", 20, 32, 18),
        QuantType("IQ4_XS", 23, 256, 136),
        QuantType("IQ3_S", 21, 256, 110),
        QuantType("IQ3_XXS", 18, 256, 98),
        QuantType("IQ2_S", 22, 256, 82),
        QuantType("IQ2_XS", 17, 256, 74),
        QuantType("IQ2_XXS", 16, 256, 66),
        QuantType("IQ1_M", 29, 256, 56),
        QuantType("IQ1_S", 19, 256, 50),
    )
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """Packed weights. Compared and hashed by identity, so a backend can key its own copies on it."""

    name: str
    type: QuantType
    shape: tuple[int, ...]  # slowest axis first, as in torch: (experts, rows, columns)
    data: NDArray[np.uint8]  # read-only, and touching it reads the file. Flat, unless a stack has gaps: see `stack`
    bias: "Tensor | None" = None  # floats that are added to a matrix's outputs: (rows,), or (experts, rows)
    scale: "Tensor | None" = None  # multiplies its outputs, before the bias: (1,), or (experts,)

    @cached_property
    def columns(self) -> int:
        """Values in a row: a matrix's input width."""
        return self.shape[-1]

    @cached_property
    def rows(self) -> int:
        """A matrix's output width. A vector is one row, and a stack of experts counts one expert's rows."""
        return self.shape[-2] if len(self.shape) > 1 else 1

    @cached_property
    def row_bytes(self) -> int:
        return self.type.bytes_for(self.columns)

    @cached_property
    def matrix_bytes(self) -> int:
        """Bytes of one matrix: one expert's, in a stack."""
        return self.rows * self.row_bytes

    @property
    def stack(self) -> NDArray[np.uint8]:
        """(matrices, `matrix_bytes`). Where gate and up were fused, each has the other's matrices in its gaps."""
        return self.data.reshape(-1, self.matrix_bytes)

    @cached_property
    def nbytes(self) -> int:
        return self.type.bytes_for(prod(self.shape))

    @cached_property
    def address(self) -> int:
        return self.data.ctypes.data
