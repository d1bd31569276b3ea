"""Syntax colours, worked out a slice at a time."""

from collections.abc import Iterator
from itertools import islice

from pygments.lexer import Lexer
from pygments.token import Token, _TokenType

SLICE_TOKENS = 400
RELEX_CHARS = 1200  # of growing code, about this much is lexed again at each update

COLOURS = {  # on light, on dark; a token takes those of its nearest ancestor
    Token.Comment: ("#66716b", "#8a968f"),
    Token.Comment.Preproc: ("#a626a4", "#d99bf0"),
    Token.Keyword: ("#a626a4", "#d99bf0"),
    Token.WindowDriver.Word: ("#a626a4", "#d99bf0"),
    Token.Keyword.Type: ("#0b7285", "#6fd3df"),
    Token.Name.Builtin: ("#0b7285", "#6fd3df"),
    Token.Name.Attribute: ("#0b7285", "#6fd3df"),
    Token.Name.Variable: ("#0b7285", "#6fd3df"),
    Token.Name.Function: ("#1d5fc4", "#82b8ff"),
    Token.Name.Class: ("#1d5fc4", "#82b8ff"),
    Token.Name.Decorator: ("#1d5fc4", "#82b8ff"),
    Token.Name.Tag: ("#1d5fc4", "#82b8ff"),
    Token.Generic.Heading: ("#1d5fc4", "#82b8ff"),
    Token.Generic.Subheading: ("#1d5fc4", "#82b8ff"),
    Token.String: ("#1a7337", "#8fd69b"),
    Token.Generic.Inserted: ("#1a7337", "#8fd69b"),
    Token.Generic.Deleted: ("#bb3428", "#f28b7d"),
    Token.Number: ("#a14d00", "#f0b072"),
    Token.Keyword.Constant: ("#a14d00", "#f0b072"),
}

Span = tuple[int, int, tuple[str, str]]  # start and length in UTF-16 units, as Qt counts, and the colours
Line = tuple[int, list[Span]]  # its number, and its spans


def find_lexer(language: str) -> Lexer | None:
    """Slow, since it imports and compiles the lexer: not for the UI thread."""
    from pygments.lexers import find_lexer_class_for_filename, get_all_lexers, get_lexer_by_name

    name = language.lower().strip("{.}")
    options = {"stripnl": False, "startinline": True}  # the second is for PHP without its opening tag
    if any(name in aliases for _, aliases, _, _ in get_all_lexers(plugins=False)):
        return get_lexer_by_name(name, **options)
    by_suffix = find_lexer_class_for_filename(f"code.{name}")
    return by_suffix(**options) if by_suffix else None


class Highlighter:
    """A lexer cannot be resumed on more text. So growing code is lexed from a recent line that seems to lie outside
    any string or comment, and finished code once more from its start."""

    def __init__(self, lexer: Lexer) -> None:
        self.lexed_chars = 0  # in all
        self._lexer = lexer
        self._resume = (0, 0)  # a line's offset and number
        self._wanted = self._lexing = ("", False)
        self._pass: Iterator[Line | None] | None = None

    @property
    def pending(self) -> bool:
        return self._pass is not None or self._wanted != self._lexing

    def follow(self, text: str, closed: bool) -> None:
        self._wanted = (text, closed)

    def restart(self) -> None:
        self._resume, self._lexing, self._pass = (0, 0), ("", False), None

    def advance(self) -> list[Line]:
        """The lines that the next slice completes."""
        if self._pass is None:
            text, closed = self._lexing = self._wanted
            self._pass = self._lex(text, *((0, 0) if closed else self._resume))
        steps = list(islice(self._pass, SLICE_TOKENS))
        if len(steps) < SLICE_TOKENS:
            self._pass = None
        return [line for line in steps if line]

    def _lex(self, text: str, start: int, number: int) -> Iterator[Line | None]:
        """Yields for every token, and a line when it is whole."""
        offset, column = start, 0
        spans: list[Span] = []
        for _, kind, value in self._lexer.get_tokens_unprocessed(text[start:] + "\n"):
            self.lexed_chars += len(value)
            colours = _colours(kind)
            for at, part in enumerate(value.split("\n")):
                if at:
                    yield number, spans
                    offset, number, column, spans = offset + 1, number + 1, 0, []
                    behind = len(text) - offset
                    between_tokens = colours is None or kind is Token.Comment.Single
                    if behind > (RELEX_CHARS // 2 if between_tokens else 3 * RELEX_CHARS):
                        self._resume = (offset, number)
                units = len(part.encode("utf-16-le", errors="replace")) // 2
                if colours and units:
                    spans.append((column, units, colours))
                offset, column = offset + len(part), column + units
            yield None


def _colours(kind: _TokenType | None) -> tuple[str, str] | None:
    while kind is not None and kind not in COLOURS:
        kind = kind.parent
    return None if kind is None else COLOURS[kind]
