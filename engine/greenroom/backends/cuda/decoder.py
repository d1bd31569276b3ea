"""Runs decode steps and drafts as CUDA graphs, from the embeddings in mapped RAM to the tokens in mapped RAM."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from greenroom.backends.base import DraftToken, Floats, ModelInput, SamplingMetadata, StepOutput
from greenroom.backends.cuda.decode_ops import DecodeOps, Scratch
from greenroom.backends.cuda.dispatch import DeviceDispatch, Mirror
from greenroom.backends.cuda.hand_over import HandOver
from greenroom.backends.cuda.launch import Branch, Kernel, Launch
from greenroom.backends.cuda.ops import Loaded, Residual
from greenroom.backends.cuda.sampler import GpuSampler
from greenroom.backends.cuda.state import PLACE_WORDS, PlacePair, SequenceState, StatePool
from greenroom.backends.cuda.transfer import to_device, to_host
from greenroom.errors import EngineFault
from greenroom.experts.cpu_experts import ExpertService
from greenroom.experts.tier import ExpertTier
from greenroom.models.forward import run_head, run_layers, run_mtp, store_mtp_kv
from greenroom.native import Pool
from greenroom.planner.cuda_memory import MTP_VOCAB
from greenroom.progress import Progress
from greenroom.settings import MAX_STEP_ROWS

POOL_TRIES = 40

_FIRST_PARTS = 24, 96  # launches, of which a layer has 10 to 20

Boxes = tuple[HandOver | None, HandOver | None]
"""A stage's inbox and outbox. The first has no inbox, and the last no outbox."""


class Part(NamedTuple):
    """One sequence's rows of a step."""

    state: SequenceState
    rows: range
    inputs: ModelInput
    sampling: SamplingMetadata | None


class _Step:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.rows = parts, parts[-1].rows.stop
        self.places = [part.state.begin_step(part.inputs, part.rows.start) for part in parts]
        self.running: list[Decoder] = []  # launched and not yet awaited. The CPU pool serves the first

    @property
    def has_grammar(self) -> bool:
        return any(part.sampling and part.sampling.fill_masks for part in self.parts)


class _PoolLate(Exception):
    """The step went on without the CPU thread pool's answer."""


def run_step(earlier: Sequence["Decoder"], last: "LastDecoder", parts: Sequence[Part]) -> None:
    """The head is still running when this returns.

    A kernel cannot wait long for the CPU. But a step changes nothing that running it again would not.
    """
    for _ in range(POOL_TRIES):
        step = _Step(parts)
        try:
            if earlier:
                return _run_stages(earlier, last, step)
            with last.step(step):
                return
        except _PoolLate:
            last.await_head()  # it may still read what the next try writes
    raise EngineFault(
        f"The CPU took more than 1.5 s over one layer's experts, {POOL_TRIES} times in a row. "
        "Close programs that keep the CPU or the disk busy, and try again."
    )


def _run_stages(earlier: Sequence["Decoder"], last: "LastDecoder", step: _Step) -> None:
    """Queues every stage at once, each behind the event of the one before, and ends them in the same order. So a
    stage's round hides behind the next stage."""
    with ExitStack() as stack:
        begun = [stack.enter_context(ExitStack()) for _ in earlier]
        for decoder, own in zip(earlier, begun, strict=True):
            own.callback(decoder.start_copies)
            own.enter_context(decoder.step(step))
        with last.step(step):
            for own in begun:
                own.close()


class Decoder:
    """One stage's layers. There is a CUDA graph for each number of rows, whichever sequences they belong to. With
    prefetching there are two, so that it is free while off."""

    def __init__(
        self, loaded: Loaded, states: StatePool, tier: ExpertTier, pool: Pool, ops: type[DecodeOps], boxes: Boxes
    ) -> None:
        model, gpu = loaded.model, loaded.gpu
        self._loaded, self._states, self._tier, self._gpu, self._ops = loaded, states, tier, gpu, ops
        self._inbox, self._outbox = boxes
        self._scratch, self._dispatch = Scratch(gpu.device), DeviceDispatch(model, tier, gpu)
        self._service = ExpertService(pool, model, tier.host_copies.addresses, self._dispatch.mailbox, tier.misses)
        self._places = gpu.shared((2, MAX_STEP_ROWS, PLACE_WORDS), np.int32)
        self._embeddings = gpu.shared((MAX_STEP_ROWS, model.hidden), np.float32)
        self._table_rows = gpu.shared((MAX_STEP_ROWS, model.table_width), np.float32)
        self._layers_end: Any = None
        self._busy_ns = 0  # the CPU thread pool's total after the last step
        self._has_stalled = False  # in the last step
        self._graphs: dict[object, list[Callable[[], None]]] = {}  # by part of a step or draft, in order of replay

    def capture(self, progress: Progress) -> None:
        """Recording one row allocates every buffer, for which the driver must be free. The rest is plain Python, and
        so runs beside the pinning."""
        recorded = self._record(1)
        self._tier.host_copies.start_pinning()
        for rows in range(2, MAX_STEP_ROWS + 1):
            recorded |= self._record(rows)
        kernels = [launch.kernel for launches in recorded.values() for launch in launches]
        self._gpu.load([*kernels, *self._kernels_outside_graphs()], progress)
        self._graphs = {kind: list(map(self._gpu.capture, _in_parts(launches))) for kind, launches in recorded.items()}

    def step(self, step: _Step) -> AbstractContextManager[object]:
        """Entering launches this stage's part, and leaving waits for its layers."""
        for part, places in zip(step.parts, step.places, strict=True):
            self._load(part, places)

        def launch() -> None:
            with self._gpu.working():
                self._launch(step)

        return self._tier.step(step.rows, launch, partial(self._finish, step))

    def start_copies(self) -> None:
        """Those of the round that has just ended. This stage's PCIe link is idle during later stages and drafts."""
        self._tier.copies.start_all()

    def _kernels_outside_graphs(self) -> set[Kernel]:
        return set()

    def _load(self, part: Part, places: PlacePair) -> None:
        own, inputs = slice(part.rows.start, part.rows.stop), part.inputs
        self._places[0, own], self._places[1, own] = places
        self._embeddings[own] = inputs.embeddings
        if self._table_rows.size:
            self._table_rows[own] = inputs.table_rows

    def _launch(self, step: _Step) -> None:
        self._has_stalled = False
        if step.running:
            self._gpu.await_mark(step.running[-1]._layers_end)
        else:
            self._watch()
        step.running.append(self)
        self._replay(step.rows, self._tier.dispatch.prefetches)
        self._layers_end = self._gpu.mark_for_others() if self._outbox else self._gpu.mark()

    def _finish(self, step: _Step) -> None:
        """The pool goes on to the next stage while that runs its first mixer."""
        while self in step.running:
            try:
                step.running.pop(0)._await_layers()
            finally:
                if step.running:
                    step.running[0]._watch()
        if self._has_stalled:
            raise _PoolLate

    def _watch(self) -> None:
        if self._tier.has_misses:
            self._service.watch()

    def _await_layers(self) -> None:
        try:
            with self._gpu.working():
                layers_end, self._layers_end = self._layers_end, None  # destroying it must not delay the next launch
                self._gpu.synchronize(layers_end)
                self._has_stalled = self._dispatch.take_stall()
        finally:
            self._rest()

    def _rest(self) -> None:
        try:
            self._service.rest()
        finally:  # the next step must not be charged for one that failed
            before, self._busy_ns = self._busy_ns, self._service.busy_ns
            self._tier.dispatch.pool_ns = self._busy_ns - before

    def _replay(self, *kind: object) -> None:
        for graph in self._graphs[kind]:
            graph()

    def _new_ops(self, rows: int, prefetches: bool = False) -> DecodeOps:
        return self._ops(self._loaded, self._states, rows, self._scratch, self._dispatch, prefetches)

    def _record(self, rows: int) -> dict[object, list[Launch]]:
        recorded: dict[object, list[Launch]] = {}
        for prefetches in {False, self._tier.prefetches}:
            self._record_layers(ops := self._new_ops(rows, prefetches))
            recorded[rows, prefetches] = ops.take_launches()
            recorded |= self._record_after_layers(ops)
        return recorded

    def _record_layers(self, ops: DecodeOps) -> None:
        model, dispatch, rows = self._loaded.model, self._dispatch, ops.rows
        inbound = [*self._inbound(ops), (self._table_rows[:rows], ops.table_rows), *dispatch.inbound()]
        if self._inbox:
            received = ops.buffer("received streams", model.streams * model.hidden)
            ops.submit(to_device(*inbound, (self._inbox.step_streams[:rows], received)))
            ops.receive_streams(received)
        else:
            ops.submit(to_device(*inbound))
        run_layers(model, ops)
        sent = [(self._outbox.step_streams[:rows], ops.written_streams())] if self._outbox else []
        ops.submit(to_host(*dispatch.outbound(), *sent))

    def _record_after_layers(self, ops: DecodeOps) -> dict[object, list[Launch]]:
        return {}

    def _inbound(self, ops: DecodeOps) -> list[Mirror]:
        return [(self._places, ops.places), (self._embeddings[: ops.rows], ops.embeddings)]


class LastDecoder(Decoder):
    """The last stage also has the head, the sampler and the MTP layer.

    The head has a graph of its own, so that the tier can adapt while it runs. So has the MTP layer's KV cache,
    which is written while the host takes the tokens. A grammar's masks are computed while the layers run,
    once the head is queued and the tier has started its copies.
    """

    def __init__(
        self, loaded: Loaded, states: StatePool, tier: ExpertTier, pool: Pool, ops: type[DecodeOps], boxes: Boxes
    ) -> None:
        super().__init__(loaded, states, tier, pool, ops, boxes)
        vocab = loaded.model.vocab
        self._sampler = GpuSampler(vocab, len(states.states), loaded.gpu)
        self._short_vocab = MTP_VOCAB if vocab > 1.25 * MTP_VOCAB else vocab
        self._served: list[int] = []  # the rows of each part that the sampler took
        self._head_end: Any = None

    def outputs(self, parts: Sequence[Part]) -> list[StepOutput]:
        """Waits for the head as late as it can, since all that follows delays the next step."""
        sampler = self._sampler
        served = [(sampler.logits(part.rows), part.rows, n) for part, n in zip(parts, self._served, strict=True)]
        self._gpu.synchronize(self._head_end)
        return [StepOutput(logits, sampler.tokens(rows, count)) for logits, rows, count in served]

    def await_head(self) -> None:
        with self._gpu.working():
            self._gpu.synchronize()

    def draft(self, state: SequenceState, position: int, inputs: ModelInput, short_head: bool) -> DraftToken:
        """`position` is the sequence's. An assistant's drafts do not advance from it."""
        self._places[:, 0] = state.begin_draft(
            inputs, (inputs.position if self._loaded.model.mtp_layer else position) - 1
        )
        self._embeddings[:1] = inputs.embeddings
        self._sampler.prepare(0, None)
        vocab = self._short_vocab if short_head else self._loaded.model.vocab
        self._replay("draft", vocab)
        try:
            self.start_copies()
        finally:
            self._gpu.synchronize()
        logits = self._sampler.logits(range(1), vocab)
        return DraftToken(*self._sampler.draft_token(), lambda: logits()[0])

    def head(self, residual: Residual) -> Floats:
        """The logits of a prefill's last row."""
        ops = self._new_ops(1)
        ops.residual = residual
        run_head(self._loaded.model, ops)
        for launch in ops.launches:
            self._gpu.launch(launch)
        return self._sampler.logits(range(1))().ravel()

    def _kernels_outside_graphs(self) -> set[Kernel]:
        return self._sampler.kernels()

    def _load(self, part: Part, places: PlacePair) -> None:
        super()._load(part, places)
        self._sampler.prepare(part.state.number, part.sampling)

    def _launch(self, step: _Step) -> None:
        super()._launch(step)
        self._replay(step.rows, "head")
        if not step.has_grammar:
            self._sample(step)

    def _finish(self, step: _Step) -> None:
        try:
            if step.has_grammar:
                with self._gpu.working():
                    self._sample(step)
        finally:
            super()._finish(step)

    def _sample(self, step: _Step) -> None:
        sample = self._sampler.sample
        self._served = [sample(state.number, rows, rule) if rule else 0 for state, rows, _, rule in step.parts]
        self._head_end = self._gpu.mark()
        self._replay(step.rows, "mtp")

    def _record(self, rows: int) -> dict[object, list[Launch]]:
        vocabs = {self._loaded.model.vocab, self._short_vocab} if rows == 1 else ()
        drafts: dict[object, list[Launch]] = {("draft", vocab): self._record_draft(vocab) for vocab in vocabs}
        return drafts | super()._record(rows)

    def _record_after_layers(self, ops: DecodeOps) -> dict[object, list[Launch]]:
        model = self._loaded.model
        self._sampler.record(run_head(model, ops))
        head = ops.take_launches()
        if model.mtp:
            store_mtp_kv(model, model.mtp, ops)
        return {(ops.rows, "head"): head, (ops.rows, "mtp"): ops.launches}

    def _record_draft(self, vocab: int) -> list[Launch]:
        model, ops = self._loaded.model, self._new_ops(1)
        if model.mtp:
            ops.submit(to_device(*self._inbound(ops)))
            head = self._loaded.weights.first_rows(model.draft_head, vocab) if vocab < model.vocab else None
            logits = run_mtp(model, model.mtp, ops, head)
            ops.launches += self._sampler.record_draft(logits, vocab)
        return ops.launches

    def _inbound(self, ops: DecodeOps) -> list[Mirror]:
        return [*super()._inbound(ops), self._sampler.inbound]


def _in_parts(launches: list[Launch]) -> list[list[Launch]]:
    """The driver takes a while to start a long CUDA graph, unless the GPU is kept busy with shorter ones meanwhile.
    A part may end where the main line would wait for its branches anyway."""
    parts: list[list[Launch]] = []
    open_branches: set[Branch | None] = set()
    for launch in launches:
        open_branches -= {launch.joins, None}
        is_full = 0 < len(parts) <= len(_FIRST_PARTS) and len(parts[-1]) >= _FIRST_PARTS[len(parts) - 1]
        if not parts or (is_full and not open_branches and len(launches) > 2 * sum(map(len, parts))):
            parts.append([])
        parts[-1].append(launch)
        open_branches.add(launch.branch)
    return parts
