"""Prefills a stage layer by layer over spans of chunks, so that an uncached expert crosses PCIe once a span."""

from collections.abc import Generator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from greenroom.backends.base import ModelInput
from greenroom.backends.cuda.cpu_prefill import CpuShare
from greenroom.backends.cuda.elastic_cache import ElasticCache
from greenroom.backends.cuda.expert_streaming import ExpertStream
from greenroom.backends.cuda.gpu import QUAD
from greenroom.backends.cuda.ops import Loaded, Residual
from greenroom.backends.cuda.prefill_ops import PrefillOps
from greenroom.backends.cuda.state import PlacePair, StageState
from greenroom.experts import prefill
from greenroom.experts.layout import layer_sizes
from greenroom.experts.tier import ExpertTier
from greenroom.models.forward import run_mixer, run_moe, store_mtp_kv
from greenroom.planner.cuda_memory import PrefillMemory, is_short


class Span(NamedTuple):
    chunks: list[ModelInput]
    places: list[PlacePair]
    warms_cache: bool

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)


class Prefill:
    """Each chunk meets the same kernels with the same inputs however the spans are cut, so that changes no bit."""

    def __init__(
        self, loaded: Loaded, tier: ExpertTier, elastic: ElasticCache, share: CpuShare | None, ops: type[PrefillOps]
    ) -> None:
        self._loaded, self._tier, self._elastic, self._share, self._ops = loaded, tier, elastic, share, ops
        chunk_rows = min(loaded.settings.prefill, loaded.settings.max_context)
        self._stream = ExpertStream(loaded.model, tier, loaded.gpu, chunk_rows)
        self._slot_bytes = int(layer_sizes(loaded.model).max())
        self._memory: PrefillMemory | None = None
        self._ring: torch.Tensor | None = None
        self._streamed_for: Span | None = None  # the span whose experts the ring has

    def set_aside(self, nbytes: int) -> None:
        """Borrows this much for a vision tower, in place of a span's buffers. It is kept until `borrow` or `end`."""
        self._stream.drain()
        self._tier.is_frozen = True
        self._ring = self._memory = None
        self._elastic.lend(nbytes, self._elastic.room())

    def end(self) -> None:
        self._tier.is_frozen, self._streamed_for = False, None
        self._stream.drain()
        self._tier.synchronize()
        self._ring = self._memory = None
        self._elastic.lend(0, self._elastic.room())
        prefill.end_prefill(self._tier)

    def borrow(self, tokens: int) -> PrefillMemory:
        """The VRAM for the spans of this many tokens."""
        self._stream.drain()
        self._tier.is_frozen, room = True, self._elastic.room()
        memory = self._elastic.for_prefill(tokens, room)
        if memory != self._memory or self._ring is None:
            self._ring = self._memory = None
            self._elastic.lend(memory.nbytes, room)
            size = memory.expert_slots * self._slot_bytes + QUAD
            self._ring, self._memory = torch.empty(size, dtype=torch.uint8, device=self._loaded.gpu.device), memory
        return memory

    def run(
        self, state: StageState, span: Span, received: list[torch.Tensor]
    ) -> Generator[float, None, list[Residual]]:
        """Yields the share of its layers that is launched. A later stage takes each chunk's streams out of `received`.
        It returns those for the next stage, or else the last row's alone."""
        loaded, model, gpu, elastic = self._loaded, self._loaded.model, self._loaded.gpu, self._elastic
        places = zip(span.chunks, state.begin_span(span.places), strict=True)
        passes = [self._ops(loaded, state.layout, chunk, place, self._stream) for chunk, place in places]
        self._stream_from(0, span)
        for ops in passes[: len(received)]:
            ops.receive_streams(received.pop(0))
        for layer, ops in product(model.leading, passes):
            run_mixer(layer, ops)
            run_moe(layer, ops)
        earlier: Any = None
        layers, expected = model.routed_layers, 0
        for number, layer in enumerate(layers):
            resizes = elastic.resizes
            if number:
                yield number / len(layers)
            goes_back, expected = layer.moe.layer != expected, layer.moe.layer + 1
            if goes_back or self._streamed_for is not span or elastic.is_due or elastic.resizes != resizes:
                self._stream_from(layer.moe.layer, span)
            # All the mixers come first, which gives PCIe the most time for the layer's experts.
            for half in run_mixer, run_moe:
                for ops in passes:
                    half(layer, ops)
            if earlier is not None:  # the host keeps one layer ahead of the GPU, and so can stop it soon
                gpu.synchronize(earlier)
            earlier = gpu.mark()
        if not model.has_head:
            return [Residual(ops.written_streams()) for ops in passes]
        last_row = passes[-1].residual.last_row()
        while model.mtp and passes:
            store_mtp_kv(model, model.mtp, passes.pop(0))
        return [last_row]

    def _stream_from(self, layer: int, span: Span) -> None:
        assert self._ring is not None and self._memory
        self._streamed_for = None  # should this fail, the span that it passes must start its stream again
        self._stream.drain()
        self._elastic.follow()
        ring = self._ring.data_ptr() + np.arange(self._memory.expert_slots) * self._slot_bytes
        short = is_short(self._loaded.model, self._loaded.settings, span.rows)
        self._stream.begin(layer, ring, span.rows, short, self._share, span.warms_cache)
        self._streamed_for = span
