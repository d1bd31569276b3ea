"""Loads a model onto the card, and sends each step to a decode graph or through a batched read."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from greenroom.backends.base import DraftToken, Floats, ModelInput, SamplingMetadata, StepOutput, carry_on
from greenroom.backends.cuda.cpu_prefill import CpuShare
from greenroom.backends.cuda.decode_ops import DecodeOps
from greenroom.backends.cuda.decoder import Decoder
from greenroom.backends.cuda.elastic_cache import ElasticCache
from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.ops import Loaded, Residual
from greenroom.backends.cuda.prefill import Prefill
from greenroom.backends.cuda.prefill_ops import PrefillOps
from greenroom.backends.cuda.state import SequenceState
from greenroom.backends.cuda.weights import Weights
from greenroom.experts.counters import Counters, ExpertMap
from greenroom.experts.tier import ExpertTier
from greenroom.models.blocks import Model
from greenroom.native import Pool
from greenroom.planner.cuda_memory import lent_bytes
from greenroom.progress import Progress, silent
from greenroom.settings import Settings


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
            weights = Weights(model, gpu, progress)
            state = SequenceState(model, settings, gpu)
            self.sequence = state.memory
            cleanup.callback(self.sequence.close)
            self._loaded = Loaded(model, settings, gpu, weights, state)
            share = self.cpu_share(model, settings, pool, gpu) if settings.expert_cache < model.expert_count else None
            self._tier = ExpertTier(model, settings, gpu, progress, lent_bytes=lent_bytes(model, settings))
            cleanup.callback(self._tier.close)
            self.notices = self._tier.notices
            if share:
                share.find_experts_at(self._tier.host_copies.addresses)
            self._elastic = ElasticCache(model, settings, self._tier, gpu)
            cleanup.callback(self._elastic.close)
            self._prefill = Prefill(self._loaded, self._tier, self._elastic, share, self.prefill_ops)
            self._decoder = Decoder(self._loaded, self._tier, pool, self.decode_ops, progress)
            self._warm_up(progress)
            self._elastic.start()
            self._cleanup = cleanup.pop_all()

    @property
    def counters(self) -> Counters:
        return replace(self._tier.counters)

    @property
    def cache_slots(self) -> int:
        return self._tier.slots

    def decode(self, step: ModelInput, draws: SamplingMetadata | None = None) -> StepOutput:
        with self._elastic.working():
            self._elastic.follow()
            return self._decoder.decode(step, draws)

    def draft(self, step: ModelInput, short_head: bool = False) -> DraftToken:
        with self._elastic.working():
            return self._decoder.draft(step, short_head)

    def prefill(self, step: ModelInput, after_layer: Callable[[float], None] = carry_on) -> Callable[[], Floats]:
        with self._elastic.working():
            self._decoder.conclude_window(step)
            return cache(partial(self._head, self._prefill.run(step, after_layer)))

    def end_prefill(self) -> None:
        with self._elastic.working():
            self._prefill.end()

    def expert_map(self) -> ExpertMap:
        return self._tier.expert_map()

    def describe(self) -> dict[str, Any]:
        return {"tier": self._tier.describe(), "gpu": self._gpu.describe()}

    def close(self) -> None:
        self._cleanup.close()

    def _head(self, last_row: Residual) -> Floats:
        with self._elastic.working():
            return self._decoder.head(last_row)

    def _warm_up(self, progress: Progress) -> None:
        """Reads one token as a batch, which compiles a batch's kernels and starts cuBLAS."""
        progress("Warming up", 0, 1)
        model, tier = self._loaded.model, self._tier
        ngram_rows = np.ones((1, model.ngram.key.columns), np.float32) if model.ngram else None
        self._prefill.run(
            ModelInput(0, np.ones((1, model.hidden), np.float32), ngram_rows), carry_on, warms_cache=False
        )
        self._prefill.end()
        tier.refill(every=True)
        tier.synchronize()
        counters = tier.counters
        counters.swaps = counters.prompt_experts_streamed = counters.prompt_experts_on_cpu = 0
        counters.swap_wait_ms = 0.0
        progress("Warming up", 1, 1)
