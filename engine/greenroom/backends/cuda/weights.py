"""The weights that stay in VRAM: the dense ones, and all of an MTP layer."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from greenroom.backends.cuda.gpu import QUAD, Gpu
from greenroom.backends.cuda.launch import Kernel, Launch, ceil_div, template
from greenroom.experts.layout import ExpertLayout, addresses_in_file
from greenroom.models.blocks import FeedForward, Model
from greenroom.models.mixer_blocks import Rope
from greenroom.native import dequantize_rows
from greenroom.planner.cuda_memory import mtp_experts
from greenroom.progress import Progress
from greenroom.weights.dequantize import scales_of
from greenroom.weights.types import Tensor

_ALIGNMENT = 256
_GROUP_BYTES = 128 * 2**20  # between reports of progress
_STAGING_BYTES = 32 * 2**20
_THREADS = 128


class Weights:
    """The dense tensors, packed as in the file, in one allocation. They cross PCIe in the background."""

    def __init__(self, model: Model, gpu: Gpu) -> None:
        self._gpu, self._device = gpu, gpu.device
        tensors = model.dense_tensors() + (model.mtp.dense_tensors() if model.mtp else [])
        starts = np.cumsum([0, *(ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT for tensor in tensors)]).tolist()
        base = gpu.allocate(starts[-1])
        self._addresses: dict[Tensor, int] = {
            tensor: base + start for tensor, start in zip(tensors, starts, strict=False)
        }
        self._derived: dict[Tensor | Rope | FeedForward, torch.Tensor] = {}
        self._scales: dict[Tensor, float] = {}
        if mtp := model.mtp_layer:
            self.mtp_experts = mtp_experts(mtp)
            """Their types and shapes on the GPU."""
            self.first_mtp_slot = load_experts(mtp.layer.moe.experts, self.mtp_experts, gpu)
        pieces = np.array([(self._addresses[tensor], tensor.address, tensor.nbytes) for tensor in tensors], np.int64)
        groups = np.split(pieces, np.flatnonzero(np.diff(np.array(starts[:-1]) // _GROUP_BYTES)) + 1)
        self._copies = [(gpu.copy_ahead(group, None), int(group[:, 2].sum())) for group in groups]

    def await_copies(self, progress: Progress) -> None:
        """Before any kernel reads them."""
        done, total = 0, sum(size for _, size in self._copies)
        for landed, size in self._copies:
            self._gpu.await_copies(landed)
            progress("Loading dense weights", done := done + size, total)
        self._gpu.synchronize()

    def packed(self, tensor: Tensor) -> int:
        return self._addresses[tensor]

    def first_rows(self, matrix: Tensor, count: int) -> Tensor:
        """A matrix that shares this one's memory."""
        shorter = replace(matrix, shape=(count, matrix.columns))
        self._addresses[shorter] = self._addresses[matrix]
        return shorter

    def floats(self, tensor: Tensor | None) -> int:
        """The address of a small tensor as float32, or 0 for none."""
        if tensor is None:
            return 0
        if tensor.type.name == "F32":
            return self._addresses[tensor]
        if tensor not in self._derived:
            self._derived[tensor] = torch.from_numpy(dequantize_rows(tensor, np.arange(tensor.rows))).to(self._device)
        return self._derived[tensor].data_ptr()

    def biases(self, experts: FeedForward, shared: FeedForward | None = None) -> tuple[int, ...]:
        """As common.cuh's ExpertBiases."""
        return *(self.floats(matrix.bias) for matrix in experts.matrices), self.scales(experts), self.scales(shared)

    def scale(self, matrix: Tensor) -> float:
        """Kept, so that a prefill does not touch the file."""
        if matrix not in self._scales:
            self._scales[matrix] = scales_of(matrix).item() if matrix.scale else 1.0
        return self._scales[matrix]

    def scales(self, block: FeedForward | None) -> int:
        """The address of its `scales`, or 0 if it has none."""
        if not (block and block.is_scaled):
            return 0
        if block not in self._derived:
            self._derived[block] = torch.from_numpy(block.scales()).to(self._device)
        return self._derived[block].data_ptr()

    def frequencies(self, rope: Rope) -> torch.Tensor:
        if rope not in self._derived:
            exponents = torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims
            self._derived[rope] = (1.0 / rope.base**exponents * torch.tensor(rope.scales())).to(self._device)
        return self._derived[rope]


def load_experts(stored: FeedForward, held: FeedForward, gpu: Gpu) -> int:
    """The address of the first. `held` has each matrix in the type of `stored`, or in Q2_0."""
    layout, addresses = ExpertLayout.of(held), addresses_in_file(stored)
    first = gpu.allocate(len(addresses) * layout.nbytes)
    for matrix, wanted, sources, offset in zip(
        stored.matrices, held.matrices, addresses.T, layout.offsets, strict=True
    ):
        if wanted.type == matrix.type:
            _copy_matrices(matrix, sources, first + offset, layout.nbytes, gpu)
        else:
            _requantize(matrix, sources, first + offset, layout.nbytes, gpu)
            torch.cuda.empty_cache()  # or torch would keep the staging buffer
    return first


def _copy_matrices(matrix: Tensor, sources: NDArray[np.int64], target: int, stride: int, gpu: Gpu) -> None:
    targets = target + np.arange(len(sources)) * stride
    gpu.copy(np.stack([targets, sources, np.full_like(sources, matrix.matrix_bytes)], -1))


def _requantize(matrix: Tensor, sources: NDArray[np.int64], target: int, stride: int, gpu: Gpu) -> None:
    kernel = Kernel("requantize", template("requantize_q2_0", matrix.type.id))
    blocks, at_once = matrix.rows * matrix.columns // 64, ceil_div(_STAGING_BYTES, matrix.matrix_bytes)
    staging = torch.empty(at_once * matrix.matrix_bytes + QUAD, dtype=torch.uint8, device=gpu.device)
    for start in range(0, len(sources), at_once):
        some = sources[start : start + at_once]
        gpu.synchronize()  # copies run on another stream, and would not wait for the kernel that reads the buffer
        _copy_matrices(matrix, some, staging.data_ptr(), matrix.matrix_bytes, gpu)
        grid = ceil_div(blocks, _THREADS), len(some)
        gpu.launch(Launch(kernel, grid, _THREADS, staging, blocks, target + start * stride, stride))
    gpu.synchronize()
