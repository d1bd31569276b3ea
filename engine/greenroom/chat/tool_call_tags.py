"""The tags of a call, as quantised models write them: also cut short, or misspelt."""

import re
from difflib import get_close_matches
from typing import NamedTuple

from greenroom.chat.scanner import Scanner, Waiting

PARAMETER, FUNCTION, TOOL_CALL = _WORDS = "parameter", "function", "tool_call"
_WORD = re.compile(r"[\w|-]")
_NAME = re.compile(r"[^<>\n]")


class Tag(NamedTuple):
    kind: str  # one of the three words, or "" if too little is left to tell
    closes: bool
    name: str  # what follows `=`
    whole: bool  # it has its `>`
    exact: bool  # and is spelt right


def parse_tag(scanner: Scanner, key: str = "") -> Waiting[Tag | None]:
    """Passes white space and a tag, or else nothing. `</key>` is taken as a misspelt `</parameter>`."""
    start = scanner.at
    if (yield from scanner.sequence("<")):
        closes = yield from scanner.accept("/")
        word = yield from scanner.run(_WORD, 64)
        name = (yield from scanner.run(_NAME, 256)) if not closes and (yield from scanner.accept("=")) else ""
        whole = yield from scanner.accept(">")
        if whole or name or (yield from scanner.peek()) in ("", "\n", "<", "[", "{"):
            kind = PARAMETER if closes and key and word == key else _kind(word.strip("|").lower(), whole)
            if kind is not None:
                return Tag(kind, closes, name.strip().strip("=\"'"), whole, whole and word == kind)
    scanner.at = start
    return None


def _kind(word: str, whole: bool) -> str | None:
    if word in _WORDS:
        return word
    if not whole and not word:
        return ""
    begun = [known for known in _WORDS if known.startswith(word) and (not whole or len(word) > 3)]
    return next(iter(begun or get_close_matches(word, _WORDS, 1, 0.75)), None)


def skip_closing_tags(scanner: Scanner) -> Waiting[bool]:
    """Passes the tags and brackets that are left of a call, and says whether `</tool_call>` was among them."""
    closed = False
    while True:
        start = scanner.at
        behind = start + len((yield from scanner.spaces(" \t\r\n}],")).rstrip())
        tag = yield from parse_tag(scanner)
        if tag is None or not (tag.closes or not tag.kind):
            scanner.at = behind
            return closed
        closed |= tag.kind == TOOL_CALL
