"""Rounds given values into blocks, in the simplest way that each type allows."""

import numpy as np

from greenroom.weights.types import QuantType

_LARGEST = {"Q4_0": 7, "Q4_K": 7, "Q6_K": 31, "Q8_0": 127}


def pack(values: np.ndarray, kind: QuantType) -> np.ndarray:
    """The bytes of each row. All sub-blocks have their block's scale, and zeros stay zeros."""
    blocks = values.astype(np.float32, copy=False).reshape(-1, kind.block_values)
    count, largest = len(blocks), _LARGEST[kind.name]
    scales = np.maximum(np.abs(blocks).max(1, keepdims=True) / largest, 2**-24).astype(np.float16)
    codes = np.rint(blocks / scales.astype(np.float32)).clip(-largest, largest).astype(np.int8).view(np.uint8)

    def nibbles(codes: np.ndarray, run: int) -> np.ndarray:
        pairs = codes.reshape(count, -1, 2, run)
        return (pairs[:, :, 0] | pairs[:, :, 1] << 4).reshape(count, -1)

    def in_each(row: list[int]) -> np.ndarray:
        return np.broadcast_to(np.uint8(row), (count, len(row)))

    if kind.name == "Q8_0":
        parts = scales, codes
    elif kind.name == "Q4_0":
        parts = scales, nibbles(codes + 8, 16)
    elif kind.name == "Q4_K":
        parts = scales, 8 * scales, in_each([1] * 8 + [0x11] * 4), nibbles(codes + 8, 32)
    else:
        high = ((codes + 32) >> 4).reshape(count, 2, 4, 32) << np.uint8([0, 2, 4, 6])[:, None]
        parts = nibbles((codes + 32) & 15, 64), high.sum(2, np.uint8).reshape(count, -1), in_each([1] * 16), scales
    return np.hstack([part.view(np.uint8) for part in parts]).reshape(len(values), -1)
