"""A growing Markdown reply, cut into blocks of bounded cost.

Each line is read once. Only the last block can still change, and prose and tables are cut to a size, so an update
costs as much at the end of a long reply as at its start. Fences are lifted out of lists, to be drawn as code.
"""

import re
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise

from greenroom_app.markdown.parser import CODE_SPAN, FORMULA, PLAIN_LINE

PROSE_CHARS = 1200  # prose is cut at the first boundary past this length, and at any line past twice this length
LINE_CHARS = 1500  # a longer line is read in pieces
SPAN_CHARS = 300  # code or a formula of up to this length stays in one piece
TABLE_ROWS = 16
INFO_CHARS = 40  # more than this after an opening fence is the code's first line

OPENING_FENCE = r"([ \t]*)((?:[-*+]|\d{1,9}[.)]) +)?(`{3,}(?=[^`]*$)|~{3,})(.*)"
LIST_ITEM = r"(?:[-*+]|\d{1,9}[.)])\s"
RULE_CELL = r":?-+:?"
FORMULA_ENDS = {r"^\s*(?:(?:[-*+]|\d+[.)]) +)?\$\$": "$$", r"\\\[": "\\]", r"\\begin\{": "\\end{"}  # by its opening
SIGNS = r"\s*(?:(?:[-+*#]|[-=]{2}|=|\d+[.)])$|>(?:=|>>|\d))"  # lines that begin with a sign or number, not with markup
SCHEDULE = r"\s*\*(?: +[*\d][*\d/,-]*){4}"  # a line of a crontab
SUM = r"\s*(?![-+*]\s|\d+[.)]\s)[-+*/=^%×÷$().,\s]*\d[-+*/=^%×÷$().,\s\d]*"  # noqa: RUF001

Cells = tuple[str, ...]


@dataclass(frozen=True)
class Prose:
    source: str
    in_list: bool = False  # it goes on with a list, so indented lines are not code
    joined: bool = False  # it goes on with the block above

    @property
    def indented(self) -> bool:
        """It is the rest of a list's item."""
        return self.in_list and self.source.lstrip("\n").startswith((" ", "\t"))


@dataclass(frozen=True)
class Code:
    text: str
    info: str  # what follows the opening fence
    closed: bool = True

    @property
    def language(self) -> str:
        return self.info.partition(" ")[0]


@dataclass(frozen=True)
class Table:
    header: Cells
    rules: Cells  # the cells of the line under the header, which give the alignments
    rows: tuple[Cells, ...] = ()
    shares: tuple[float, ...] = ()  # the columns' widths in percent, if the table spans blocks
    joined: bool = False  # it goes on with the block above, so the header is not drawn


Block = Prose | Code | Table


class MarkdownStream:
    def __init__(self) -> None:
        self._reader = _Reader()
        self.read_chars = 0

    def blocks(self, text: str, finished: bool = False) -> list[Block]:
        """The blocks of `text`, which must extend the text of the previous call."""
        while stop := _line_end(text, self.read_chars):
            self._reader.read(text[self.read_chars : stop])
            self.read_chars = stop
        guess = copy(self._reader)
        guess.blocks = list(guess.blocks)
        if rest := text[self.read_chars :]:
            guess.read(rest)
        guess.close(finished)
        return guess.blocks


def _line_end(text: str, start: int) -> int:
    """Where the line at `start`, or its next piece, ends; 0 if that is not known yet."""
    limit = start + LINE_CHARS
    if len(text) <= limit:
        return text.find("\n", start) + 1
    if stop := text.find("\n", start, limit) + 1:
        return stop
    masked = re.sub(f"{CODE_SPAN}|{FORMULA}", lambda span: "x" * len(span[0]), text[start:limit])
    return start + (masked.rfind(" ", 0, LINE_CHARS - SPAN_CHARS) + 1 or LINE_CHARS)


class _Reader:
    """Every field but `blocks` is immutable, so a shallow copy can try an unfinished line."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._open: Block = Prose("")
        self._fence = ""
        self._indent = 0  # of the open fence
        self._mid_line = False
        self._formula_end = ""  # what closes the formula that is open
        self._in_sum = False  # the last line held only numbers and operators

    def read(self, piece: str) -> None:
        piece = re.sub("\r+(?=\n|$)", "", piece).replace("\r", " ").replace(PLAIN_LINE, "\ufffd")
        line = None if self._mid_line else piece.rstrip()  # the rest of a long line starts nothing
        self._mid_line = not piece.endswith("\n")
        if isinstance(self._open, Code):
            self._read_code(self._open, piece, line)
        elif line and (fence := re.match(OPENING_FENCE, line)):
            self._open_fence(*fence.groups(""))
        elif isinstance(self._open, Table) and line and "|" in line:
            self._read_row(self._open, _cells(line, len(self._open.header)))
        else:
            prose = self._open if isinstance(self._open, Prose) else self._start(Prose(""))
            if line is not None and self._is_arithmetic(line):
                self._read_prose(prose, PLAIN_LINE + piece, None)
            elif not (line and self._open_table(prose, line)):
                self._read_prose(prose, piece, line)

    def close(self, finished: bool = True) -> None:
        block = self._open
        if isinstance(block, Code):
            self.blocks.append(Code(block.text.removesuffix("\n"), block.info, finished))
        elif isinstance(block, Table) or block.source.strip():
            self.blocks.append(block)

    def _start(self, prose: Prose) -> Prose:
        self.close()
        self._open = prose
        return prose

    def _open_fence(self, indent: str, marker: str, fence: str, label: str) -> None:
        self.close()
        if marker[:1].isdigit():
            self.blocks.append(Prose(PLAIN_LINE + marker))
        info = label.strip()
        self._open = Code("", info) if len(info) <= INFO_CHARS else Code(info + ("\n", " ")[self._mid_line], "")
        self._fence, self._indent, self._formula_end = fence, len(indent + marker), ""

    def _read_code(self, code: Code, piece: str, line: str | None) -> None:
        bare = piece if line is None else piece.lstrip(" \t")
        indent = len(piece) - len(bare)
        if (
            line
            and bare.startswith(self._fence)
            and not bare.rstrip().strip(self._fence[0])
            and indent < self._indent + 4
        ):
            self._start(Prose("", in_list=self._indent > 0))
        else:
            self._open = Code(code.text + piece[min(indent, self._indent) :], code.info)

    def _is_arithmetic(self, line: str) -> bool:
        """Whether `line` goes on with a formula or a sum, where a leading `-`, `+`, `*`, `=` or `>` is no markup."""
        in_formula = bool(line and self._formula_end)
        in_sum = self._in_sum and bool(re.fullmatch(rf"{SUM}|\s*[-=_]+", re.sub(r"^\s*[-+*]\s+", "", line)))
        self._in_sum = in_sum or bool(re.fullmatch(SUM, line))
        if not line or (in_formula and self._formula_end in line):
            self._formula_end = ""
        elif not in_formula:
            rest = re.sub(f"{CODE_SPAN}|{FORMULA}", "x", line)
            self._formula_end = next((end for start, end in FORMULA_ENDS.items() if re.search(start, rest)), "")
        return in_formula or in_sum or bool(re.match(f"{SIGNS}|{SCHEDULE}", line))

    def _open_table(self, prose: Prose, line: str) -> bool:
        if "|" not in line or not all(re.fullmatch(RULE_CELL, cell) for cell in _cells(line)):
            return False
        before, _, heading = prose.source.removesuffix("\n").rpartition("\n")
        header, rules = _cells(heading, len(_cells(line))), _cells(line)
        if "|" not in heading or len(header) != len(rules):
            return False
        self._open = replace(prose, source=before)
        self.close()
        self._open = Table(header, rules)
        return True

    def _read_row(self, table: Table, cells: Cells) -> None:
        if len(table.rows) == TABLE_ROWS:
            table = replace(table, shares=table.shares or _shares(table))
            self.blocks.append(table)
            table = replace(table, rows=(), joined=True)
        self._open = replace(table, rows=(*table.rows, (*cells, *[""] * (len(table.header) - len(cells)))))

    def _read_prose(self, prose: Prose, piece: str, line: str | None) -> None:
        source, after_gap = prose.source, prose.source.endswith("\n\n")
        is_item = bool(line and re.match(LIST_ITEM, line))
        is_boundary = is_item or bool(after_gap and line and not line[0].isspace())
        # An item that is numbered 1 may be counting on the list to number it.
        is_due = len(source) > PROSE_CHARS and not piece.startswith(("1.", "1)"))
        if is_boundary and (is_due or prose.indented):
            prose = self._start(Prose("", joined=not after_gap and bool(source.strip())))
        elif len(source) > 2 * PROSE_CHARS and line != "":
            prose = self._start(Prose("", in_list=True, joined=not after_gap))
        if line is None and not prose.source:
            piece = PLAIN_LINE + piece
        if line != "" or not prose.source.endswith("\n\n"):  # a run of blank lines is as good as one
            self._open = replace(prose, source=prose.source + ("\n" if line == "" else piece))


def _cells(line: str, columns: int = 0) -> Cells:
    """A bar in code or in a formula divides no cells, unless the row needs it to. The last column takes any surplus."""
    inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
    history = [
        [found.start() for found in re.finditer(rf"{spans}\\\||\|", inner) if found[0] == "|"]
        for spans in (f"{CODE_SPAN}|{FORMULA}|", f"{CODE_SPAN}|", "")
    ]
    history.append([at for at in history[0] if inner[at - 1 : at + 2] == " | "])  # `a || b` or `|x|` in a cell
    bars = next((bars for bars in history if len(bars) == columns - 1), history[1])[: columns - 1 if columns else None]
    cells = (inner[start + 1 : stop].strip() for start, stop in pairwise([-1, *bars, len(inner)]))
    return tuple(re.sub(rf"({FORMULA})|\\\|", lambda found: found[1] or "|", cell) for cell in cells)


def _shares(table: Table) -> tuple[float, ...]:
    """Widths that the later blocks of a table keep to, so that their columns line up."""
    lengths = [min(max(map(len, column)), 40) + 8 for column in zip(table.header, *table.rows, strict=True)]
    return tuple(round(100 * length / sum(lengths), 1) for length in lengths)
