"""Shares VRAM between the expert cache, the sequences' state, a prefill's buffers and the PC's other programs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, RLock, Thread
from time import monotonic

from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.state import StageState, StatePool
from greenroom.backends.cuda.transfer import copy_now
from greenroom.errors import EngineFault, UserError
from greenroom.experts.slot_memory import Pieces
from greenroom.experts.tier import ExpertTier
from greenroom.hardware.vram_reserve import ELASTIC_RESERVE_BYTES
from greenroom.models.blocks import Model
from greenroom.planner import cuda_memory
from greenroom.planner.cuda_memory import PrefillMemory
from greenroom.settings import Settings

POLL_S = 0.25

SLACK_BYTES = 128 * 2**20
"""The free VRAM may stray this far from the reserve before the cache follows."""

HEADROOM_BYTES, HEADROOM_S = 512 * 2**20, 3.0
"""A program that has just grown is likely to grow again, so it gets this much more for this long."""


class ElasticCache:
    """A thread watches the budget. It resizes the cache of an idle engine, and a busy one does that between steps.

    What the smallest prefill needs is never given up, nor what the largest sequence needs to fill the context. So some
    request can always go on, and none can fail.
    """

    def __init__(self, model: Model, settings: Settings, tier: ExpertTier, states: StatePool, gpu: Gpu) -> None:
        self._model, self._settings, self._tier, self._states, self._gpu = model, settings, tier, states, gpu
        self._most_cache, self._is_full = tier.nbytes, settings.expert_cache == model.expert_count
        self._least_prefill = cuda_memory.least_prefill_bytes(model, settings)
        unlent_state = states.full_bytes - cuda_memory.kv_loan_bytes(model, settings)
        self._planned = self._most_cache + cuda_memory.unlent_prefill_bytes(model, settings) + unlent_state
        rest = cuda_memory.fixed_vram_bytes(model, settings)
        self._inelastic = sum(rest.values()) - rest["prompt_buffers"] - rest["kv_cache"] - rest["recurrent_state"]
        self.resizes = 0
        """Counts the times that experts may have left or changed their slots."""
        self._lent, self._shrunk_at = 0, -HEADROOM_S
        self.is_due = False
        """Whether the cache should `follow` the budget."""
        self.lock = RLock()
        """Held for any use of the tier."""
        self._closing = Event()
        self._watcher = Thread(target=self._watch, name="vram-budget", daemon=True)

    def start(self) -> None:
        if self._gpu.spare_vram() is not None:
            self._watcher.start()

    @contextmanager
    def working(self) -> Iterator[None]:
        with self.lock, self._gpu.working():
            yield

    def follow(self) -> None:
        """Resizes the cache, if that is due. No kernel that is yet to be launched may count on a slot's address."""
        if not self.is_due:
            return
        if spare := self._pressing_spare():
            if spare < 0:
                spare, self._shrunk_at = spare - HEADROOM_BYTES, monotonic()
            self._resize(self._room(spare) - self._lent)
            if not self._lent:
                self._tier.refill()
        self.is_due = False

    def room(self) -> int:
        """Reads the budget: what the cache and a prefill may have together now."""
        spare = self._spare()
        return self._room(0 if spare is not None and -SLACK_BYTES <= spare < 0 else spare)

    def may_grow(self, state: StageState, tokens: int) -> bool:
        """As `Sequence.reserve` answers."""
        if (more := state.bytes_for(tokens) - state.nbytes) <= 0:
            return True
        room, states = self.room() - self._lent, self._states
        beside_largest = states.nbytes + more - max(states.largest_bytes, state.nbytes + more)
        is_within_share = state.nbytes == states.largest_bytes or beside_largest <= self._share(room + self._lent)
        return is_within_share and not (self._lent and more > room)

    def grow(self, state: StageState, tokens: int) -> None:
        more = state.bytes_for(tokens) - state.nbytes
        if more > 0 and (left := self.room() - self._lent - more) < self._tier.nbytes:
            self._resize(left)
        state.map(tokens)

    def shrink(self, state: StageState, tokens: int) -> None:
        """As `Sequence.release`. The cache gets the VRAM."""
        state.map(tokens)
        if self._tier.nbytes < self._most_cache and not self._lent:
            self._resize(max(self.room(), self._tier.nbytes))
            self._tier.refill()

    def for_prefill(self, tokens: int, room: int) -> PrefillMemory:
        """A prefill's part of the `room`. A cache of every expert has no host copies, so it lends the least it can.
        It leaves enough for a short request to start meanwhile."""
        room -= self._states.states[0].bytes_for(1) * (self._settings.parallel > 1)
        return cuda_memory.prefill_memory(self._model, self._settings, tokens, 0 if self._is_full else room)

    def lend(self, nbytes: int, room: int) -> None:
        """Sets this much of the `room` aside for a prefill, instead of what it had. The cache gets the rest."""
        self._gpu.synchronize()
        if cache_shrinks := room - nbytes < self._tier.nbytes:  # whichever of the two gives up VRAM goes first
            self._resize(room - nbytes)
        self._lent = 0  # should there be no room after all
        self._gpu.set_aside(nbytes)
        self._lent = nbytes
        if not cache_shrinks:
            self._resize(room - nbytes)

    def close(self) -> None:
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()

    @property
    def _least(self) -> int:
        """Of the room."""
        return self._least_prefill + self._states.full_bytes - self._states.largest_bytes

    def _share(self, room: int) -> int:
        """What the sequences but the largest may hold together: half of what the cache could then still have."""
        left = room + self._states.nbytes - self._states.full_bytes - self._least_prefill
        return left - self._most_cache if self._is_full else max(left // 2, left - self._most_cache)

    def _spare(self) -> int | None:
        spare = self._gpu.spare_vram()
        return None if spare is None else spare - ELASTIC_RESERVE_BYTES

    def _pressing_spare(self) -> int:
        """The VRAM beyond the reserve, if that calls for a new size. Otherwise 0."""
        spare, tier = self._spare() or 0, self._tier
        if spare < -SLACK_BYTES:
            return spare if tier.nbytes and tier.nbytes + self._lent > self._least else 0
        may_grow = tier.nbytes < self._most_cache and not self._lent and monotonic() > self._shrunk_at + HEADROOM_S
        return spare if may_grow and spare > min(SLACK_BYTES, self._most_cache - tier.nbytes) else 0

    def _room(self, spare: int | None) -> int:
        """For the cache and a prefill together. It is more than the plan gave them only if the GPU has more."""
        held = self._states.nbytes
        room = self._planned - held if spare is None else self._tier.nbytes + self._lent + spare
        if limit := self._settings.vram_limit:
            room = min(room, max(self._planned, int(limit * 2**30) - self._inelastic) - held)
        return max(room, self._least)

    def _resize(self, nbytes: int) -> None:
        def copy(pieces: Pieces) -> None:
            copy_now(self._gpu, pieces.tolist())
            self._gpu.synchronize()

        self._gpu.synchronize()  # what a prefill kept may still be on its way
        self.resizes += 1
        self._tier.resize(nbytes, copy)

    def _watch(self) -> None:
        while not self._closing.wait(POLL_S):
            if self._pressing_spare():
                self.is_due = True
                if not self._tier.is_frozen and self.lock.acquire(blocking=False):
                    try:
                        with suppress(EngineFault, UserError), self._gpu.working():  # the next step meets it again
                            self.follow()
                    finally:
                        self.lock.release()
