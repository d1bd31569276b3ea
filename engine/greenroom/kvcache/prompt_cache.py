"""Finds the longest start of a prompt that has been read before, and puts its state back on the device."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from greenroom.kvcache.device_state import PAGE_TOKENS, Bytes, SequenceMemory
from greenroom.kvcache.offload import Checkpoint, Conversation, KvOffload, Piece, Tokens, pages_for
from greenroom.settings import MAX_STEP_ROWS, Settings


def common_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


class NoCache:
    """Every prompt is read from its start. These methods are all that a reader or a decoder asks of a cache."""

    takes_checkpoints = False
    parted = 0  # where the latest prompt left an earlier one
    unsaved = 0  # tokens since the last checkpoint

    def begin(self, tokens: list[int]) -> int:
        """The position from which to read this prompt. The reply is to be appended to the same list."""
        return 0

    def claim(self, stop: int) -> None:
        """Comes before any step or draft, with the position at which it ends."""

    def reached(self, first: int, last: int) -> None:
        """The device has taken in `tokens[:last]`, and could also go on from any position back to `first`."""

    def interrupted(self) -> None:
        """A read stopped between two layers. The pages that it had not reached are good, but not the running state."""

    def checkpoint(self) -> None:
        """Makes it possible to come back to where the device is."""

    def forget(self) -> None:
        """Also the remedy for anything that went wrong in a step or in one of these methods."""


class PromptCache(NoCache):
    """A page stays on the device until its place is needed, and only then is it copied out, if anyone wants it."""

    def __init__(self, sequence: SequenceMemory, settings: Settings) -> None:
        self._sequence, self._settings = sequence, settings
        self._has_running_state = sequence.checkpoint_bytes > 0
        self._budget = int(settings.prompt_cache * 2**30)
        self.takes_checkpoints = 0 < sequence.checkpoint_bytes <= self._budget
        self.forget()

    def forget(self) -> None:
        self._parking = KvOffload(self._budget, self._has_running_state)
        self._device = [Piece() for _ in range(pages_for(self._settings.max_context))]
        self._tokens: list[int] = []
        self._live = self._parking.branch(None, 0, np.empty(0, np.int32))
        self._first = 0  # the running state serves the positions from here to the live conversation's length
        self._claimed = 0  # the live conversation's pages before this one may be written, or are left alone

    def begin(self, tokens: list[int]) -> int:
        parking, old, prompt = self._parking, self._live, np.array(tokens, np.int32)
        self._seal()
        common = {known: common_length(known.tokens[: known.length], prompt) for known in parking.conversations}
        # The last token is always run, for its logits. Of equal offers the latest wins, as it needs the fewest copies.
        offers = [(*self._offer(known, min(length, len(prompt) - 1)), known) for known, length in common.items()]
        start, state, source = max(reversed(offers), key=lambda offer: offer[0], default=(0, None, old))
        self.parted = max((min(length, known.prompt_length) for known, length in common.items()), default=0)

        self._tokens, self._live = tokens, parking.branch(source, start, prompt)
        if start and _replaces(source, start):
            parking.cut(source, 0)
        if old in parking.conversations:
            self._checkpoint(old)
        elif source is old and state is None and start - self._live.saved_to > self._settings.short_read:
            self._checkpoint(self._live)
        parking.limit_count()

        for index, page in enumerate(self._live.pages):
            if self._device[index] is not page:
                self._vacate(index)
                self._sequence.load_page(index, page.data)
                self._device[index] = page
        if state:
            self._sequence.restore(state)
        self._first, self._claimed = start, max(start - 1, 0) // PAGE_TOKENS
        self.unsaved = start - self._live.saved_to
        return start

    def claim(self, stop: int) -> None:
        while self._claimed * PAGE_TOKENS < stop:
            index, pages, page = self._claimed, self._live.pages, Piece(users=1)
            self._parking.release(pages[index:])
            pages[index:] = [page]
            self._vacate(index)
            self._device[index] = page
            self._claimed += 1

    def reached(self, first: int, last: int) -> None:
        self.unsaved += last - self._live.length
        self._first, self._live.length = first, last

    def interrupted(self) -> None:
        if self._has_running_state:
            self._live.length, self._first = self._live.saved_to, self._settings.max_context

    def checkpoint(self) -> None:
        self._checkpoint(self._live)
        self.unsaved = 0

    def _seal(self) -> None:
        """Adds the reply to the live conversation, and drops the pages that it claimed but did not reach."""
        live = self._live
        reply = np.array(self._tokens[len(live.tokens) : live.length], np.int32)
        live.tokens = np.concatenate([live.tokens[: live.length], reply])
        self._parking.cut(live, live.length)

    def _offer(self, known: Conversation, limit: int) -> tuple[int, Future[Bytes] | None]:
        """The furthest position up to `limit` from which `known` can go on, and the checkpoint to restore for it."""
        if not self._has_running_state or (known is self._live and self._first <= limit):
            return limit, None
        usable = [point for point in known.checkpoints if point.first <= limit]
        return (min(usable[-1].last, limit), usable[-1].piece.data) if usable else (0, None)

    def _checkpoint(self, conversation: Conversation) -> None:
        """Of the device's running state, which must be this conversation's."""
        if self.takes_checkpoints and conversation.length > conversation.saved_to:
            piece = Piece(users=1)
            conversation.checkpoints.append(Checkpoint(self._first, conversation.length, piece))
            self._save(piece, self._sequence.checkpoint, self._sequence.checkpoint_bytes)

    def _vacate(self, index: int) -> None:
        page = self._device[index]
        if page.data is None:
            self._save(page, lambda: self._sequence.save_page(index), self._sequence.page_bytes)

    def _save(self, piece: Piece, copy: Callable[[], object], nbytes: int) -> None:
        """Makes room first, which may leave nobody who wants the piece."""
        parking = self._parking
        while piece.users and parking.held + nbytes > parking.budget:
            if doubled := next((page for page in reversed(self._device) if page.nbytes), None):
                parking.fill(doubled, None, 0)
            else:
                parking.evict(piece)
        if piece.users:
            parking.fill(piece, copy(), nbytes)


def _replaces(source: Conversation, start: int) -> bool:
    """Whether a prompt that goes on from `start` leaves out no more of `source` than some of its last reply."""
    return start == source.length or start > max(source.prompt_length - MAX_STEP_ROWS, source.prompt_length // 2)
