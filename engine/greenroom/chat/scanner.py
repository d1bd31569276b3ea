"""Text that is still arriving, scanned as if all of it were there.

A parser is a generator that yields whenever it needs more text. So it cannot depend on where the stream was cut.
"""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]

_LONGEST_NAME = 256


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # a parser may set it back
        self.ended = False
        self.cut = False  # it ended before the model had finished

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self) -> Waiting[str]:
        letter = yield from self.peek()
        self.at += len(letter)
        return letter

    def accept(self, *literals: str) -> Waiting[bool]:
        """Passes the first of `literals` that comes next."""
        for literal in literals:
            while not self.ended and len(self.text) - self.at < len(literal):
                if not literal.startswith(self.text[self.at :]):
                    break
                yield
            if self.text.startswith(literal, self.at):
                self.at += len(literal)
                return True
        return False

    def sequence(self, *literals: str) -> Waiting[bool]:
        """Passes all of `literals` and any white space before each, or else nothing."""
        start = self.at
        for literal in literals:
            yield from self.spaces()
            if not (yield from self.accept(literal)):
                self.at = start
                return False
        return True

    def spaces(self, kinds: str = " \t\r\n") -> Waiting[str]:
        start = self.at
        while (letter := (yield from self.peek())) and letter in kinds:
            self.at += 1
        return self.text[start : self.at]

    def run(self, letters: re.Pattern[str], most: int) -> Waiting[str]:
        start = self.at
        while self.at - start < most and letters.match((yield from self.peek())):
            self.at += 1
        return self.text[start : self.at]

    def name(self, closer: str) -> Waiting[str]:
        """The short text up to `closer` on this line, which is passed too. "" if there is none."""
        start = self.at
        while (letter := (yield from self.take())) not in ("", "\n") and self.at - start <= _LONGEST_NAME:
            if letter == closer:
                return self.text[start : self.at - 1].strip()
        self.at = start
        return ""
