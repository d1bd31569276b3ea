"""The experts of a short prompt that the CPU computes, while PCIe carries the others to the GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from greenroom.backends.cuda.gpu import QUAD, Gpu
from greenroom.backends.cuda.launch import Kernel, Launch
from greenroom.experts.cpu_experts import describe_experts, run_experts
from greenroom.models.blocks import Model
from greenroom.native import Pool
from greenroom.native.structures import Experts
from greenroom.planner.cuda_memory import EXACT_ROWS, SHORT_CHUNK_PAIRS
from greenroom.progress import silent
from greenroom.settings import Settings

Integers = NDArray[np.int64]

_MOST_PAIRS = 2048  # of a layer
_SCATTER, _THREADS = Kernel("experts_prefill", "scatter_outputs"), 256


class CpuShare:
    """Inputs and outputs pass through mapped RAM. A layer's routing reaches the host only after the last one's outputs
    have been taken, so one buffer of each is enough."""

    def __init__(self, model: Model, settings: Settings, pool: Pool, gpu: Gpu) -> None:
        self._model, self._pool, self._gpu = model, pool, gpu
        rows = min(settings.prefill, SHORT_CHUNK_PAIRS * model.experts_per_layer // model.experts_used)
        pairs = min(_MOST_PAIRS, EXACT_ROWS * model.experts_per_layer)
        self._rows = gpu.shared((rows, model.hidden), np.float32)
        self._outputs = gpu.shared((pairs, model.hidden), np.float32)
        self._pairs = gpu.shared((pairs,), np.int64)
        self._layers: list[Experts] = []
        self._arrived: Any = None
        self._done = 0
        gpu.load([_SCATTER], silent)

    def find_experts_at(self, host_addresses: NDArray[np.int64]) -> None:
        """As `HostCopies.addresses`. Those are made after this object, so that they cannot use up its pinned RAM."""
        layers = zip(self._model.layers, host_addresses, strict=True)
        self._layers = [describe_experts(layer.moe.experts, host_copies) for layer, host_copies in layers]

    def rows_arrive_with(self, launch: Callable[[int], None]) -> None:
        """Begins a layer. `launch` has the GPU write the chunk's inputs, as floats, to the address that it gets."""
        launch(self._rows.ctypes.data)
        self._arrived, self._done = self._gpu.mark(), 0

    def has_room_for(self, pairs: int) -> bool:
        return self._done + pairs <= len(self._pairs)

    def compute(self, layer: int, pairs: Integers, experts: NDArray[np.int32]) -> None:
        """These (row, choice) pairs, each with its expert."""
        if not self._done:
            self._gpu.synchronize(self._arrived)
        taken = slice(self._done, self._done + len(pairs))
        x = self._rows[pairs // self._model.experts_used]
        run_experts(self._pool, self._layers[layer], x, experts, self._outputs[taken])
        self._pairs[taken], self._done = pairs, taken.stop

    def scatter(self, outputs: torch.Tensor) -> None:
        """Ends the layer: has the GPU put what was computed among the other pairs' `outputs`."""
        if self._done:
            arguments = (self._pairs.ctypes.data, self._outputs.ctypes.data, self._outputs[0].nbytes // QUAD)
            self._gpu.launch(Launch(_SCATTER, (self._done,), _THREADS, *arguments, self._gpu.link, outputs))
