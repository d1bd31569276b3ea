"""Writes a GGUF file on all cores."""

from pathlib import Path

import numpy as np

from greenroom.weights.gguf_writer import TensorSource, encode_header

from .walk import in_parallel

_PIECE = 2**24


def write(path: Path, keys: dict[str, object], tensors: list[TensorSource], hollow: bool = False) -> Path:
    """A hollow file is the header over a sparse file, and no tensor's pieces are asked for."""
    header = encode_header(keys, tensors)
    *starts, size = np.cumsum([len(header), *(tensor.nbytes + -tensor.nbytes % 32 for tensor in tensors)]).tolist()
    with path.open("wb") as file:
        file.write(header)
        file.truncate(size)
    if hollow:
        return path
    out = np.asarray(np.memmap(path, np.uint8, "r+"))

    def copies():
        for tensor, start in zip(tensors, starts, strict=True):
            end = start
            for piece in tensor.pieces:
                flat = piece.reshape(-1).view(np.uint8)
                place, end = out[end : end + flat.size], end + flat.size
                yield from ((place[at : at + _PIECE], flat[at : at + _PIECE]) for at in range(0, flat.size, _PIECE))
            if end - start != tensor.nbytes:
                raise ValueError(f"the pieces of {tensor.name} do not add up to {tensor.nbytes} bytes")

    in_parallel(lambda copy: np.copyto(*copy), copies())
    return path
