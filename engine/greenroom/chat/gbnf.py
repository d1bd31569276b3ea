"""Translates GBNF, llama.cpp's grammar format, into llguidance's Lark syntax.

llguidance's own converter makes a lexeme of each simple rule. Its lexer is greedy, so `word "s"` would match nothing.
Here a lexeme is one character, or the whole of a grammar without recursion. Both keep the language as it is.
"""

import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from greenroom.errors import UserError

MAX_CHARACTERS = 2**18
MAX_REPEATS = 2**16

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<head>[\w-]++)\s*+::=
    |(?P<name>[\w-]+)
    |"(?P<text>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |(?P<repeat>[*+?]|\{\s*(?P<least>\d{1,9})\s*(?:,\s*(?P<most>\d{0,9})\s*)?\})
    |(?P<sign>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL | re.ASCII)
_NAME = re.compile(r"gbnf_\w+")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {sign: sign for sign in '\\"[]-'}
_UNEXPECTED = {
    '"': "a string is not closed",
    "[": "a '[' is not closed",
    **dict.fromkeys("<!", "rules about tokens are not supported"),
}

_Alternatives = list[list[str]]


def lark_rules(gbnf: str) -> tuple[str, list[str]]:
    """The name of the root rule, and all rules. Their names begin with `gbnf_`, in either case."""
    if len(gbnf) > MAX_CHARACTERS:
        raise UserError(f"The grammar has more than {MAX_CHARACTERS:,} characters. Shorten it.")
    translator = _Translator()
    for token in _TOKEN.finditer(gbnf):
        try:
            translator.take(token)
        except ValueError as error:
            line = gbnf.count("\n", 0, token.start()) + 1
            raise _invalid(f"{error} in line {line}") from None
    return translator.finish()


def _invalid(reason: str) -> UserError:
    return UserError(f"The grammar is not valid GBNF ({reason}). Correct it.")


class _Translator:
    """Each group becomes a rule of its own, so nothing recurses however deeply they nest."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # Lark's, by GBNF's
        self._rules: dict[str, _Alternatives] = {}
        self._open: list[_Alternatives] = []  # the rule that is being read, and the groups within it

    def take(self, token: re.Match[str]) -> None:
        if token["space"]:
            return
        if token["head"]:
            if len(self._open) > 1:
                raise ValueError("a '(' is not closed before the rule")
            self._open = [[[]]]
            self._rules[self._name(token["head"])] = self._open[0]
        elif not self._open:
            raise ValueError("there is no 'name ::='")
        elif token["sign"] == "|":
            self._open[-1].append([])
        elif token["sign"] == "(":
            self._open.append([[]])
        else:
            item = self._item(token)
            self._open[-1][-1].append(item)

    def finish(self) -> tuple[str, list[str]]:
        if len(self._open) > 1:
            raise _invalid("a '(' is not closed")
        root = self._name("root")
        if missing := [name for name, rule in self._names.items() if rule not in self._rules]:
            raise _invalid(f"it has no rule {missing[0]!r:.80}")
        bodies = {name: " | ".join(" ".join(items) or '""' for items in rule) for name, rule in self._rules.items()}
        rules = [f"{name}: {body}" for name, body in bodies.items()]
        if _is_recursive(bodies):
            return root, rules
        return root.upper(), [_NAME.sub(lambda name: name[0].upper(), rule) for rule in rules]  # Lark's terminals

    def _item(self, token: re.Match[str]) -> str:
        if token["name"]:
            return self._name(token["name"])
        if token["text"] is not None:
            characters = re.findall(_CHARACTER, token["text"], re.DOTALL | re.ASCII)
            return f"({' '.join(f'/{_spelt(_code(each))}/' for each in characters)})" if characters else '""'
        if token["set"] is not None:
            return f"/[{'^' * token['set'].startswith('^')}{''.join(_ranges(token['set'].removeprefix('^')))}]/"
        if token["repeat"] and self._open[-1][-1]:
            return self._group([[_repeated(self._open[-1][-1].pop(), token)]])
        if token["sign"] == ".":
            return "/(?s:.)/"
        if token["sign"] == ")" and len(self._open) > 1:
            return self._group(self._open.pop())
        raise ValueError(_UNEXPECTED.get(token[0], f"{token[0]!r:.40} is out of place"))

    def _name(self, name: str) -> str:
        return self._names.setdefault(name, f"gbnf_{len(self._names)}")

    def _group(self, alternatives: _Alternatives) -> str:
        name = f"gbnf_group_{len(self._rules)}"
        self._rules[name] = alternatives
        return name


def _is_recursive(bodies: Mapping[str, str]) -> bool:
    try:
        TopologicalSorter({name: _NAME.findall(body) for name, body in bodies.items()}).prepare()
    except CycleError:
        return True
    return False


def _repeated(item: str, token: re.Match[str]) -> str:
    if not token["least"]:
        return item + token["repeat"]
    least = int(token["least"])
    most = int(token["most"] or least)
    if not least <= most <= MAX_REPEATS:
        raise ValueError(f"{token[0]!r:.40} is not a range within 0 to {MAX_REPEATS:,}")
    if token["most"] == "":
        return f"{item}{{{least},}}"
    return f"{item}{{{least},{most}}}" if most else '""'


def _ranges(members: str) -> Iterator[str]:
    if not members:
        raise ValueError("a set of characters is empty")
    for first, last in _RANGE.findall(members):
        low, high = _code(first), _code(last or first)
        if low > high:
            raise ValueError(f"the range {first}-{last} runs backwards")
        yield f"{_spelt(low)}-{_spelt(high)}"


def _code(character: str) -> int:
    if len(character) == 1 and character != "\\":
        return ord(character)
    if character[1:] in _ESCAPES:
        return ord(_ESCAPES[character[1:]])
    if len(character) <= 2 or (code := int(character[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"{character} is not a character")
    return code


def _spelt(code: int) -> str:
    return f"\\x{{{code:x}}}"
