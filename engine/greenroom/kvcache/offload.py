"""The conversations that the prompt cache knows, the RAM that they hold, and what is given up when it runs out."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.kvcache.device_state import PAGE_TOKENS

Tokens = NDArray[np.int32]

MOST_CONVERSATIONS = 64
"""Each prompt is compared with all of them."""

_SIDE_SHARE = 16  # a request this many times shorter than a conversation does not age it


@dataclass(eq=False)
class Piece:
    """A page or a checkpoint. It never changes, so conversations with a common start share it."""

    data: Any = None  # None for a page that only the device holds
    nbytes: int = 0  # of `data`
    users: int = 0


class Checkpoint(NamedTuple):
    """From it, a step may start at any position from `first` to `last`."""

    first: int
    last: int
    piece: Piece


@dataclass(eq=False)
class Conversation:
    tokens: Tokens  # the first `length` are in the pages
    prompt_length: int  # of its latest request
    length: int = 0
    pages: list[Piece] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)  # in order of position
    age: int = 0  # in requests

    @property
    def saved_to(self) -> int:
        return self.checkpoints[-1].last if self.checkpoints else 0

    @property
    def shared_pages(self) -> int:
        return bisect_left(self.pages, True, key=lambda page: page.users == 1)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class KvOffload:
    """What is worth least goes first: the tokens that would have to be read again, divided by the age."""

    def __init__(self, budget: int, needs_checkpoints: bool) -> None:
        self.conversations: list[Conversation] = []  # the last is the one on the device
        self.held = 0  # bytes
        self.budget = budget
        self._needs_checkpoints = needs_checkpoints

    def branch(self, source: Conversation | None, length: int, prompt: Tokens) -> Conversation:
        """Adds a conversation that has the first `length` tokens of `source`."""
        for other in self.conversations:
            other.age += len(prompt) * _SIDE_SHARE >= other.length
        new = Conversation(prompt, len(prompt), length)
        if source:
            new.pages, new.checkpoints = source.pages[: pages_for(length)], _up_to(source.checkpoints, length)
        for piece in _pieces(new):
            piece.users += 1
        self.conversations.append(new)
        return new

    def fill(self, piece: Piece, data: object, nbytes: int) -> None:
        self.held += nbytes - piece.nbytes
        piece.data, piece.nbytes = data, nbytes

    def release(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            piece.users -= 1
            if not piece.users:
                self.fill(piece, None, 0)

    def cut(self, conversation: Conversation, length: int) -> None:
        """Gives up all behind `length`."""
        kept, pages = _up_to(conversation.checkpoints, length), pages_for(length)
        self.release([*conversation.pages[pages:], *(point.piece for point in conversation.checkpoints[len(kept) :])])
        conversation.length, conversation.pages, conversation.checkpoints = length, conversation.pages[:pages], kept
        if not length:
            self.conversations.remove(conversation)

    def limit_count(self) -> None:
        if len(self.conversations) > MOST_CONVERSATIONS:
            self.cut(min(self.conversations[:-1], key=_worth), 0)

    def evict(self, waiting: Piece) -> None:
        """Gives up one thing for the sake of `waiting`, which may be that piece itself."""
        min(self._choices(waiting), key=lambda choice: choice[0])[1]()

    def _choices(self, waiting: Piece) -> Iterator[tuple[float, Callable[[], None]]]:
        for conversation in self.conversations:
            worth, points = _worth(conversation), conversation.checkpoints
            parked = conversation is not self.conversations[-1]
            if parked:
                yield worth, partial(self._shorten, conversation, waiting)
            for index, point in enumerate(points):
                later = len(points) - 1 - index
                if point.piece.users > 1 or (parked and not later):
                    continue
                # A follow-up needs one of the last two. The others serve only an edit or another conversation.
                gap = point.last - (points[index - 1].last if index else 0)
                value = worth / (1 + later) if later < 2 else min(worth, gap / (1 + conversation.age)) / 4
                yield value, partial(self._drop, conversation, index)

    def _drop(self, conversation: Conversation, checkpoint: int) -> None:
        self.release([conversation.checkpoints.pop(checkpoint).piece])

    def _shorten(self, conversation: Conversation, waiting: Piece) -> None:
        """By the least that frees a page, since its start may still serve."""
        pages = conversation.pages
        costly = (i for i in reversed(range(len(pages))) if pages[i] is waiting or _frees_ram(pages[i]))
        length = next(costly, 0) * PAGE_TOKENS
        if self._needs_checkpoints:
            length = max((point.last for point in _up_to(conversation.checkpoints, length)), default=0)
        self.cut(conversation, length)


def _worth(conversation: Conversation) -> float:
    return max(conversation.length - conversation.shared_pages * PAGE_TOKENS, 1) / (1 + conversation.age)


def _frees_ram(page: Piece) -> bool:
    return page.users == 1 and page.nbytes > 0


def _pieces(conversation: Conversation) -> list[Piece]:
    return [*conversation.pages, *(point.piece for point in conversation.checkpoints)]


def _up_to(checkpoints: list[Checkpoint], length: int) -> list[Checkpoint]:
    return [Checkpoint(first, min(last, length), piece) for first, last, piece in checkpoints if first <= length]
