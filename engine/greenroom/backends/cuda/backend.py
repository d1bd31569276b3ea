"""Loads a model onto one GPU or several, and hands each pass to the decoders' CUDA graphs or to the prefill."""

from collections import abc
from contextlib import ExitStack
from dataclasses import astuple
from functools import cache, partial
from typing import Any

import numpy as np

from greenroom.backends.base import DraftToken, Encoding, Floats, ModelInput, Prefilling, StepInput, StepOutput
from greenroom.backends.cuda.decoder import LastDecoder, Part, run_step
from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.ops import Residual
from greenroom.backends.cuda.pipeline import Pipeline
from greenroom.backends.cuda.placements import first_placements
from greenroom.backends.cuda.stage import CudaStage, Operations
from greenroom.backends.cuda.state import SequenceState, sequence_states
from greenroom.experts.counters import Counters, ExpertMap
from greenroom.experts.first_placement import FirstPlacement
from greenroom.kvcache.sequence import Sequence
from greenroom.models.blocks import Model
from greenroom.models.tower_blocks import Tower
from greenroom.native import Pool
from greenroom.planner.stages import split_stages
from greenroom.planner.tower_memory import encoding_bytes
from greenroom.progress import Progress, silent
from greenroom.settings import MAX_STEP_ROWS, NO_PREFILL, Settings
from greenroom.vision.patches import Patches


class CudaSequence(Sequence):
    """Takes its state from a free list. Closing puts that back."""

    def __init__(self, free: list[SequenceState], count: int, stages: list[CudaStage]) -> None:
        self.state = free.pop()
        super().__init__(self.state.memory)
        self._free, self._count = free, count
        self._parts = [(stage.elastic, part) for stage, part in zip(stages, self.state.stages, strict=True)]

    def reserve(self, tokens: int) -> bool:
        """In every stage or in none, so that the same sequence is the largest in all."""
        lacking = [(elastic, part) for elastic, part in self._parts if tokens > part.tokens]
        for elastic, part in lacking:
            with elastic.working():
                if not elastic.may_grow(part, tokens):
                    return False
        for elastic, part in lacking:
            with elastic.working():
                elastic.grow(part, tokens)
        return True

    def release(self, tokens: int) -> None:
        for elastic, part in self._parts:
            if part.bytes_for(tokens) < part.nbytes:
                with elastic.working():
                    elastic.shrink(part, tokens)

    def close(self) -> None:
        if not self.is_closed:
            super().close()
            self._free.append(self.state)
            if len(self._free) < self._count:  # the last one keeps its VRAM for the next, or until the backend closes
                self.release(0)


class CudaBackend:
    """Kernels are compiled and buffers allocated here, before any kernel can be waiting for the CPU."""

    operations = Operations()

    def __init__(
        self,
        model: Model,
        settings: Settings,
        *gpus: Gpu,
        progress: Progress = silent,
        placements: abc.Sequence[FirstPlacement] = (),
    ) -> None:
        """It takes a GPU for each of `--device`, and closes them. `placements` are those already under way."""
        with ExitStack() as cleanup:
            for gpu in gpus:
                cleanup.callback(gpu.close)
            placements = placements or first_placements(model, settings, cleanup)
            pool = Pool(settings.pool_workers, settings.cpu_isa)
            cleanup.callback(pool.close)
            planned = zip(split_stages(model, settings), gpus, strict=True)
            self.stages = [CudaStage(stage, gpu, pool, self.operations) for stage, gpu in planned]
            states = sequence_states(model, settings, [stage.states for stage in self.stages])
            for state in states:
                cleanup.callback(state.memory.close)
            for before, stage, first in zip([None, *self.stages], self.stages, placements, strict=False):
                stage.load_experts(first, before.outbox if before else None, cleanup, progress)
            *self._earlier_decoders, last = (stage.decoder for stage in self.stages)
            assert isinstance(last, LastDecoder)
            self._last_decoder = last
            self._pipeline = Pipeline(self.stages, min(settings.prefill, settings.max_context))
            cleanup.callback(self._pipeline.close)
            self._free, self._parallel = states[::-1], settings.parallel
            self._warm_up(model, states[0], settings.short_read < NO_PREFILL, progress)
            self._cleanup = cleanup.pop_all()

    @property
    def counters(self) -> Counters:
        return Counters(*map(sum, zip(*(astuple(stage.tier.counters) for stage in self.stages), strict=True)))

    @property
    def notices(self) -> list[str]:
        return [notice for stage in self.stages for notice in stage.tier.notices]

    @property
    def cache_slots(self) -> int:
        return sum(stage.tier.slots for stage in self.stages)

    @property
    def gpus(self) -> list[dict[str, Any]]:
        return [stage.status() for stage in self.stages]

    def new_sequence(self) -> CudaSequence:
        if not self._free:
            raise ValueError("The CUDA backend has no more sequences than `parallel`. Close one first.")
        return CudaSequence(self._free, self._parallel, self.stages)

    def prefill(self, sequence: CudaSequence, inputs: ModelInput) -> Prefilling:
        _prepare(sequence, inputs)
        sequence.begin_pass(inputs.position)
        last_row = yield from self._pipeline.run(sequence.state, inputs)
        sequence.seek(inputs.position + inputs.rows)
        return cache(partial(self._head, last_row))

    def encode_image(self, tower: Tower, patches: Patches) -> Encoding:
        first = self.stages[0]
        with first.elastic.working():
            self._pipeline.set_aside(encoding_bytes(tower, len(patches.values) // tower.merge**2))
        layers = self.operations.tower(tower, first.gpu).run(patches)
        try:
            while True:
                with first.elastic.working():  # anew for each layer, since a step in between ends on another GPU
                    try:
                        done = next(layers)
                    except StopIteration as end:
                        rows: Floats = end.value
                        return rows
                yield done
        finally:
            with first.elastic.working():
                layers.close()

    def end_prefill(self) -> None:
        self._pipeline.end()

    def synchronize(self) -> None:
        for stage in self.stages:
            with stage.elastic.working():
                stage.gpu.synchronize()

    def decode(self, batch: abc.Sequence[StepInput[CudaSequence]]) -> list[StepOutput]:
        parts, row = [], 0
        for sequence, inputs, sampling in batch:
            _prepare(sequence, inputs)
            sequence.begin_pass(inputs.position)
            parts.append(Part(sequence.state, range(row, row := row + inputs.rows), inputs, sampling))
        if not 1 <= row <= MAX_STEP_ROWS:
            raise ValueError(f"A step cannot have {row} rows")
        self._run_locked(self.stages, parts)
        outputs = self._last_decoder.outputs(parts)
        for step in batch:
            step.sequence.end_step(step.inputs.rows)
        return outputs

    def commit(self, sequence: CudaSequence, accepted: int) -> None:
        """It only takes note. The next pass replays DeltaNet's journal."""
        sequence.commit(accepted)

    def draft(self, sequence: CudaSequence, inputs: ModelInput, short_head: bool = False) -> DraftToken:
        sequence.check_draft(inputs.position, inputs.rows)
        _prepare(sequence, inputs)
        with self.stages[-1].elastic.working():
            return self._last_decoder.draft(sequence.state, sequence.position, inputs, short_head)

    def expert_map(self) -> ExpertMap:
        places, heat = zip(*(stage.tier.expert_map() for stage in self.stages), strict=True)
        return ExpertMap(np.concatenate(places), np.concatenate(heat))

    def describe(self) -> dict[str, Any]:
        return {"stages": [stage.describe() for stage in self.stages]}

    def close(self) -> None:
        self._cleanup.close()

    def _run_locked(self, unlocked: list[CudaStage], parts: list[Part]) -> None:
        """Takes each stage's lock, and runs the step."""
        stage, *later = unlocked
        with stage.elastic.lock:
            if stage.tier.is_frozen or stage.elastic.is_due or stage.gpu.is_stuck:
                with stage.gpu.working():
                    stage.gpu.synchronize()  # a prefill may still be copying experts into the cache
                    stage.elastic.follow()
            if later:
                self._run_locked(later, parts)
            else:
                run_step(self._earlier_decoders, self._last_decoder, parts)

    def _head(self, last_row: Residual) -> Floats:
        with self.stages[-1].elastic.working():
            return self._last_decoder.head(last_row)

    def _warm_up(self, model: Model, state: SequenceState, prefills: bool, progress: Progress) -> None:
        """Prefills one token, which compiles the prefill's kernels and starts cuBLAS."""
        progress("Warming up", 0, 1)
        table_rows = np.ones((1, model.table_width), np.float32) if model.table_width else None
        inputs = ModelInput(0, np.ones((1, model.hidden), np.float32), table_rows)
        for stage, part in zip(self.stages, state.stages, strict=True):
            with stage.elastic.working():
                stage.elastic.grow(part, 1)
        for _ in self._pipeline.run(state, inputs, warms_cache=False) if prefills else ():
            pass
        self._pipeline.end()
        for stage in self.stages:
            stage.start()
        progress("Warming up", 1, 1)


def _prepare(sequence: CudaSequence, inputs: ModelInput) -> None:
    if sequence.is_closed:
        return
    stop = inputs.position + inputs.rows
    for part in sequence.state.stages:
        if stop > part.tokens and not sequence.reserve(stop):
            raise ValueError("Other sequences hold the VRAM that this pass needs")
        part.shift_rope(sequence.prompt.rope_shifts)
