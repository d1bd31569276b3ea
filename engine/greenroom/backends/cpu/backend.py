"""Runs a model on the CPU alone, with the GPU's expert tier over slots in RAM."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from greenroom.backends.base import DraftToken, Floats, ModelInput, SamplingMetadata, StepOutput, ignore_progress
from greenroom.backends.cpu.fetch_thread import FetchThread
from greenroom.backends.cpu.ops import CpuOps
from greenroom.backends.cpu.state import SequenceState
from greenroom.backends.cpu.weights import NativeWeights
from greenroom.backends.cpu.workspace import Workspace
from greenroom.backends.draft_token import draft_token_from
from greenroom.experts.counters import ExpertMap
from greenroom.experts.dispatch import Dispatch, Placement
from greenroom.experts.prefill import end_prefill, note_routing
from greenroom.experts.slot_memory import RamSlots
from greenroom.experts.tier import ExpertTier
from greenroom.kvcache.sequence import Sequence
from greenroom.models.blocks import Model
from greenroom.models.forward import run_head, run_layers, run_mtp, store_mtp_kv
from greenroom.native import Pool
from greenroom.progress import Progress, silent
from greenroom.settings import MAX_STEP_ROWS, Settings


class CpuSequence(Sequence):
    def __init__(self, state: SequenceState) -> None:
        super().__init__(state.memory)
        self.state = state
        self.recorded: dict[object, tuple[CpuOps, Floats]] = {}
        """Lists of native calls, which hold the state's addresses, each with its buffer of logits."""

    def close(self) -> None:
        if not self.is_closed:
            super().close()
            self.state.memory.close()
            del self.state, self.recorded


class CpuBackend:
    """A prefill runs the same calls as a decode step, so a token's logits do not depend on which of them ran it."""

    def __init__(self, model: Model, settings: Settings, progress: Progress = silent) -> None:
        self._model, self._settings = model, settings
        self._pool = Pool(settings.pool_workers, settings.cpu_isa)
        memory = RamSlots(settings.link_limit)
        self._tier = ExpertTier(model, settings, memory, progress)
        self._slots = np.zeros_like(self._tier.table)  # those that the running pass may read
        self._layers = np.arange(len(model.layers))[:, None, None]
        self._weights = NativeWeights(model, self._tier.host_copies.addresses, self._slots)
        self._fetcher = FetchThread(self._tier.dispatch, self._tier.host_copies, memory, self._slots)
        self._prefill_buffers, self._step_buffers = Workspace(settings.prefill), Workspace(MAX_STEP_ROWS)
        self._pool.keep(self._tier, self._weights)
        self.counters = self._tier.counters
        self.notices, self.cache_slots = self._tier.notices, settings.expert_cache

    def new_sequence(self) -> CpuSequence:
        self._check_open()
        model, sequence = self._model, CpuSequence(SequenceState(self._model, self._settings, self._weights))
        head = self._ops(sequence, self._step_buffers, 1)
        sequence.recorded["head"] = head, run_head(model, head)[0]
        if model.mtp:
            draft = self._ops(sequence, self._step_buffers, 1)
            sequence.recorded["draft"] = draft, run_mtp(model, model.mtp, draft)[0]
        return sequence

    def prefill(
        self, sequence: CpuSequence, inputs: ModelInput, after_layer: Callable[[float], None] = ignore_progress
    ) -> Callable[[], Floats]:
        self._begin_pass(sequence, inputs)
        ops = self._ops(sequence, self._prefill_buffers, inputs.rows, at_start=inputs.position == 0)
        run_layers(self._model, ops)
        if self._model.mtp:
            store_mtp_kv(self._model, self._model.mtp, ops)
        self._slots[:] = self._tier.table
        with _advancing(sequence.state, ops, inputs, certain=inputs.rows):
            ops.run()
        sequence.seek(inputs.position + inputs.rows)
        note_routing(self._tier, ops.routing)
        head, logits = sequence.recorded["head"]
        head.streams[0] = ops.streams[-1]
        return cache(partial(self._run_head, head, logits))

    def end_prefill(self) -> None:
        self._fetcher.finish()
        end_prefill(self._tier)

    def decode(self, sequence: CpuSequence, inputs: ModelInput, sampling: SamplingMetadata | None = None) -> StepOutput:
        self._begin_pass(sequence, inputs)
        with self._tier.step(inputs.rows) as dispatch:
            # Only a timed step has the fetch thread, whose Python in every layer costs a small model 7%.
            ops, logits = self._recorded_step(sequence, inputs.rows, inputs.position == 0, dispatch.is_timed)
            dispatch.pool_ns = 0
            with _advancing(sequence.state, ops, inputs, certain=1):
                self._run_step(ops, dispatch)
        sequence.end_step(inputs.rows)
        return StepOutput(lambda: logits, [None] * inputs.rows)

    def commit(self, sequence: CpuSequence, accepted: int) -> None:
        sequence.commit(accepted)

    def draft(self, sequence: CpuSequence, inputs: ModelInput, short_head: bool = False) -> DraftToken:
        self._check_bounds(inputs)
        sequence.check_draft(inputs.position, inputs.rows)
        if not self._model.mtp:
            raise ValueError("This model has no MTP layer")
        ops, logits = sequence.recorded["draft"]
        ops.load(inputs)
        ops.run()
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
            "fetches_under_way": self._fetcher.under_way,
            "tier": self._tier.describe(),
        }

    def close(self) -> None:
        if self._pool.closed:
            return
        self._pool.close()
        self._fetcher.close()
        self._tier.close()
        del self._tier, self._fetcher, self._weights, self._prefill_buffers, self._step_buffers

    def _run_head(self, head: CpuOps, logits: Floats) -> Floats:
        self._check_open()
        head.run()
        return logits

    def _ops(
        self,
        sequence: CpuSequence,
        workspace: Workspace,
        rows: int,
        fetcher: FetchThread | None = None,
        at_start: bool = False,
    ) -> CpuOps:
        return CpuOps(self._model, self._weights, sequence.state, self._pool, workspace, rows, fetcher, at_start)

    def _run_step(self, ops: CpuOps, dispatch: Dispatch) -> None:
        if dispatch.is_timed:
            try:
                ops.run()
            finally:
                self._fetcher.finish()
        else:
            self._slots[:] = dispatch.table
            ops.run()
            dispatch.routing[:, : dispatch.rows] = ops.routing
            slots = dispatch.table[self._layers, ops.routing]
            dispatch.placement[:, : dispatch.rows] = np.where(slots, Placement.SLOT.value, Placement.CPU.value)

    def _recorded_step(self, sequence: CpuSequence, rows: int, at_start: bool, is_timed: bool) -> tuple[CpuOps, Floats]:
        at_start &= self._model.mtp is not None
        if (kind := (rows, at_start, is_timed)) not in sequence.recorded:
            ops = self._ops(sequence, self._step_buffers, rows, self._fetcher if is_timed else None, at_start)
            run_layers(self._model, ops)
            logits = run_head(self._model, ops)
            if self._model.mtp:
                store_mtp_kv(self._model, self._model.mtp, ops)
            sequence.recorded[kind] = ops, logits
        return sequence.recorded[kind]

    def _begin_pass(self, sequence: CpuSequence, inputs: ModelInput) -> None:
        self._check_bounds(inputs)
        if self._model.ngram and inputs.ngram_rows is None:
            raise ValueError("This model's input needs n-gram rows")
        self._fetcher.finish()  # a copy that outlasted its step could still write to a slot
        sequence.begin_pass(inputs.position)

    def _check_bounds(self, inputs: ModelInput) -> None:
        """Native code trusts them."""
        self._check_open()
        if not 0 <= inputs.position < inputs.position + inputs.rows <= (context := self._settings.max_context):
            raise ValueError(f"{inputs.rows} rows from position {inputs.position} do not fit {context} tokens")

    def _check_open(self) -> None:
        if self._pool.closed:
            raise ValueError("The backend has been closed")


@contextmanager
def _advancing(state: SequenceState, ops: CpuOps, inputs: ModelInput, certain: int) -> Iterator[None]:
    """Loads a pass whose first `certain` rows cannot be rejected, and notes where the next may start."""
    if (starts := state.starts) is None:
        ops.load(inputs)
        yield
        return
    first, last = starts.tolist() if inputs.position else (0, 0)
    if not first <= inputs.position <= last:
        raise ValueError(f"The sequence can go on from positions {first} to {last}, not from {inputs.position}")
    ops.load(inputs, inputs.position - first, certain)
    starts[:] = 0  # a pass that fails leaves the state half updated
    yield
    starts[:] = inputs.position + certain, inputs.position + inputs.rows
