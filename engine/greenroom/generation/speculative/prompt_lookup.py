"""Prompt lookup: where the text's end has occurred before, what followed it there is the draft."""

from array import array

import numpy as np
from numpy.typing import NDArray

SHORTEST, LONG, LONGEST = 3, 8, 32
"""The least match, the one that is preferred to it, and the length beyond which matches are not told apart."""

_FACTOR, _MASK = 0x9E3779B1, 2**32 - 1


class _Index:
    """For each run of `order` tokens, the position after its latest occurrence. A collision only loses an entry."""

    def __init__(self, tokens: NDArray[np.uint32], order: int, room: int) -> None:
        self._order, self._size, self._leaving = order, 4 * room + 1, pow(_FACTOR, order, _MASK + 1)
        padded = np.concatenate([np.zeros(order, np.uint32), tokens])
        hashes = np.zeros(len(tokens) + 1, np.uint32)  # of the run before each position
        for offset in range(order):
            hashes *= np.uint32(_FACTOR)
            hashes += padded[offset : offset + len(hashes)]
        table = np.zeros(self._size, np.int32)
        table[hashes % np.uint32(self._size)] = np.arange(len(hashes), dtype=np.int32)
        self._table, self._hash = table.data, int(hashes[-1])

    def add(self, tokens: list[int], length: int) -> int:
        """Takes in `tokens[length - 1]`. Returns the entry that it replaces, or 0."""
        leaving = tokens[length - 1 - self._order] if length > self._order else 0
        self._hash = (self._hash * _FACTOR + tokens[length - 1] - leaving * self._leaving) & _MASK
        slot = self._hash % self._size
        earlier, self._table[slot] = self._table[slot], length
        return earlier


class PromptLookup:
    """Follows a list that grows. A match is kept for as long as it holds, unless it is short and a longer one shows."""

    def __init__(self, tokens: list[int], reply: int) -> None:
        """Knows all but the last token, until `advance`. `reply` is how many more there may be."""
        self.match = 0  # how many of the last tokens known are also those before `_source`, or 0
        self._tokens, self._known, self._source = tokens, len(tokens) - 1, 0
        room, known = len(tokens) + min(reply, 16384), np.frombuffer(array("I", tokens), np.uint32)[:-1]
        self._short, self._long = _Index(known, SHORTEST, room), _Index(known, LONG, room)

    def advance(self) -> bool:
        """Takes in the next token, and says whether the match had predicted it."""
        tokens, length = self._tokens, self._known + 1
        self._known = length
        if right := self.match > 0 and tokens[self._source] == tokens[length - 1]:
            self.match, self._source = min(self.match + 1, LONGEST), self._source + 1
        else:
            self.match = 0
        for source in self._long.add(tokens, length), self._short.add(tokens, length):
            if source and self.match < LONG:
                match, most = 0, min(source, LONGEST)
                while match < most and tokens[source - 1 - match] == tokens[length - 1 - match]:
                    match += 1
                if match > self.match and match >= SHORTEST:
                    self.match, self._source = match, source
        return right

    def drafts(self, count: int) -> list[int]:
        """Needs a match. One that runs into the text's end is a repetition, and goes round again."""
        found = self._tokens[self._source : self._source + count]
        return found if len(found) == count else (found * count)[:count]
