"""Runs decode windows and drafts as graphs, from the embeddings in mapped RAM to the tokens in mapped RAM."""

from contextlib import suppress
from typing import Any

import numpy as np

from greenroom.backends.base import DraftToken, Floats, ModelInput, SamplingMetadata, StepOutput
from greenroom.backends.cuda.decode_ops import DecodeOps, Scratch
from greenroom.backends.cuda.dispatch import DeviceDispatch, Mirror
from greenroom.backends.cuda.launch import Launch
from greenroom.backends.cuda.ops import Loaded, Residual
from greenroom.backends.cuda.sampler import GpuSampler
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

_FIRST_PART = 32  # launches: about two layers


class _PoolLate(Exception):
    """The window went on without the pool's answer."""


class Decoder:
    """There is a graph for each number of rows. With look-ahead there are two, so that it costs nothing while off.

    The head has a graph of its own, so that the tier can adapt to a single row while it runs. So has the draft layer's
    priming, which runs while the host takes the tokens. A grammar's masks are computed while the layers run, once the
    head is queued and the tier has started its copies.
    """

    def __init__(self, loaded: Loaded, tier: ExpertTier, pool: Pool, ops: type[DecodeOps], progress: Progress) -> None:
        model, gpu = loaded.model, loaded.gpu
        self._loaded, self._tier, self._gpu, self._ops = loaded, tier, gpu, ops
        self._scratch, self._dispatch = Scratch(gpu.device), DeviceDispatch(model, tier, gpu)
        self._service = ExpertService(pool, model, tier.host_copies.addresses, self._dispatch.mailbox)
        self._drawing = GpuSampler(model.vocab, gpu)
        self._places = gpu.shared(tuple(loaded.state.places.shape), np.int32)
        self._embeddings = gpu.shared((MAX_STEP_ROWS, model.hidden), np.float32)
        self._ngram_rows = gpu.shared((MAX_STEP_ROWS, model.ngram.key.columns if model.ngram else 0), np.float32)
        self._layers_end: Any = None
        self._window_start = 0
        self._short_vocab = MTP_VOCAB if model.vocab > 1.25 * MTP_VOCAB else model.vocab

        recorded: dict[object, list[Launch]] = {
            ("draft", vocab): self._record_draft(vocab) for vocab in {model.vocab, self._short_vocab}
        }
        for rows in range(1, MAX_STEP_ROWS + 1):
            for ahead in {False, tier.prefetches}:
                recorded[rows, ahead], recorded[rows, "head"], recorded[rows, "priming"] = self._record_window(
                    rows, ahead
                )
        kernels = [launch.kernel for launches in recorded.values() for launch in launches]
        gpu.load([*kernels, *self._drawing.kernels()], progress)
        self._graphs = {kind: list(map(gpu.capture, _in_parts(launches))) for kind, launches in recorded.items()}

    def decode(self, step: ModelInput, draws: SamplingMetadata | None) -> StepOutput:
        """A kernel cannot wait long for the pool. But a window changes nothing that running it again would not."""
        for _ in range(POOL_TRIES):
            with suppress(_PoolLate):
                return self._try_window(step, draws)
        raise EngineFault(
            f"The CPU took more than 1.5 s over one layer's experts, {POOL_TRIES} times in a row. "
            "Close programs that keep the CPU or the disk busy, and try again."
        )

    def _try_window(self, step: ModelInput, draws: SamplingMetadata | None) -> StepOutput:
        rows = step.rows
        self.conclude_window(step)
        self._places[:] = self._loaded.state.begin_window(step)
        self._embeddings[:rows] = step.embeddings
        if step.ngram_rows is not None:
            self._ngram_rows[:rows] = step.ngram_rows
        self._drawing.prepare(draws)
        self._window_start, busy_before, head_end = step.position, self._service.busy_ns, None
        is_guided = bool(draws and draws.fill_masks)

        def draw() -> None:
            nonlocal head_end
            if draws:
                self._drawing.draw(rows, draws)
            head_end = self._gpu.mark()
            self._start((rows, "priming"))

        def launch() -> None:
            if self._tier.has_misses:
                self._service.watch()
            self._layers_end = None
            self._start((rows, self._tier.dispatch.prefetches))
            self._layers_end = self._gpu.mark()
            self._start((rows, "head"))
            if not is_guided:
                draw()

        def finish() -> None:
            try:
                if is_guided:
                    draw()
            finally:
                self._finish()

        with self._tier.step(rows, launch, finish, tentative=rows > 1) as window:
            window.pool_ns = self._service.busy_ns - busy_before
        self._gpu.synchronize(head_end)
        return StepOutput(self._drawing.logits(rows), self._drawing.tokens(rows))

    def conclude_window(self, following: ModelInput) -> None:
        """Where the next step starts tells the tier which rows were accepted."""
        kept = following.position - self._window_start
        self._tier.commit(kept if kept > 0 else MAX_STEP_ROWS)

    def draft(self, step: ModelInput, short_head: bool) -> DraftToken:
        if step.position < 1:
            raise ValueError("A draft needs a token before it")
        self._places[:] = self._loaded.state.places_for(step)
        self._embeddings[:1] = step.embeddings
        self._drawing.prepare(None)
        vocab = self._short_vocab if short_head else self._loaded.model.vocab
        self._start(("draft", vocab))
        try:
            self.conclude_window(step)
        finally:
            self._gpu.synchronize()
        logits = self._drawing.logits(1, vocab)
        return DraftToken(*self._drawing.guess(), lambda: logits()[0])

    def head(self, residual: Residual) -> Floats:
        """The logits of a batch's last row."""
        ops = self._ops(self._loaded, 1, self._scratch, self._dispatch)
        ops.residual = residual
        run_head(self._loaded.model, ops)
        for launch in ops.launches:
            self._gpu.launch(launch)
        return self._drawing.logits(1)().ravel()

    def _start(self, kind: object) -> None:
        for graph in self._graphs[kind]:
            graph()

    def _finish(self) -> None:
        try:
            self._gpu.synchronize(self._layers_end)
        finally:
            self._service.rest()
        if self._dispatch.take_stall():
            self._gpu.synchronize()  # the head may still read what the next try writes
            raise _PoolLate

    def _record_window(self, rows: int, prefetches: bool) -> tuple[list[Launch], list[Launch], list[Launch]]:
        """The layers, the head, and the draft layer's priming."""
        model, dispatch = self._loaded.model, self._dispatch
        ops = self._ops(self._loaded, rows, self._scratch, dispatch, prefetches)
        ops.submit(to_device(*self._inbound(ops), (self._ngram_rows[:rows], ops.ngram_rows), *dispatch.inbound()))
        run_layers(model, ops)
        ops.submit(to_host(*dispatch.outbound()))
        layers_end = len(ops.launches)
        self._drawing.record(rows, run_head(model, ops))
        head_end = len(ops.launches)
        if model.mtp:
            store_mtp_kv(model, model.mtp, ops)
        return ops.launches[:layers_end], ops.launches[layers_end:head_end], ops.launches[head_end:]

    def _record_draft(self, vocab: int) -> list[Launch]:
        model, ops = self._loaded.model, self._ops(self._loaded, 1, self._scratch, self._dispatch)
        if model.mtp:
            ops.submit(to_device(*self._inbound(ops)))
            head = self._loaded.weights.first_rows(model.head, vocab) if vocab < model.vocab else None
            logits = run_mtp(model, model.mtp, ops, head)
            ops.launches += self._drawing.record_guess(logits)
        return ops.launches

    def _inbound(self, ops: DecodeOps) -> list[Mirror]:
        places, embeddings = (self._places, self._loaded.state.places), (self._embeddings[: ops.rows], ops.embeddings)
        return [places, embeddings, self._drawing.inbound]


def _in_parts(launches: list[Launch]) -> list[list[Launch]]:
    """The driver takes a while to start a long graph, unless the card is kept busy with a short one meanwhile."""
    is_forked = False
    for count, launch in enumerate(launches, 1):
        is_forked = launch.aside or (is_forked and not launch.joins)
        if _FIRST_PART <= count < len(launches) // 2 and not is_forked:
            return [launches[:count], launches[count:]]
    return [launches] if launches else []
