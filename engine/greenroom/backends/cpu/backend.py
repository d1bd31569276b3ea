"""Runs a model on the CPU alone, with the GPU's expert tier over slots in RAM."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from greenroom.backends.base import DraftToken, Floats, ModelInput, SamplingMetadata, StepOutput, carry_on
from greenroom.backends.cpu.blocks import NativeBlocks
from greenroom.backends.cpu.fetch_thread import FetchThread
from greenroom.backends.cpu.memory import Workspace
from greenroom.backends.cpu.ops import CpuOps
from greenroom.backends.draft_token import draft_token_from
from greenroom.experts.counters import ExpertMap
from greenroom.experts.dispatch import Dispatch, Placement
from greenroom.experts.prefill import end_prefill, note_routing
from greenroom.experts.slot_memory import RamSlots
from greenroom.experts.tier import ExpertTier
from greenroom.kvcache.device_state import SequenceMemory
from greenroom.models.blocks import Model
from greenroom.models.forward import run_head, run_layers, run_mtp, store_mtp_kv
from greenroom.native import Pool
from greenroom.progress import Progress, silent
from greenroom.settings import MAX_STEP_ROWS, Settings


class CpuBackend:
    """A batch runs the same calls as a window, so a token's logits do not depend on how it was read."""

    def __init__(self, model: Model, settings: Settings, progress: Progress = silent) -> None:
        self._model, self._max_context = model, settings.max_context
        self._pool = Pool(settings.pool_workers, settings.cpu_isa)
        memory = RamSlots(settings.link_limit)
        self._tier = ExpertTier(model, settings, memory, progress)
        self._places = np.zeros_like(self._tier.table)  # the slots that the step in hand may read
        self._layers = np.arange(len(model.layers))[:, None, None]
        self._blocks = NativeBlocks(model, settings, self._tier.host_copies.addresses, self._places)
        self._courier = FetchThread(self._tier.dispatch, self._tier.host_copies, memory, self._places)
        self._batches, self._windows = Workspace(settings.prefill), Workspace(MAX_STEP_ROWS)
        self._window_passes: dict[tuple[int, bool, bool], tuple[CpuOps, Floats]] = {}
        self._head = self._ops(self._windows, 1)
        self._last_logits: Floats = run_head(model, self._head)[0]
        self._draft_pass = self._ops(self._windows, 1)
        self._draft_logits: Floats | None = run_mtp(model, model.mtp, self._draft_pass)[0] if model.mtp else None
        self._pool.keep(self._tier, self._blocks)
        self.counters = self._tier.counters
        self.notices, self.cache_slots = self._tier.notices, settings.expert_cache
        self.sequence = SequenceMemory(self._blocks.regions, RamSlots(), partial(_check_open, self._pool))

    def decode(self, step: ModelInput, draws: SamplingMetadata | None = None) -> StepOutput:
        self._check(step)
        with self._tier.step(step.rows) as window:
            # The courier runs Python in every layer, which costs a small model 7%.
            ops, logits = self._window_pass(step.rows, step.position == 0, window.is_timed)
            window.pool_ns = 0
            with self._advancing(ops, step, certain=1):
                self._run_window(ops, window)
        return StepOutput(lambda: logits, [None] * step.rows)

    def prefill(self, step: ModelInput, after_layer: Callable[[float], None] = carry_on) -> Callable[[], Floats]:
        self._check(step)
        ops = self._ops(self._batches, step.rows, at_start=step.position == 0)
        run_layers(self._model, ops)
        if self._model.mtp:
            store_mtp_kv(self._model, self._model.mtp, ops)
        self._places[:] = self._tier.table
        with self._advancing(ops, step, certain=step.rows):
            ops.run()
        note_routing(self._tier, ops.routing)
        self._head.streams[0] = ops.streams[-1]
        return cache(self._run_head)

    def end_prefill(self) -> None:
        self._courier.finish()
        end_prefill(self._tier)

    def draft(self, step: ModelInput, short_head: bool = False) -> DraftToken:
        self._check_bounds(step)
        if (logits := self._draft_logits) is None or step.rows != 1 or step.position == 0:
            raise ValueError("A draft needs a draft layer, and one token that is not the sequence's first")
        self._draft_pass.load(step)
        self._draft_pass.run()
        return draft_token_from(logits)

    def expert_map(self) -> ExpertMap:
        return self._tier.expert_map()

    def describe(self) -> dict[str, Any]:
        if self._pool.closed:
            return {"backend": "cpu", "closed": True}
        pool = {"workers": self._pool.workers, "isa": self._pool.isa, "read_ahead_bytes": self._pool.read_ahead_bytes}
        return {
            "backend": "cpu",
            "pool": pool,
            "window_copies_under_way": self._courier.under_way,
            "tier": self._tier.describe(),
        }

    def close(self) -> None:
        if self._pool.closed:
            return
        self._pool.close()
        self.sequence.close()
        self._courier.close()
        self._tier.close()
        del self._tier, self._courier, self._blocks, self._batches, self._windows, self._window_passes, self._head
        del self._draft_pass

    def _run_head(self) -> Floats:
        _check_open(self._pool)
        self._head.run()
        return self._last_logits

    def _ops(
        self, workspace: Workspace, rows: int, courier: FetchThread | None = None, at_start: bool = False
    ) -> CpuOps:
        return CpuOps(self._model, self._blocks, self._pool, workspace, rows, courier, at_start)

    def _run_window(self, ops: CpuOps, window: Dispatch) -> None:
        if window.is_timed:
            try:
                ops.run()
            finally:
                self._courier.finish()
        else:
            self._places[:] = window.table
            ops.run()
            window.routing[:, : window.rows] = ops.routing
            slots = window.table[self._layers, ops.routing]
            window.placement[:, : window.rows] = np.where(slots, Placement.SLOT.value, Placement.CPU.value)

    def _window_pass(self, rows: int, at_start: bool, is_timed: bool) -> tuple[CpuOps, Floats]:
        at_start &= self._model.mtp is not None
        if (kind := (rows, at_start, is_timed)) not in self._window_passes:
            ops = self._ops(self._windows, rows, self._courier if is_timed else None, at_start)
            run_layers(self._model, ops)
            logits = run_head(self._model, ops)
            if self._model.mtp:
                store_mtp_kv(self._model, self._model.mtp, ops)
            self._window_passes[kind] = ops, logits
        return self._window_passes[kind]

    @contextmanager
    def _advancing(self, ops: CpuOps, step: ModelInput, certain: int) -> Iterator[None]:
        """Loads a step whose first `certain` rows cannot be rejected, and notes where the next may start."""
        if (starts := self._blocks.starts) is None:
            ops.load(step)
            yield
            return
        first, last = starts.tolist() if step.position else (0, 0)
        if not first <= step.position <= last:
            raise ValueError(f"The sequence can go on from positions {first} to {last}, not from {step.position}")
        ops.load(step, step.position - first, certain)
        starts[:] = 0  # a step that fails leaves the state half updated
        yield
        starts[:] = step.position + certain, step.position + step.rows

    def _check_bounds(self, step: ModelInput) -> None:
        """Native code trusts them."""
        _check_open(self._pool)
        if not 0 <= step.position < step.position + step.rows <= self._max_context:
            raise ValueError(f"{step.rows} rows from position {step.position} do not fit {self._max_context} tokens")

    def _check(self, step: ModelInput) -> None:
        self._check_bounds(step)
        if self._model.ngram and step.ngram_rows is None:
            raise ValueError("This model's steps need n-gram rows")
        self._courier.finish()  # a copy that outlasted its window could still write to a slot


def _check_open(pool: Pool, *_: object) -> None:
    if pool.closed:
        raise ValueError("The backend has been closed")
