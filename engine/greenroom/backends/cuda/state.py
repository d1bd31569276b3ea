"""One sequence's KV cache and recurrent state on the GPU, laid out as each block's kernel describes."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from greenroom.backends.base import ModelInput
from greenroom.backends.cuda.gpu import Gpu
from greenroom.kvcache.device_state import PAGE_TOKENS, Region, SequenceMemory
from greenroom.models.blocks import Attention, Model
from greenroom.planner import cuda_memory
from greenroom.settings import MAX_STEP_ROWS, Settings

Places = tuple[int, ...]
"""Two of common.cuh's Place: the model's, and the MTP layer's."""

PLACES_WORDS = 8


class KvCache(NamedTuple):
    """As in kv_cache.cuh. 0 is a null pointer."""

    records: int
    tokens: int
    block_keys: int
    raw_keys: int
    host_copy: int
    tags: int
    claims: int


class SequenceState:
    """Nothing is ever cleared: a pass at position 0 starts afresh, and nothing past the position is read."""

    def __init__(self, model: Model, settings: Settings, gpu: Gpu) -> None:
        self._settings, self._gpu = settings, gpu
        self.places = torch.zeros(PLACES_WORDS, dtype=torch.int32, device=gpu.device)
        self._serial = 0
        self._folded = np.zeros(1, np.int64)  # how many tokens DeltaNet's state holds. Its journal has those after
        self._held: list[torch.Tensor] = []
        self._tags: list[torch.Tensor] = []
        self._regions: list[Region] = []

        self.recurrent: dict[object, tuple[int, ...]] = {}
        """The addresses of `cuda_memory.recurrent_state_sizes`."""
        parts = cuda_memory.recurrent_state_sizes(model)
        self._is_recurrent = bool(parts)
        if parts:
            at = self._region(sum(map(sum, parts.values())))
            self._regions.append(Region(self._folded.ctypes.data, self._folded.nbytes, in_ram=True))
            for block, sizes in parts.items():
                *starts, at = accumulate(sizes, initial=at)
                self.recurrent[block] = tuple(starts)
        self.kv = {block: self._kv_cache(block) for block in model.mixers if isinstance(block, Attention)}
        self.memory = SequenceMemory(self._regions, gpu, self._before_copy)

    def begin_step(self, inputs: ModelInput) -> Places:
        return self._begin(inputs, folds=0)

    def begin_span(self, chunks: list[ModelInput]) -> torch.Tensor:
        """Each chunk's places, on the GPU."""
        places = [self._begin(chunk, folds=chunk.rows) for chunk in chunks]
        self._invalidate_resident()
        return torch.tensor(places, dtype=torch.int32, device=self._gpu.device)

    def places_for(self, inputs: ModelInput, replay: int = 0) -> Places:
        if not 0 <= inputs.position <= self._settings.max_context - inputs.rows:  # the kernels trust this
            raise ValueError(f"{inputs.rows} rows from position {inputs.position} do not fit the context")
        self._serial = self._serial % (2**31 - 1) + 1
        return inputs.position, replay, self._serial, 0, max(inputs.position - 1, 0), 0, self._serial, 0

    def _begin(self, inputs: ModelInput, folds: int) -> Places:
        replay = inputs.position - int(self._folded[0]) if inputs.position and self._is_recurrent else 0
        if not 0 <= replay <= MAX_STEP_ROWS:
            raise ValueError(f"A pass at position {inputs.position} does not follow the last one")
        places = self.places_for(inputs, replay)
        self._folded[0] = inputs.position + folds
        return places

    def _kv_cache(self, block: Attention) -> KvCache:
        settings, indexer = self._settings, block.indexer
        tokens, record = cuda_memory.resident_tokens(block, settings), cuda_memory.record_bytes(block, settings)
        if not indexer:
            return KvCache(self._region(tokens * record, 0 if block.window else PAGE_TOKENS * record), tokens, *[0] * 5)
        blocks, straddle = divmod(PAGE_TOKENS, indexer.block_tokens)  # keys that straddle pages go with checkpoints
        keys = self._region(
            cuda_memory.block_key_bytes(block, settings), 0 if straddle else blocks * indexer.head_size * 2
        )
        (raw_keys,) = self.recurrent[block]
        if not (size := cuda_memory.offloaded_kv_bytes(block, settings)):
            return KvCache(self._region(tokens * record, PAGE_TOKENS * record), tokens, keys, raw_keys, 0, 0, 0)
        host_copy = self._gpu.shared((size,), np.uint8).ctypes.data
        self._regions.append(Region(host_copy, size, PAGE_TOKENS * record, in_ram=True))
        lines = tokens // indexer.block_tokens
        self._tags.append(tags := torch.full((lines,), -1, dtype=torch.int32, device=self._gpu.device))
        copies, claims = self._zeros(tokens * record), self._zeros(tags.nbytes)
        return KvCache(copies, tokens, keys, raw_keys, host_copy, tags.data_ptr(), claims)

    def _before_copy(self, replaces_page: bool) -> None:
        with self._gpu.working():
            if replaces_page:
                self._invalidate_resident()
            self._gpu.synchronize()

    def _invalidate_resident(self) -> None:
        """Empties VRAM's cache of an offloaded KV cache, whose host copy is about to change outside a decode step."""
        for tags in self._tags:
            tags.fill_(-1)

    def _region(self, size: int, page_bytes: int = 0) -> int:
        self._regions.append(Region(self._zeros(size), size, page_bytes))
        return self._regions[-1].address

    def _zeros(self, size: int) -> int:
        self._held.append(torch.zeros(size, dtype=torch.uint8, device=self._gpu.device))
        return self._held[-1].data_ptr()
