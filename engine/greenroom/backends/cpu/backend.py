"""Runs a model on the CPU alone, with the GPU's expert tier over slots in RAM."""

from collections import abc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakSet

import numpy as np

from greenroom.backends.base import DraftToken, Encoding, Floats, ModelInput, Prefilling, StepInput, StepOutput
from greenroom.backends.cpu.fetch_thread import FetchThread
from greenroom.backends.cpu.ops import CpuOps, Part
from greenroom.backends.cpu.state import SequenceState
from greenroom.backends.cpu.tower import CpuTowerOps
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
from greenroom.models.forward import run_head, run_layers, run_mixer, run_moe, run_mtp, store_mtp_kv
from greenroom.models.tower_blocks import Tower
from greenroom.native import Pool
from greenroom.progress import Progress, silent
from greenroom.settings import MAX_STEP_ROWS, Settings
from greenroom.vision.forward import run_tower
from greenroom.vision.patches import Patches

_MOST_RECORDED = 48  # for one sequence: the shapes of the batches that it has led


class CpuSequence(Sequence):
    def __init__(self, state: SequenceState) -> None:
        super().__init__(state.memory)
        self.state = state
        self.recorded: dict[object, tuple[CpuOps, Floats]] = {}
        """Lists of native calls, which hold the states' addresses, each with its buffer of logits."""
        self.sharers = WeakSet[CpuSequence]()  # whose lists name this state too

    def begin_pass(self, position: int) -> None:
        super().begin_pass(position)
        self.state.shift_rope(self.prompt.rope_shifts)

    def close(self) -> None:
        if not self.is_closed:
            super().close()
            self.state.memory.close()
            for sharer in self.sharers:
                sharer.recorded.clear()
            self.recorded.clear()
            self.sharers.clear()
            del self.state


class CpuBackend:
    """A prefill runs the same calls as a decode step, so a token's logits do not depend on which of them ran it."""

    def __init__(self, model: Model, settings: Settings, progress: Progress = silent) -> None:
        self._model, self._settings = model, settings
        self._pool = Pool(settings.pool_workers, settings.cpu_isa)
        memory = RamSlots(settings.link_limit)
        self._tier = ExpertTier(model, settings, memory)
        self._tier.load(progress)
        self._slots = np.zeros_like(self._tier.table)  # those that the running pass may read
        self._layers = np.array(model.visits)[:, None, None]
        self._weights = NativeWeights(model, self._tier, self._slots)
        self._fetcher = FetchThread(self._tier.dispatch, self._tier.host_copies, memory, self._slots)
        self._step_buffers = Workspace(MAX_STEP_ROWS)
        self._prefill_buffers = [Workspace(settings.prefill // 2), Workspace(settings.prefill)]  # those not in use
        self._pool.keep(self._tier, self._weights)
        self.counters = self._tier.counters
        self.notices, self.cache_slots = self._tier.notices, settings.expert_cache
        self.gpus: list[dict[str, Any]] = []

    def new_sequence(self) -> CpuSequence:
        self._check_open()
        return CpuSequence(SequenceState(self._model, self._settings, self._weights))

    def prefill(self, sequence: CpuSequence, inputs: ModelInput) -> Prefilling:
        self._begin_pass(sequence, inputs)
        model, workspace = self._model, self._prefill_buffers.pop()
        try:
            ops, starts = self._ops([self._part(sequence, inputs)], workspace), []
            for layer in model.all_layers:
                starts.append(ops.recorded)
                run_mixer(layer, ops)
                run_moe(layer, ops)
            if model.mtp:
                store_mtp_kv(model, model.mtp, ops)
            with _advancing(sequence.state, ops, 0, inputs, certain=inputs.rows):
                for number, calls in enumerate(pairwise([*starts, ops.recorded])):
                    if number:
                        yield number / len(starts)
                    self._fetcher.finish()
                    self._slots[:] = self._tier.table
                    with self._tier.reading_misses():
                        ops.run(*calls)
                    if number >= len(model.leading):
                        moe = model.all_layers[number].moe
                        note_routing(self._tier, ops.routing[None, moe.visit], moe.layer)
        finally:
            self._prefill_buffers.append(workspace)
        sequence.seek(inputs.position + inputs.rows)
        head = self._ops([Part(sequence.state, 1, False)], self._step_buffers)
        head.streams[0] = ops.streams[-1]
        return cache(partial(self._run_head, head, run_head(model, head)[0]))

    def encode_image(self, tower: Tower, patches: Patches) -> Encoding:
        self._check_open()
        return run_tower(tower, patches, CpuTowerOps(self._pool))

    def end_prefill(self) -> None:
        self._fetcher.finish()
        end_prefill(self._tier)

    def synchronize(self) -> None:
        """Nothing is queued."""

    def decode(self, batch: abc.Sequence[StepInput[CpuSequence]]) -> list[StepOutput]:
        edges = list(accumulate((step.inputs.rows for step in batch), initial=0))
        for sequence, inputs, _ in batch:
            self._begin_pass(sequence, inputs)
        with self._tier.step(edges[-1]) as dispatch, ExitStack() as advancing:
            # Only a timed step has the fetch thread, whose Python in every layer costs a small model 7%.
            ops, logits = self._recorded_step(batch, dispatch.is_timed)
            dispatch.pool_ns = 0
            for number, (sequence, inputs, _) in enumerate(batch):
                advancing.enter_context(_advancing(sequence.state, ops, number, inputs, certain=1))
            self._run_step(ops, dispatch)
        for sequence, inputs, _ in batch:
            sequence.end_step(inputs.rows)
        return [StepOutput(logits[first:end].view, [None] * (end - first)) for first, end in pairwise(edges)]

    def commit(self, sequence: CpuSequence, accepted: int) -> None:
        sequence.commit(accepted)

    def draft(self, sequence: CpuSequence, inputs: ModelInput, short_head: bool = False) -> DraftToken:
        self._check_bounds(inputs)
        sequence.check_draft(inputs.position, inputs.rows)
        if not self._model.mtp:
            raise ValueError("This model has no MTP layer")
        if "draft" not in sequence.recorded:
            ops = self._ops([Part(sequence.state, 1, False)], self._step_buffers)
            sequence.recorded["draft"] = ops, run_mtp(self._model, self._model.mtp, ops)[0]
        ops, logits = sequence.recorded["draft"]
        ops.load_draft(inputs, sequence.position)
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

    def _ops(self, parts: list[Part], workspace: Workspace, fetcher: FetchThread | None = None) -> CpuOps:
        return CpuOps(self._model, self._weights, parts, self._pool, workspace, fetcher)

    def _part(self, sequence: CpuSequence, inputs: ModelInput) -> Part:
        return Part(sequence.state, inputs.rows, at_start=not inputs.position and self._model.mtp is not None)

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

    def _recorded_step(self, batch: abc.Sequence[StepInput[CpuSequence]], is_timed: bool) -> tuple[CpuOps, Floats]:
        leader, parts = batch[0].sequence, [self._part(sequence, inputs) for sequence, inputs, _ in batch]
        if (shape := (is_timed, *((part.state, part.rows, part.at_start) for part in parts))) not in leader.recorded:
            ops = self._ops(parts, self._step_buffers, self._fetcher if is_timed else None)
            run_layers(self._model, ops)
            logits = run_head(self._model, ops)
            if self._model.mtp:
                store_mtp_kv(self._model, self._model.mtp, ops)
            if len(leader.recorded) >= _MOST_RECORDED:
                del leader.recorded[next(iter(leader.recorded))]
            leader.recorded[shape] = ops, logits
            for step in batch[1:]:
                step.sequence.sharers.add(leader)
        return leader.recorded[shape]

    def _begin_pass(self, sequence: CpuSequence, inputs: ModelInput) -> None:
        self._check_bounds(inputs)
        if self._model.table_width and inputs.table_rows is None:
            raise ValueError("This model's input needs the rows of its table")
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
def _advancing(state: SequenceState, ops: CpuOps, part: int, inputs: ModelInput, certain: int) -> Iterator[None]:
    """Loads a part whose first `certain` rows cannot be rejected, and notes where the next may start."""
    if (starts := state.starts) is None:
        ops.load(part, inputs)
        yield
        return
    first, last = starts.tolist() if inputs.position else (0, 0)
    if not first <= inputs.position <= last:
        raise ValueError(f"The sequence can go on from positions {first} to {last}, not from {inputs.position}")
    ops.load(part, inputs, inputs.position - first, certain)
    starts[:] = 0  # a pass that fails leaves the state half updated
    yield
    starts[:] = inputs.position + certain, inputs.position + inputs.rows
