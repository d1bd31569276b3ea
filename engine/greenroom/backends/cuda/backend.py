"""Loads a model onto the GPU, and hands each pass to the decoder's CUDA graphs or to the prefill."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from greenroom.backends.base import DraftToken, Floats, ModelInput, SamplingMetadata, StepOutput, ignore_progress
from greenroom.backends.cuda.cpu_prefill import CpuShare
from greenroom.backends.cuda.decode_ops import DecodeOps
from greenroom.backends.cuda.decoder import Decoder, Graphs
from greenroom.backends.cuda.elastic_cache import ElasticCache
from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.ops import Loaded, Residual
from greenroom.backends.cuda.prefill import Prefill
from greenroom.backends.cuda.prefill_ops import PrefillOps
from greenroom.backends.cuda.state import SequenceState
from greenroom.backends.cuda.weights import Weights
from greenroom.experts.counters import Counters, ExpertMap
from greenroom.experts.tier import ExpertTier
from greenroom.kvcache.sequence import Sequence
from greenroom.models.blocks import Model
from greenroom.native import Pool
from greenroom.planner.cuda_memory import lent_bytes
from greenroom.progress import Progress, silent
from greenroom.settings import Settings


class CudaSequence(Sequence):
    """Takes its VRAM, and the CUDA graphs that hold those addresses, from a free list. Closing puts them back."""

    def __init__(self, free: list[tuple[SequenceState, Graphs]]) -> None:
        self.state, self.graphs = free.pop()
        super().__init__(self.state.memory)
        self._free = free

    def close(self) -> None:
        if not self.is_closed:
            super().close()
            self._free.append((self.state, self.graphs))


class CudaBackend:
    """Everything is allocated and compiled here, before any kernel can be waiting for the CPU."""

    decode_ops: type[DecodeOps] = DecodeOps
    prefill_ops: type[PrefillOps] = PrefillOps
    cpu_share: type[CpuShare] = CpuShare

    def __init__(self, model: Model, settings: Settings, gpu: Gpu, progress: Progress = silent) -> None:
        self._gpu = gpu
        with ExitStack() as cleanup, gpu.working():
            cleanup.callback(gpu.close)
            pool = Pool(settings.pool_workers, settings.cpu_isa)
            cleanup.callback(pool.close)
            loaded = Loaded(model, settings, gpu, Weights(model, gpu, progress))
            state = SequenceState(model, settings, gpu)  # the plan has VRAM for one
            cleanup.callback(state.memory.close)
            share = self.cpu_share(model, settings, pool, gpu) if settings.expert_cache < model.expert_count else None
            self._tier = ExpertTier(model, settings, gpu, progress, lent_bytes=lent_bytes(model, settings))
            cleanup.callback(self._tier.close)
            self.notices = self._tier.notices
            if share:
                share.find_experts_at(self._tier.host_copies.addresses)
            self._elastic = ElasticCache(model, settings, self._tier, gpu)
            cleanup.callback(self._elastic.close)
            self._prefill = Prefill(loaded, self._tier, self._elastic, share, self.prefill_ops)
            self._decoder = Decoder(loaded, self._tier, pool, self.decode_ops)
            self._free = [(state, self._decoder.capture(state, progress))]
            self._warm_up(model, state, progress)
            self._elastic.start()
            self._cleanup = cleanup.pop_all()

    @property
    def counters(self) -> Counters:
        return replace(self._tier.counters)

    @property
    def cache_slots(self) -> int:
        return self._tier.slots

    def new_sequence(self) -> CudaSequence:
        if not self._free:
            raise ValueError("The CUDA backend has memory for one sequence at a time. Close the open one first.")
        return CudaSequence(self._free)

    def prefill(
        self, sequence: CudaSequence, inputs: ModelInput, after_layer: Callable[[float], None] = ignore_progress
    ) -> Callable[[], Floats]:
        sequence.begin_pass(inputs.position)
        with self._elastic.working():
            self._decoder.commit_to_tier()
            last_row = self._prefill.run(sequence.state, inputs, after_layer)
        sequence.seek(inputs.position + inputs.rows)
        return cache(partial(self._head, sequence.state, last_row))

    def end_prefill(self) -> None:
        with self._elastic.working():
            self._prefill.end()

    def decode(
        self, sequence: CudaSequence, inputs: ModelInput, sampling: SamplingMetadata | None = None
    ) -> StepOutput:
        sequence.begin_pass(inputs.position)
        with self._elastic.working():
            self._elastic.follow()
            output = self._decoder.decode(sequence.state, sequence.graphs, inputs, sampling)
        sequence.end_step(inputs.rows)
        return output

    def commit(self, sequence: CudaSequence, accepted: int) -> None:
        """It only takes note. The next pass replays DeltaNet's journal, and the tier adapts while a draft runs."""
        sequence.commit(accepted)
        self._decoder.accepted_rows = accepted

    def draft(self, sequence: CudaSequence, inputs: ModelInput, short_head: bool = False) -> DraftToken:
        sequence.check_draft(inputs.position, inputs.rows)
        with self._elastic.working():
            return self._decoder.draft(sequence.state, sequence.graphs, inputs, short_head)

    def expert_map(self) -> ExpertMap:
        return self._tier.expert_map()

    def describe(self) -> dict[str, Any]:
        return {"tier": self._tier.describe(), "gpu": self._gpu.describe()}

    def close(self) -> None:
        self._cleanup.close()

    def _head(self, state: SequenceState, last_row: Residual) -> Floats:
        with self._elastic.working():
            return self._decoder.head(state, last_row)

    def _warm_up(self, model: Model, state: SequenceState, progress: Progress) -> None:
        """Prefills one token, which compiles the prefill's kernels and starts cuBLAS."""
        progress("Warming up", 0, 1)
        ngram_rows = np.ones((1, model.ngram.key.columns), np.float32) if model.ngram else None
        inputs = ModelInput(0, np.ones((1, model.hidden), np.float32), ngram_rows)
        self._prefill.run(state, inputs, ignore_progress, warms_cache=False)
        self._prefill.end()
        self._tier.refill(every=True)
        self._tier.synchronize()
        counters = self._tier.counters
        counters.swaps = counters.prompt_experts_streamed = counters.prompt_experts_on_cpu = 0
        counters.swap_wait_ms = 0.0
        progress("Warming up", 1, 1)
