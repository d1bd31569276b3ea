"""Continuous batching: requests wait in order, are prefilled one at a time, and share their decode steps."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from greenroom.backends.base import Backend, StepInput, StepOutput
from greenroom.errors import LastingFault
from greenroom.experts.counters import Counters
from greenroom.generation.decode import Decoding
from greenroom.generation.image_encoder import ImageEncoder
from greenroom.generation.prefill import PrefillLoop
from greenroom.generation.request import Request, Timings
from greenroom.generation.speculative.policy import AdaptivePolicy, Policy
from greenroom.kvcache.sequence import Sequence
from greenroom.kvcache.sequence_pool import SequencePool
from greenroom.models.blocks import Model
from greenroom.settings import MAX_STEP_ROWS, Settings

DECODE_SHARE = 0.25
"""Of the time while a prompt is prefilled, running replies get this much."""

MOST_PASSING = 8
"""Short prompts that may pass one long one."""

RETRY_SECONDS = 0.5
"""A request that lacks memory asks this often, since another program may have given some back."""


@dataclass
class Scheduler:
    """It decides only when a row runs, and beside which others. Neither changes a bit."""

    model: Model
    settings: Settings
    backend: Backend[Any]
    cache: SequencePool
    check_files: Callable[[], None]  # raises if the weights have changed on disk
    explained: Callable[[Exception], Exception]  # what a request reports in place of this error

    def __post_init__(self) -> None:
        self.counters = Counters()  # what the backend does not see
        self.images = ImageEncoder(self.backend, self.settings)
        self.latest = Timings()  # of the latest request that still runs, or else of the last that ended
        self._policy: Policy | None = None
        if (spec := self.settings.spec) != 1:
            mtp = self.model.mtp is not None, self.settings.spec_min_p
            self._policy = Policy(spec, *mtp) if spec else AdaptivePolicy(*mtp)
        self._waiting: dict[Request, int | None] = {}  # each with its uncached tokens, once those have been asked for
        self._running: dict[Request, Sequence] = {}
        self._prefills: list[PrefillLoop] = []  # the second is passing the first
        self._replies: list[Decoding] = []
        self._lacks_memory = False  # nothing is admitted then, until some comes free
        self._retry_at = 0.0  # or until this time
        self._passed = 0  # prompts that have passed the first prefill
        self._owed_to_replies = 0.0  # seconds

    def add(self, request: Request) -> None:
        self._waiting[request] = None

    def step(self) -> None:
        """A decode step of every running reply, or a layer or step of one prompt. A fault ends only the requests that
        it touches."""
        for request in [*self._waiting, *[reply.request for reply in self._replies]]:
            if request.cancel.is_set():
                self._end(request)
        if self._waiting and self._may_admit():
            self._admit()
        began = perf_counter()
        if self._replies and (self._owed_to_replies > 0 or not self._prefills) and self._decode():
            self._owed_to_replies = self._owed_to_replies - (perf_counter() - began) if self._prefills else 0
        elif self._prefills:
            first, last = self._prefills[0], self._prefills[-1]
            # What the cache held for it may have been evicted since it was admitted.
            prefill = last if first.lets_pass(last.request.prompt, last.uncached) else first
            try:
                self._prefill(prefill, began)
            except BaseException as fault:
                self._fail(fault, prefill.request)
        elif self._lacks_memory:  # though the longest sequence may always grow: a fault has kept a prefill's memory
            stuck = LastingFault("No request can get the memory to go on. Restart the engine.")
            self._fail(stuck, *self._running or [next(iter(self._waiting))])

    def abort(self, request: Request | None = None) -> None:
        """Ends it at once. None stands for all."""
        for each in [request] if request else [*self._waiting, *reversed(self._running)]:
            self._end(each)

    def _may_admit(self) -> bool:
        if len(self._running) >= self.settings.parallel or any(reply.is_paused for reply in self._replies):
            return False
        return not self._lacks_memory or perf_counter() >= self._retry_at

    def _admit(self) -> None:
        if not self._prefills:
            request, self._passed = next(iter(self._waiting)), 0
        elif passing := self._short_request():
            request = passing
        else:
            return
        try:
            timings = Timings()
            self.check_files()
            if not (sequence := self.cache.begin(request.prompt, request.chat, request.cancel)):
                self._lacks_memory, self._retry_at = True, perf_counter() + RETRY_SECONDS
                return
            self._lacks_memory = False
            self._passed += bool(self._prefills)
            del self._waiting[request]
            self._running[request], request.timings, self.latest = sequence, timings, timings
            self._prefills.append(
                PrefillLoop(self.model, self.settings, self.backend, self.cache, self.images, request, sequence)
            )
            timings.cached_tokens, timings.prefill_progress = sequence.position, (0, self._prefills[-1].uncached)
            self.counters.prompt_tokens_reused += sequence.position
        except BaseException as fault:
            self._fail(fault, request)

    def _short_request(self) -> Request | None:
        if len(self._prefills) > 1 or self._passed >= MOST_PASSING:
            return None
        for request, uncached in self._waiting.items():
            if uncached is None:
                uncached = self._waiting[request] = len(request.prompt.tokens) - self.cache.cached_tokens(
                    request.prompt
                )
            if self._prefills[0].lets_pass(request.prompt, uncached):
                return request
        return None

    def _prefill(self, prefill: PrefillLoop, began: float) -> None:
        try:
            next(prefill.turns)
        except StopIteration as end:
            output: StepOutput | None = end.value
        else:
            if self._replies:
                if self._owed_after(began) > 0:
                    self.backend.synchronize()  # or the step would be charged for the layer that is still running
                self._owed_to_replies = self._owed_after(began)
            return
        if self._replies:
            self._owed_to_replies = self._owed_after(began)
        self._prefills.remove(prefill)
        self._note_room()
        if output:
            self._begin_reply(prefill, output)
        else:
            self._end(prefill.request)

    def _owed_after(self, began: float) -> float:
        return self._owed_to_replies + (perf_counter() - began) * DECODE_SHARE / (1 - DECODE_SHARE)

    def _begin_reply(self, prefill: PrefillLoop, output: StepOutput) -> None:
        self.check_files()
        request = prefill.request
        self._replies.append(
            reply := Decoding(self.model, self.backend, self._policy, self.counters, request, prefill.sequence)
        )
        reply.begin(output)
        if request.timings:
            request.timings.count_first_token(prefill.uncached)
        if not reply.left:
            self._end(request)

    def _decode(self) -> bool:
        """False if every reply must wait for memory."""
        began, is_alone, batch = perf_counter(), len(self._running) == 1, self._batch()
        if not batch:
            return False
        try:
            outputs = self.backend.decode(steps := list(batch.values()))
            self.check_files()
            if self._policy:
                self._policy.record_step(steps[0].inputs.rows, perf_counter() - began if is_alone else None)
        except BaseException as fault:
            self._fail(fault, *(reply.request for reply in batch))
            return True
        for reply, output in zip(batch, outputs, strict=True):
            try:
                count = reply.accept(output)
                if timings := reply.request.timings:
                    timings.count_tokens(count)
                if not reply.left:
                    self._end(reply.request)
            except BaseException as fault:
                self._fail(fault, reply.request)
        return True

    def _batch(self) -> dict[Decoding, StepInput[Sequence]]:
        """The replies share the step's rows evenly. Those that one leaves go to the next."""
        batch, rows, replies = {}, MAX_STEP_ROWS, list(self._replies)
        for number, reply in enumerate(replies):
            most = min(rows // (len(replies) - number), self.settings.spec or MAX_STEP_ROWS, reply.left)
            try:
                reply.is_paused = not self.cache.allocate(reply.sequence, reply.sequence.position + most)
                if reply.is_paused:
                    self._lacks_memory = True
                else:
                    batch[reply] = reply.propose(most)
                    rows -= batch[reply].inputs.rows
            except BaseException as fault:
                self._fail(fault, reply.request)
        return batch

    def _fail(self, fault: BaseException, *requests: Request) -> None:
        error = self.explained(fault) if isinstance(fault, Exception) else fault
        for request in requests:
            self._end(request, error)
        if not isinstance(fault, Exception):
            raise fault

    def _end(self, request: Request, error: BaseException | None = None) -> None:
        if request.is_done:
            return
        request.is_done, request.error = True, error
        self._waiting.pop(request, None)
        self._replies = [reply for reply in self._replies if reply.request is not request]
        for prefill in [each for each in self._prefills if each.request is request]:
            self._prefills.remove(prefill)
            try:
                prefill.turns.close()
            except Exception as fault:
                request.error = error = error or self.explained(fault)
        self._note_room()
        if not (sequence := self._running.pop(request, None)) or not request.timings:
            return
        request.timings.prefill_progress = None
        self.latest = next((other.timings for other in reversed(self._running) if other.timings), request.timings)
        try:
            self.cache.end(sequence, error)
        except Exception as fault:
            self.cache.forget()
            request.error = error or self.explained(fault)

    def _note_room(self) -> None:
        """Memory has come free, and the prompt cache holds more."""
        self._lacks_memory, self._waiting = False, dict.fromkeys(self._waiting)
