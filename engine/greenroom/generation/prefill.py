"""Reads the new part of a prompt: batches first, then decode windows, with checkpoints where they will be wanted."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import Event

from greenroom.backends.base import Backend, StepOutput
from greenroom.errors import EngineFault
from greenroom.generation.inputs import embed
from greenroom.generation.sampling import Sampler
from greenroom.kvcache.prompt_cache import NoCache
from greenroom.models.blocks import Model
from greenroom.settings import MAX_STEP_ROWS, Settings

CHECKPOINT_TOKENS = 16384
"""The most that a long read goes without a checkpoint, give or take a span."""


class _Cancelled(Exception):
    """Between two layers of a span."""


@dataclass
class PrefillLoop:
    """One prompt. It ends in a window, because the checkpoint after a window serves each of its rows: a regenerated
    reply, which runs the last token again, and a follow-up that leaves out the opening of the reasoning."""

    model: Model
    settings: Settings
    backend: Backend
    cache: NoCache
    tokens: list[int]
    start: int  # the cache has supplied all before it
    cancel: Event
    progress: Callable[[int], None]  # is told how many tokens have been read

    def __post_init__(self) -> None:
        self._position = self.start

    def run(self, sampler: Sampler, preamble: Callable[[], int] | None) -> StepOutput | None:
        """An output whose last row is the last token's, or None when cancelled."""
        output = None
        if self._left > self.settings.short_read:
            marks = self._marks(preamble)
            try:
                output = self._in_batches(marks)
            except BaseException:
                with suppress(EngineFault):  # the first failure is the one to report
                    self.backend.end_prefill()
                raise
            self.backend.end_prefill()
        while self._left:
            if self.cancel.is_set():
                return None
            output = self._window(sampler)
        return output

    @property
    def _left(self) -> int:
        return len(self.tokens) - self._position

    def _marks(self, preamble: Callable[[], int] | None) -> list[int]:
        """Where other prompts are likely to leave this one. Each may cost one more batch, so it must save enough."""
        least, marks = max(self.settings.prefill // 4, MAX_STEP_ROWS), list[int]()
        if self.cache.takes_checkpoints and self._left > least:
            for mark in sorted({self.cache.parted, preamble() if preamble and not self.start else 0}):
                if max(marks, default=self.start) + least <= mark <= len(self.tokens) - MAX_STEP_ROWS:
                    marks.append(mark)
        return marks

    def _in_batches(self, marks: list[int]) -> StepOutput | None:
        output, short_read = None, self.settings.short_read
        while self._left > short_read and not self.cancel.is_set():
            stop = self._span_end(marks)
            self.cache.claim(stop)
            step = embed(self.model, self.tokens, self._position, stop, self.settings.pool_workers)
            try:
                logits = self.backend.prefill(step, partial(self._after_layer, step.rows))
            except _Cancelled:
                self.cache.interrupted()
                break
            self._reached(stop, stop)
            if not self._left:
                output = StepOutput(logits()[None].copy().view, [None])
            if not self._left or stop in marks or (self.cache.unsaved >= CHECKPOINT_TOKENS and self._left > short_read):
                self.cache.checkpoint()
        return output

    def _span_end(self, marks: list[int]) -> int:
        """After whole chunks. Where each of those ends does not depend on `prefill_span`, and so neither does a bit."""
        settings, stop = self.settings, self._position
        end = min(
            [len(self.tokens) - min(MAX_STEP_ROWS, settings.short_read), *(mark for mark in marks if mark > stop)]
        )
        for _ in range(max(settings.prefill_span // settings.prefill, 1) if settings.device == "cuda" else 1):
            if len(self.tokens) - stop > settings.short_read:
                stop = min(stop + settings.prefill, end)
        return stop

    def _after_layer(self, rows: int, done: float) -> None:
        self.progress(self._position + int(done * rows) - self.start)
        if self.cancel.is_set():
            raise _Cancelled

    def _window(self, sampler: Sampler) -> StepOutput:
        rows = self._left % MAX_STEP_ROWS or MAX_STEP_ROWS  # the odd ones come first, so that the last window is full
        start, last = self._position, rows == self._left
        if last and rows == 1:  # the checkpoint after it could not run this token again
            self.cache.checkpoint()
        self.cache.claim(start + rows)
        step = embed(self.model, self.tokens, start, start + rows)
        output = self.backend.decode(step, sampler.first_draws(rows) if last else None)
        self._reached(start + 1, start + rows)
        if last and rows > 1:
            self.cache.checkpoint()
        return output

    def _reached(self, first: int, last: int) -> None:
        self._position = last
        self.cache.reached(first, last)
        self.progress(last - self.start)
