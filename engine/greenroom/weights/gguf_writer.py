"""Writes GGUF files, a piece at a time. The `gguf` package cannot do it for us, as it does not know Q2_0."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from greenroom.errors import UserError
from greenroom.files import atomic_write
from greenroom.progress import Progress, silent
from greenroom.weights.gguf_header import ARRAY, DEFAULT_ALIGNMENT, MAGIC, NUMBER_CODES, STRING, VERSION
from greenroom.weights.types import QuantType


@dataclass(frozen=True)
class TensorSource:
    name: str
    type: QuantType
    shape: tuple[int, ...]  # slowest axis first
    pieces: Iterable[NDArray[np.uint8]]  # the packed bytes, in order; a generator keeps one piece in memory

    @property
    def nbytes(self) -> int:
        return self.type.bytes_for(prod(self.shape))


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorSource],
    progress: Progress = silent,
    stage: str = "Writing",
) -> Path:
    """The file appears whole or not at all.

    A Python int is stored as u32 and a float as f32; numpy's scalars and arrays keep their types.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial, partial.open("wb") as file:
            file.write(encode_header(metadata, tensors))
            _write_data(file, tensors, progress, stage)
    except OSError as error:
        raise UserError(
            f"{path} cannot be written: {error.strerror}. Check that its folder can be written to and has "
            f"{sum(tensor.nbytes for tensor in tensors) / 1e6:,.0f} MB free, and that the file is not in use."
        ) from None
    return path


def encode_header(metadata: Mapping[str, Any], tensors: Sequence[TensorSource]) -> bytes:
    """Everything before the first tensor's bytes."""
    parts = [struct.pack("<4sIQQ", MAGIC, VERSION, len(tensors), len(metadata))]
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    offset = 0
    for tensor in tensors:
        axes = len(tensor.shape)
        parts += [_string(tensor.name), struct.pack(f"<I{axes}QIQ", axes, *tensor.shape[::-1], tensor.type.id, offset)]
        offset += tensor.nbytes + len(_padding(tensor.nbytes))
    header = b"".join(parts)
    return header + _padding(len(header))


def _write_data(file: BinaryIO, tensors: Sequence[TensorSource], progress: Progress, stage: str) -> None:
    done, total = 0, sum(tensor.nbytes for tensor in tensors)
    for tensor in tensors:
        end = done + tensor.nbytes
        for piece in tensor.pieces:
            done += file.write(np.ascontiguousarray(piece).data)
            progress(stage, done, total)
        if done != end:
            raise ValueError(f"the pieces of {tensor.name} do not add up to {tensor.nbytes} bytes")
        file.write(_padding(tensor.nbytes))


def _padding(size: int) -> bytes:
    return bytes(-size % DEFAULT_ALIGNMENT)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, Sequence):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value, {int: "<u4", float: "<f4"}.get(type(value)))
    kind = next(kind for kind, code in NUMBER_CODES.items() if np.dtype("<" + code) == numbers.dtype)
    prefix = struct.pack("<IIQ", ARRAY, kind, len(numbers)) if numbers.ndim else struct.pack("<I", kind)
    return prefix + numbers.tobytes()
