"""`<function=NAME><parameter=KEY>VALUE</parameter>...</function>`, parsed into JSON.

Values are raw and may hold such tags themselves, and a model may damage its own. So a tag ends a value only if the
call's syntax goes on behind it. Where two parses would give different arguments, there is no call.
"""

import re
from collections.abc import Callable

from greenroom.chat.conversation import Schema
from greenroom.chat.scanner import Scanner, Waiting
from greenroom.chat.schemas import admits, as_json, branches, types_of
from greenroom.chat.tool_call_tags import FUNCTION, PARAMETER, TOOL_CALL, Tag, parse_tag
from greenroom.chat.tool_calls import Call, escape

_MAX_TAGS = 8  # closing tags in a row
_OPENING = re.compile(r"""<parameter(?:=| name=["']?)([^<>\n"']*)["']?>""")
_CUT_TAG = re.compile(r"^(</pa[a-z]*|<parameter=\w*)$", re.MULTILINE)
_REMNANT = re.compile(r"\W{0,3}param\w*(?:[=: ][^<>]*)?\W{0,2}>|<[</]*")  # a line that is left of a parameter's tag


def xml_call(scanner: Scanner, call: Call) -> Waiting[None]:
    start, tag = scanner.at, (yield from parse_tag(scanner))
    if not (tag and tag.kind == FUNCTION and tag.name and call.begin(tag.name, tag.whole)):
        scanner.at = start
        return
    yield from _skip_repeats(scanner, tag)
    yield from _Arguments(scanner, call).parse()


def _skip_repeats(scanner: Scanner, tag: Tag) -> Waiting[None]:
    start = scanner.at
    while (yield from parse_tag(scanner)) == tag:
        start = scanner.at
    scanner.at = start


class _Arguments:
    def __init__(self, scanner: Scanner, call: Call) -> None:
        self._scanner, self._call = scanner, call
        self._root = call.tool.parameters if call.tool else {}
        self._branches = branches(self._root)
        self._declared = {name for branch in self._branches for name in branch["properties"]}
        self._given: dict[str, str] = {}
        self._waiting: list[str] = []  # their types depend on the branch
        self._strays: list[str] = []  # parts of values that may be other values, whose opening tag was lost
        self._repaired = False  # a closing tag was missing before a parameter
        self._separator = ""

    def parse(self) -> Waiting[None]:
        scanner, closed, key = self._scanner, False, ""
        self._call.write("{")
        while not closed:
            start, tag = scanner.at, (yield from parse_tag(scanner, key))
            if tag is None:
                yield from scanner.spaces()
                if (yield from scanner.peek()) or scanner.cut:
                    return
                break
            if tag.closes or not tag.kind:
                closed = tag.kind in (FUNCTION, TOOL_CALL)
                if tag.kind == PARAMETER and not key and scanner.text.count("\n", start, scanner.at) > 1:
                    self._strays.append("")
                key = ""
                if closed and tag.kind == FUNCTION:  # it may have come too early
                    start, tag = scanner.at, (yield from parse_tag(scanner))
                    closed, scanner.at = not (tag and tag.kind == PARAMETER and not tag.closes), start
            elif tag.kind != PARAMETER:  # the next call
                scanner.at = start
                break
            elif not (self._is_key(tag) and (yield from self._parameter(tag))):
                return
            else:
                key = tag.name
        branch = max(self._branches, key=self._fit) if len(self._branches) > 1 else self._branches[0]
        absent = [schema for name, schema in branch["properties"].items() if name not in self._given]
        if any(admits(schema, self._root, stray) for schema in absent[:64] for stray in self._strays[:8]):
            return
        if closed or self._given.keys() >= set(branch["required"]):
            for key in self._waiting:
                self._write(key, as_json(self._given[key], types_of(branch["properties"].get(key), self._root)))
            self._call.end()

    def _is_key(self, tag: Tag) -> bool:
        return bool(tag.name) and (tag.name in self._declared or (tag.whole and "=" not in tag.name))

    def _fit(self, branch: Schema) -> tuple[int, bool]:
        known = branch["properties"]
        fitting = sum(key in known and admits(known[key], self._root, text) for key, text in self._given.items())
        return fitting, self._given.keys() >= set(branch["required"])

    def _write(self, key: str, start: str) -> None:
        self._call.write(f'{self._separator}"{escape(key)}": {start}')
        self._separator = ", "

    def _parameter(self, tag: Tag) -> Waiting[bool]:
        key, call = tag.name, self._call
        yield from _skip_repeats(self._scanner, tag)
        if key in self._given:
            return (yield from self._value(key, lambda text: None)) == self._given[key]
        schemas = [branch["properties"][key] for branch in self._branches if key in branch["properties"]]
        kinds, *others = (types_of(schema, self._root) for schema in schemas or [None])
        waits = any(other != kinds for other in others)
        if streams := kinds == {"string"} and not waits:
            self._write(key, '"')
        value = yield from self._value(key, lambda text: call.write(escape(text)) if streams else None)
        if value is None:
            return False
        self._given[key] = value
        if streams:
            call.write('"')
        elif waits:
            self._waiting.append(key)
        else:
            self._write(key, as_json(value, kinds))
        return True

    def _value(self, key: str, write: Callable[[str], None]) -> Waiting[str | None]:
        """The line breaks next to the tags are no part of it. None if it has no certain end."""
        scanner, after_repair = self._scanner, self._repaired
        start, slip = scanner.at, (yield from scanner.spaces(" \t\r>"))
        if inline := not (yield from scanner.accept("\n")):
            scanner.at = start
        elif ">" in slip:
            return None
        start = sent = scanner.at
        opened: list[bool] = []  # the parameters that the value itself has opened, and whether each may be the call's
        quoted = 0  # and the calls
        own_key, strays = False, []
        while True:
            gap = yield from scanner.spaces("\n")
            at, letter = scanner.at, (yield from scanner.peek())
            if not letter:
                return None
            if letter == "<":
                alone = inline or bool(gap) or at == start
                ending = None if quoted else (yield from self._ending(key, own_key, alone, len(opened)))
                if ending is not None:
                    break
                scanner.at = at
                if (yield from scanner.accept("<function=")):
                    quoted += bool((yield from scanner.name(">"))) and (yield from scanner.sequence("<parameter="))
                elif quoted:
                    quoted -= yield from scanner.accept("</function>")
                elif (yield from scanner.accept("<parameter=", "<parameter>", "<parameter ")):
                    opened.append((yield from self._may_be_next(at, alone)))
                elif (yield from scanner.accept("</parameter>")):
                    if opened:
                        opened.pop()
                    elif alone:
                        strays.append(scanner.at)
                else:
                    own_key |= yield from scanner.accept(f"<{key}")
            write(scanner.text[sent : at + 1])
            scanner.at = sent = at + 1
        scanner.at, breaks = at, gap[1:]
        value = scanner.text[start:sent]
        if any(opened) or _CUT_TAG.search(value):
            return None
        if not ending and (strays or "\n<function=" in value or _ends_in_remnant(value)):
            return None
        if not (gap or inline) and value.endswith(("\n<", "\n</")):
            return None
        if "\r" in slip and value.endswith("\r"):  # it may belong to the tag's line break
            return None
        if breaks and not ending:  # a blank line may be the value's, or where the closing tag was
            if "\n" in value:
                return None
            breaks = breaks[1:]
        write(breaks)
        self._repaired |= not ending
        rests = [scanner.text[stray:sent].strip() for stray in strays[-8:]]
        if rests and (after_repair or any(map(self._begins_in_remnant, rests))):
            return None
        self._strays += filter(None, rests)
        return value + breaks

    def _may_be_next(self, start: int, alone: bool) -> Waiting[bool]:
        """Whether the tag at `start`, in a value, is set as the call's own are. Its name need not be the schema's."""
        scanner, behind = self._scanner, self._scanner.at
        yield from scanner.name(">")
        tag = _OPENING.fullmatch(scanner.text, start, scanner.at)
        ends_line = (yield from scanner.peek()) == "\n"
        scanner.at = behind
        return bool(tag and (alone or ends_line) and (tag[0].startswith("<parameter=") or tag[1] in self._declared))

    def _begins_in_remnant(self, text: str) -> bool:
        line = text.partition("\n")[0]
        return line.startswith("<p") or bool(_REMNANT.fullmatch(line)) or line.strip("<=>:") in self._declared

    def _ending(self, key: str, own_key: bool, alone: bool, depth: int) -> Waiting[bool | None]:
        """Whether the value ends here with its closing tag (True), without one (False), or not at all."""
        scanner = self._scanner
        run: list[Tag] = []
        while (tag := (yield from parse_tag(scanner, "" if own_key else key))) and (tag.closes or not tag.kind):
            run.append(tag)
            if len(run) > _MAX_TAGS:
                return None
        if tag is None:
            yield from scanner.spaces()
        last = tag is None and not (yield from scanner.peek())
        is_new = tag is not None and tag.kind == PARAMETER and self._is_new(tag.name, key)
        if not run:
            return False if alone and is_new else None
        first, kinds = run[0], {each.kind for each in run}
        proper = [each.exact and each.kind == PARAMETER for each in run]
        if any(proper[1:]) and (depth or not (proper[0] and alone)):
            return None  # the value's own last tag
        if not alone and not (first.kind and (first.whole or first.kind == PARAMETER)):
            return None
        if first.kind in (PARAMETER, ""):
            opens = tag is not None and bool(tag.name or tag.kind == TOOL_CALL) and not depth and bool(first.kind)
            return True if last or is_new or opens or kinds & {FUNCTION, TOOL_CALL} else None
        next_call = tag is not None and tag.kind != PARAMETER
        return False if last or (first.kind == FUNCTION and (TOOL_CALL in kinds or next_call)) else None

    def _is_new(self, name: str, key: str) -> bool:
        return bool(name) and name != key and name not in self._given and (name in self._declared or not self._declared)


def _ends_in_remnant(value: str) -> bool:
    """Whether its last line may be the closing tag that it lacks."""
    line = value.rpartition("\n")[2].strip()
    closing = re.fullmatch(r"</([\w-]+)>", line)
    return bool(_REMNANT.fullmatch(line) or (closing and f"<{closing[1]}" not in value))
