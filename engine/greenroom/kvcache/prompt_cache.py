"""Prefix caching: finds the longest prefix of a prompt that has been run before, and restores its state."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom.kvcache.device_state import PAGE_TOKENS, Bytes
from greenroom.kvcache.offload import CachedPrefix, Checkpoint, KvOffload, Piece, pages_for
from greenroom.kvcache.segments import Prompt
from greenroom.kvcache.sequence import Sequence
from greenroom.settings import MAX_STEP_ROWS, Settings


def common_length(one: NDArray[np.integer[Any]], other: NDArray[np.integer[Any]]) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


class NoCache:
    """Every prompt is prefilled from its start. These methods are all that prefill and decode ask of a cache."""

    takes_checkpoints = False
    diverged_at = 0  # where the latest prompt stopped matching an earlier one

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    @property
    def tokens_since_checkpoint(self) -> int:
        return 0

    def begin(self, prompt: Prompt) -> None:
        """Gives the sequence this prompt, positioned after the longest prefix whose state could be restored."""
        self._sequence.begin(prompt)

    def allocate(self, stop: int) -> None:
        """Gives the sequence KV pages of its own up to this position. It comes before any pass or draft."""

    def checkpoint(self) -> None:
        """Makes it possible to come back to where the sequence is."""

    def forget(self) -> None:
        """Also the remedy for anything that went wrong in a pass or in one of these methods."""
        self._sequence.begin(Prompt())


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
        common = {known: common_length(known.hashes[: known.length], hashes) for known in offload.prefixes}
        # The last token is always run, for its logits. Of equal matches the latest wins, as it needs the fewest copies.
        matches = [(*self._resume(known, min(length, len(hashes) - 1)), known) for known, length in common.items()]
        start, checkpoint, source = max(reversed(matches), key=lambda match: match[0], default=(0, None, old))
        self.diverged_at = max((min(length, known.prompt_length) for known, length in common.items()), default=0)

        self._live = offload.branch(source, start, hashes)
        if start and _replaces(source, start):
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
        length = sequence.position if sequence.is_intact or not self._is_recurrent else live.saved_to
        reply = np.array(sequence.tokens[len(live.hashes) : length], np.int64)
        live.hashes = np.concatenate([live.hashes[:length], reply])
        self._offload.truncate(live, length)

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
            piece = Piece(users=1)
            prefix.checkpoints.append(Checkpoint(self._sequence.earliest, prefix.length, piece))
            self._save(piece, self._memory.checkpoint, self._memory.checkpoint_bytes)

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


def _replaces(source: CachedPrefix, start: int) -> bool:
    """Whether a prompt that goes on from `start` leaves out no more of `source` than some of its last reply."""
    return start == source.length or start > max(source.prompt_length - MAX_STEP_ROWS, source.prompt_length // 2)
