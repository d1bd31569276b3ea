"""An outline: the description of a model that is not downloaded, so that it can be planned.

The family's `build` runs as it does on a file, and gets a tensor without data for each one that it asks for. The types
of single tensors are not known, so experts get the mean bytes a value of the file's experts, and all other tensors
those of the rest of the file.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil, prod
from pathlib import Path

import numpy as np

from greenroom.models import FAMILIES
from greenroom.models.blocks import Model
from greenroom.models.loader import Loader
from greenroom.weights.gguf import GgufFile
from greenroom.weights.types import TYPES, QuantType, Tensor


def build_outline(
    name: str,
    architecture: str,
    keys: Mapping[str, object],
    *,
    tied: bool,
    dense_bytes: int,
    expert_bytes: int,
    expert_type: str,
) -> Model:
    """`keys` are the GGUF keys that sizes depend on, without the architecture's prefix, and `vocab_size`.

    `dense_bytes` include the embedding. `expert_type` is that of the experts' gate and up matrices.
    """
    metadata = {f"{architecture}.{k}": np.array(v) if isinstance(v, tuple) else v for k, v in keys.items()}
    header = GgufFile(Path(), [(metadata | {"general.name": name}, [])])

    def build(dense_value_bytes: float, expert_value_bytes: float) -> Model:
        loader = _OutlineLoader(header, architecture, tied, dense_value_bytes, expert_value_bytes, expert_type)
        return replace(FAMILIES[architecture](loader), file=None)

    counted = build(1, 1)
    biases = counted.expert_bias_bytes
    dense_values = sum(tensor.nbytes for tensor in {*counted.dense_tensors(), counted.embedding}) - biases
    expert_values = sum(prod(matrix.shape) for layer in counted.layers for matrix in layer.moe.experts.matrices)
    return build((dense_bytes - biases) / dense_values, expert_bytes / expert_values)


class _OutlineLoader(Loader):
    def __init__(
        self,
        header: GgufFile,
        architecture: str,
        tied: bool,
        dense_value_bytes: float,
        expert_value_bytes: float,
        expert_type: str,
    ) -> None:
        super().__init__(header, architecture)
        self._tied = tied
        self._dense_value_bytes = dense_value_bytes
        self._expert_value_bytes = expert_value_bytes
        self._expert_type = expert_type

    def number(self, key: str, default: float | None = None) -> float:
        """No size depends on a real number."""
        return 1.0

    def holds(self, name: str) -> bool:
        """No matrices are fused."""
        return name == "output" and not self._tied

    def table(self, name: str, columns: int) -> Tensor:
        return self.matrix(name, self.count("vocab_size"), columns)

    def floats(self, name: str, *shape: int, suffix: str = ".weight") -> Tensor:
        return self._take(name + suffix, shape)

    def _layer_count(self) -> int:
        return self.count("block_count")

    def _take(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        def row_type(like: str, value_bytes: float) -> QuantType:
            return QuantType(like, -1, shapes[0][-1], ceil(shapes[0][-1] * value_bytes))

        if name.endswith("_exps.bias"):
            kind = TYPES["F32"]
        elif name.endswith("_exps.weight"):
            kind = row_type("mean" if "ffn_down" in name else self._expert_type, self._expert_value_bytes)
        else:
            kind = row_type("mean", self._dense_value_bytes)
        return Tensor(name, kind, shapes[0], np.empty(0, np.uint8))
