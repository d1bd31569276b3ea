"""One GPU's run of layers, with all that it keeps for them. A model on one GPU is a single stage."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, NamedTuple

from greenroom.backends.cuda.cpu_prefill import CpuShare
from greenroom.backends.cuda.decode_ops import DecodeOps
from greenroom.backends.cuda.decoder import Decoder, LastDecoder
from greenroom.backends.cuda.elastic_cache import ElasticCache
from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.hand_over import HandOver
from greenroom.backends.cuda.ops import Loaded
from greenroom.backends.cuda.prefill import Prefill
from greenroom.backends.cuda.prefill_ops import PrefillOps
from greenroom.backends.cuda.state import StatePool
from greenroom.backends.cuda.tower import CudaTowerOps
from greenroom.backends.cuda.weights import Weights
from greenroom.experts.first_placement import FirstPlacement
from greenroom.experts.tier import ExpertTier
from greenroom.native import Pool
from greenroom.planner.stages import Stage
from greenroom.progress import Progress


class Operations(NamedTuple):
    """A benchmark swaps in slower ones."""

    decode: type[DecodeOps] = DecodeOps
    prefill: type[PrefillOps] = PrefillOps
    tower: type[CudaTowerOps] = CudaTowerOps
    cpu_share: type[CpuShare] = CpuShare


class CudaStage:
    """It loads in two parts, so that no stage's host copies use up the pinned RAM that another cannot do without."""

    def __init__(self, planned: Stage, gpu: Gpu, pool: Pool, ops: Operations) -> None:
        self._index, self.model, self._settings = planned
        self.gpu, self._pool, self._ops = gpu, pool, ops
        model, settings = self.model, self._settings
        with gpu.working():
            self._loaded = Loaded(model, settings, gpu, Weights(model, gpu))
            self.states = StatePool(model, settings, gpu)
            has_misses = settings.expert_cache < model.expert_count
            self._share = ops.cpu_share(model, settings, pool, gpu) if has_misses else None
            self.outbox = None if model.has_head else HandOver(model, gpu)

    def load_experts(
        self, first: FirstPlacement, inbox: HandOver | None, cleanup: ExitStack, progress: Progress
    ) -> None:
        """The second part. `inbox` is the `outbox` of the stage before."""
        model, settings, gpu, loaded = self.model, self._settings, self.gpu, self._loaded
        with gpu.working():
            cleanup.callback(first.loader.close)  # before the GPU, whose driver it pins with
            self.tier = ExpertTier(model, settings, gpu, first=first)
            cleanup.callback(self.tier.close)
            if self._share:
                self._share.find_experts_at(self.tier.host_copies.addresses)
            self.elastic = ElasticCache(model, settings, self.tier, self.states, gpu)
            cleanup.callback(self.elastic.close)
            self.prefill = Prefill(loaded, self.tier, self.elastic, self._share, self._ops.prefill)
            decoder = LastDecoder if model.has_head else Decoder
            self.decoder = decoder(loaded, self.states, self.tier, self._pool, self._ops.decode, (inbox, self.outbox))
            self.decoder.capture(progress)  # while RAM is filled and pinned
            self.tier.load(progress)
            loaded.weights.await_copies(progress)

    def start(self) -> None:
        """After the warm-up, which is not counted."""
        with self.elastic.working():
            self.tier.refill(every=True)
            self.tier.synchronize()
        counters = self.tier.counters
        counters.swaps = counters.prompt_experts_streamed = counters.prompt_experts_on_cpu = 0
        counters.disk_reads = counters.disk_bytes = 0
        counters.swap_wait_ms = counters.disk_wait_ms = 0.0
        self.elastic.start()

    def describe(self) -> dict[str, Any]:
        return {"first_layer": self.model.first_layer, "tier": self.tier.describe(), "gpu": self.gpu.describe()}

    def status(self) -> dict[str, Any]:
        """As an entry of `Backend.gpus`."""
        return {
            "index": self._index,
            "name": self.gpu.name,
            "uuid": self.gpu.uuid,
            "first_layer": self.model.first_layer,
            "layers": len(self.model.layers),
            "expert_count": self.model.expert_count,
            "cache_slots": self.tier.slots,
            "counters": asdict(self.tier.counters),
        }
