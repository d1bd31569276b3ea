"""Reads the tensors of a Hugging Face model folder for a conversion, a piece at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from greenroom.errors import UserError
from greenroom.hub import safetensors_folder
from greenroom.weights.dequantize import dequantize
from greenroom.weights.gguf_writer import TensorSource
from greenroom.weights.quantize import quantize
from greenroom.weights.types import TYPES, QuantType

_PIECE_VALUES = 2**18  # small enough to be quantised within the CPU's cache


class Weights:
    """The tensors of safetensors files, read a piece at a time."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder = folder
        self._tensors: dict[str, tuple[BinaryIO, int, dict[str, Any]]] = {}  # the file, its data's start, the entry
        for name in safetensors_folder.weight_files(folder):
            try:
                # The library checks the header. It would need torch to read bfloat16, and a CPU's engine may have none.
                with safe_open(folder / name, "numpy") as checked:
                    keys = checked.keys()
                file = files.enter_context((folder / name).open("rb"))
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            except (SafetensorError, OSError) as error:
                raise self._damaged(f"{name} cannot be read ({error})") from None
            self._tensors |= {key: (file, file.tell(), header[key]) for key in keys}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"The model in {self._folder} is damaged: {problem}. Download it again.")

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._tensors:
            raise self._damaged(f"the tensor {name} is missing")
        *_, entry = self._tensors[name]
        found, dtype = tuple(entry["shape"]), entry["dtype"]
        if found != shape or dtype not in ("F32", "F16", "BF16"):
            raise self._damaged(f"{name} is {dtype} {found}, and its config calls for floats {shape}")

    def pieces(self, name: str, step: int) -> Iterator[NDArray[np.float32]]:
        """`step` entries of the first axis at a time."""
        file, data_start, entry = self._tensors[name]
        (length, *inner), (first, end) = entry["shape"], entry["data_offsets"]
        stride = (end - first) // length
        for start in range(0, length, step):
            file.seek(data_start + first + start * stride)
            data = np.frombuffer(file.read(min(step, length - start) * stride), np.uint8)
            piece = dequantize(data, TYPES[entry["dtype"]]).reshape(-1, *inner)
            if not np.isfinite(piece).all():
                raise self._damaged(f"{name} holds values that are not finite")
            yield piece


class Unread:
    """Stands for weights that are as the config says."""

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        pass

    def pieces(self, name: str, step: int) -> Iterator[NDArray[np.float32]]:
        return iter(())


def copied(weights: Weights | Unread, name: str, source: str, kind: QuantType, *shape: int) -> TensorSource:
    """The tensor `source` with its values in the same order."""
    weights.check(source, shape)
    pieces = weights.pieces(source, max(1, _PIECE_VALUES // prod(shape[1:])))
    return TensorSource(name, kind, shape, (quantize(piece, kind) for piece in pieces))
