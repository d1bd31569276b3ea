"""`--verify`: reads completed copies back and compares them with the file."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from greenroom.errors import LastingFault
from greenroom.experts.counters import Counters
from greenroom.experts.layout import layouts
from greenroom.experts.slot_memory import SlotMemory
from greenroom.models.blocks import Model

Integers = NDArray[np.int64]

_BUFFER_BYTES = 32 * 2**20


class Verifier:
    def __init__(self, model: Model, memory: SlotMemory, counters: Counters) -> None:
        self._model, self._memory, self._counters = model, memory, counters
        self._layouts = layouts(model)
        largest = max(layout.nbytes for layout in self._layouts)
        self._buffer = memory.shared((max(1, _BUFFER_BYTES // largest), largest), np.uint8)
        self._first_bad: int | None = None

    def check_slots(self, experts: Integers, addresses: Integers) -> None:
        rows = self._buffer.ctypes.data + np.arange(len(self._buffer)) * self._buffer.shape[1]
        for start in range(0, len(experts), len(rows)):
            some, slots = experts[start : start + len(rows)], addresses[start : start + len(rows)]
            sizes = [self._layouts[expert // self._model.experts_per_layer].nbytes for expert in some.tolist()]
            self._memory.copy_back(np.stack([rows[: len(some)], slots, sizes], -1))
            self.check_ram(some, rows[: len(some)])

    def check_ram(self, experts: Integers, addresses: Integers) -> None:
        for expert, address in zip(experts.tolist(), addresses.tolist(), strict=True):
            layer, index = divmod(expert, self._model.experts_per_layer)
            layout, matrices = self._layouts[layer], self._model.layers[layer].moe.experts.matrices
            if all(
                ctypes.string_at(address + offset, size) == matrix.stack[index].tobytes()
                for matrix, offset, size in zip(matrices, layout.offsets, layout.sizes, strict=True)
            ):
                self._counters.verified_ok += 1
            else:
                self._counters.verified_bad += 1
                self._first_bad = expert if self._first_bad is None else self._first_bad

    def raise_if_bad(self) -> None:
        """After one bad copy no answer can be trusted, so this goes on failing."""
        if self._first_bad is not None:
            layer, index = divmod(self._first_bad, self._model.experts_per_layer)
            raise LastingFault(
                f"{self._counters.verified_bad} copies of experts differed from the file, first that of expert {index} "
                f"in layer {layer}. Restart the engine. If it happens again, test the RAM and undo any overclocking."
            )
