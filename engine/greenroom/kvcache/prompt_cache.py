"""Prefix caching: finds the longest prefix of a prompt that has been run before, and restores its state."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from threading import Event
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from greenroom.kvcache.device_state import PAGE_TOKENS, Bytes, pages_for
from greenroom.kvcache.offload import CachedPrefix, Checkpoint, KvOffload, Piece
from greenroom.kvcache.segments import Hashes, Prompt
from greenroom.kvcache.sequence import Sequence
from greenroom.settings import MAX_STEP_ROWS, Settings

T = TypeVar("T")


class Match(NamedTuple):
    start: int
    checkpoint: Future[Bytes] | None
    source: CachedPrefix
    diverged_at: int


def common_length(one: NDArray[np.integer[Any]], other: NDArray[np.integer[Any]]) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


class NoCache:
    """Every prompt is prefilled from its start. These methods are all that the engine asks of a cache."""

    takes_checkpoints = False
    diverged_at = 0  # where the latest prompt stopped matching an earlier one

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self.notices: list[str] = []

    @property
    def tokens_since_checkpoint(self) -> int:
        return 0

    def serve(self, reply: Generator[T, None, None], chat: str | None, cancel: Event) -> Generator[T, None, None]:
        """Surrounds a request. `chat` is the app's chat that it belongs to."""
        return reply

    def begin(self, prompt: Prompt) -> None:
        """Gives the sequence this prompt, positioned after the longest prefix whose state could be restored."""
        self._sequence.begin(prompt)

    def allocate(self, stop: int) -> None:
        """Gives the sequence KV pages of its own up to this position. It comes before any pass or draft."""

    def checkpoint(self) -> None:
        """Makes it possible to come back to where the sequence is."""

    def forget(self) -> None:
        """The remedy for anything that went wrong in a pass or in one of these methods."""
        self._sequence.begin(Prompt())

    def clear(self) -> None:
        """Between requests. The next prompt is prefilled from its start."""
        self.forget()

    def close(self) -> None:
        """Comes before the sequence's."""
        self.forget()


class PromptCache(NoCache):
    """A page stays on the device until its place is needed. Only then is it offloaded, if any prefix still has it."""

    def __init__(self, sequence: Sequence, settings: Settings) -> None:
        assert sequence.memory
        super().__init__(sequence)
        self._memory, self._settings = sequence.memory, settings
        self._is_recurrent = self._memory.checkpoint_bytes > 0
        self._budget = int(settings.prompt_cache * 2**30)
        self.takes_checkpoints = 0 < self._memory.checkpoint_bytes <= self._budget
        self.forget()

    @property
    def tokens_since_checkpoint(self) -> int:
        return self._sequence.position - self._checkpointed_at

    def forget(self) -> None:
        super().forget()
        self._offload = KvOffload(self._budget, self._is_recurrent)
        self._device = [Piece() for _ in range(pages_for(self._settings.max_context))]
        self._live = self._offload.branch(None, 0, np.empty(0, np.int64))  # the sequence's own prefix
        self._next_page = 0  # the sequence's pages before this one are its own to write, or will not be written
        self._checkpointed_at = 0

    def begin(self, prompt: Prompt) -> None:
        offload, old, hashes = self._offload, self._live, prompt.hashes
        self._add_reply()
        start, checkpoint, source, self.diverged_at = self._longest(hashes)

        self._live = offload.branch(source, start, hashes)
        if start and replaces(source.length, source.prompt_length, start):
            offload.truncate(source, 0)
        if old in offload.prefixes:
            self._checkpoint(old)
        elif source is old and checkpoint is None and start - self._live.saved_to > self._settings.short_read:
            self._checkpoint(self._live)
        offload.limit_count()

        for index, page in enumerate(self._live.pages):
            if self._device[index] is not page:
                self._vacate(index)
                self._memory.load_page(index, page.data)
                self._device[index] = page
        if checkpoint:
            self._memory.restore(checkpoint)
        self._sequence.begin(prompt, start)
        self._next_page, self._checkpointed_at = max(start - 1, 0) // PAGE_TOKENS, self._live.saved_to

    def allocate(self, stop: int) -> None:
        self._live.length = self._sequence.position
        while self._next_page * PAGE_TOKENS < stop:
            index, pages, page = self._next_page, self._live.pages, Piece(users=1)
            self._offload.release(pages[index:])
            pages[index:] = [page]
            self._vacate(index)
            self._device[index] = page
            self._next_page += 1

    def checkpoint(self) -> None:
        self._checkpointed_at = self._live.length = self._sequence.position
        self._checkpoint(self._live)

    def _add_reply(self) -> None:
        """Extends the live prefix to all that the sequence has committed, and drops the pages beyond that.

        A prefill that stopped between two layers has left the earlier pages good, but not the recurrent state.
        """
        live, sequence = self._live, self._sequence
        if live not in self._offload.prefixes:  # it was empty the last time
            return
        length = sequence.position if sequence.is_intact or not self._is_recurrent else live.saved_to
        reply = np.array(sequence.tokens[len(live.hashes) : length], np.int64)
        live.hashes = np.concatenate([live.hashes[:length], reply])
        self._offload.truncate(live, length)

    def _longest(self, hashes: Hashes) -> Match:
        common = {known: common_length(known.hashes[: known.length], hashes) for known in self._offload.prefixes}
        # The last token is always run, for its logits. Of equal matches the latest wins, as it needs the fewest copies.
        matches = [(*self._resume(known, min(length, len(hashes) - 1)), known) for known, length in common.items()]
        diverged_at = max((min(length, known.prompt_length) for known, length in common.items()), default=0)
        return Match(*max(reversed(matches), key=lambda match: match[0], default=(0, None, self._live)), diverged_at)

    def _resume(self, known: CachedPrefix, limit: int) -> tuple[int, Future[Bytes] | None]:
        """The furthest position up to `limit` from which `known` can go on, and the checkpoint to restore for it."""
        sequence = self._sequence
        if not self._is_recurrent or (known is self._live and sequence.is_intact and sequence.earliest <= limit):
            return limit, None
        usable = [point for point in known.checkpoints if point.first <= limit]
        return (min(usable[-1].last, limit), usable[-1].piece.data) if usable else (0, None)

    def _checkpoint(self, prefix: CachedPrefix) -> None:
        """Of the sequence's recurrent state, which must be this prefix's."""
        if self.takes_checkpoints and prefix.length > prefix.saved_to:
            piece = self._new_checkpoint()
            prefix.checkpoints.append(Checkpoint(self._sequence.earliest, prefix.length, piece))
            self._save(piece, self._memory.checkpoint, self._memory.checkpoint_bytes)

    def _new_checkpoint(self) -> Piece:
        return Piece(users=1, position=self._sequence.position)

    def _vacate(self, index: int) -> None:
        page = self._device[index]
        if page.data is None:
            self._save(page, lambda: self._memory.save_page(index), self._memory.page_bytes)

    def _save(self, piece: Piece, copy: Callable[[], object], nbytes: int) -> None:
        """Makes room first, which may evict the piece's last user."""
        offload = self._offload
        while piece.users and offload.held + nbytes > offload.budget:
            if on_device_too := next((page for page in reversed(self._device) if page.nbytes), None):
                offload.fill(on_device_too, None, 0)
            else:
                offload.evict(piece)
        if piece.users:
            offload.fill(piece, copy(), nbytes)


def replaces(length: int, prompt_length: int, start: int) -> bool:
    """Whether a prompt that goes on from `start` leaves out no more of a conversation than some of its last reply."""
    return start == length or start > max(prompt_length - MAX_STEP_ROWS, prompt_length // 2)
