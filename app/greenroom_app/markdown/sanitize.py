"""What the chat shows, written again as Markdown in which any viewer finds every word, and no HTML or image."""

import re
from collections.abc import Sequence

from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

from greenroom_app.markdown.blocks import Code, MarkdownStream, Prose, Table
from greenroom_app.markdown.parser import Parser
from greenroom_app.markdown.to_html import cell_lines

MARKUP = r"[\\`*\[\]<~|$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)"
LINE_MARKER = r"(?m)^[ \t]*(\d+(?=[.)](?:\s|$))|(?=[-+>#=:]))"
LISTS = ("bullet_list", "ordered_list")


def fenced(text: str) -> str:
    """`text` as a Markdown code block that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    return f"{fence}\n{text.removesuffix(chr(10))}\n{fence}"


def plain(text: str) -> str:
    """Text that is not Markdown, such as the user's."""
    return fenced(text) if re.search("[\r\n]", text.strip()) else _paragraph(escaped(text.strip()))


def escaped(text: str) -> str:
    """As part of one line."""
    return re.sub(MARKUP, r"\\\g<0>", re.sub("[\r\n]+", " ", text))


def sanitized(reply: str) -> str:
    parsers = Parser(), Parser().disable("code")
    parts: list[str | SyntaxTreeNode] = []
    for block in MarkdownStream().blocks(reply, finished=True):
        if isinstance(block, Prose):
            parts += SyntaxTreeNode(parsers[block.in_list].parse(block.source)).children
        elif isinstance(block, Code):
            language = block.info if re.fullmatch(r"[\w+#.-]*", block.info) else ""
            parts += [plain(block.info)] * (language != block.info)
            parts.append(fenced(block.text).replace("\n", f"{language}\n", 1))
        else:
            parts.append((f"{parts.pop()}\n" if block.joined else "") + _table(block, parsers[0]))
    return _blocks(parts)


def _table(table: Table, parser: Parser) -> str:
    def cell(source: str) -> str:
        return " ".join(
            _inline(parser.parseInline(line)[0].children or (), in_cell=True) for line in cell_lines(source)
        )

    header = [] if table.joined else [map(cell, table.header), table.rules]
    rows = [f"| {' | '.join(cells)} |" for cells in (*header, *(map(cell, row) for row in table.rows))]
    return "\n".join(rows)


def _blocks(parts: Sequence[str | SyntaxTreeNode]) -> str:
    text, last, sign = "", "", "."
    for part in parts:
        kind = "" if isinstance(part, str) else part.type
        sign = ")" if kind == last == "ordered_list" and sign == "." else "."  # or the two lists would count as one
        written = part if isinstance(part, str) else _block(part, sign)
        tight = last == "paragraph" and kind in LISTS and not isinstance(part, str) and part.level
        gap = "\n" if tight and re.match(r"(-|1\.) \S", written) else "\n\n"
        text, last = text + gap * bool(text) + written, kind
    return text


def _block(node: SyntaxTreeNode, sign: str) -> str:
    if node.type in LISTS:
        items = []
        for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
            marker = "- " if node.type == "bullet_list" else f"{number}{sign} "
            items.append(marker + _blocks(item.children).replace("\n", "\n" + " " * len(marker)))
        return "\n".join(items)
    if node.type == "blockquote":
        return "> " + _blocks(node.children).replace("\n", "\n> ")
    if node.type in ("fence", "code_block"):
        return fenced(node.content)
    if node.type == "hr":
        return "***"
    text = _inline(node.children[0].to_tokens()[0].children or ())
    if node.type == "heading":
        return "#" * int(node.tag[1]) + " " + re.sub("#$", r"\\#", text.replace("\n", " "))
    return _paragraph(text).replace("\n", "  \n")


def _paragraph(text: str) -> str:
    return re.sub(LINE_MARKER, r"\1\\", "\n".join(filter(None, map(str.strip, text.split("\n")))))


def _inline(tokens: Sequence[Token], in_cell: bool = False) -> str:
    text, target = "", ""
    for token in tokens:
        if token.type == "text":
            text += escaped(token.content)
        elif token.type in ("code_inline", "formula"):
            content = token.content.replace("|", "\\|") if in_cell else token.content
            text += " " * text.endswith("`") + "\n".join(map(_code_span, filter(None, content.split("\n"))))
        elif token.type == "link_open":
            text, target = re.sub("!$", r"\\!", text) + "[", str(token.attrs["href"])
        elif token.type == "link_close":
            text += f"]({target.replace('(', '%28').replace(')', '%29')})"
        else:
            text += "\n" if token.type.endswith("break") else token.markup
    return text


def _code_span(code: str) -> str:
    ticks = "`" * (1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{ticks} {code} {ticks}" if "`" in code else f"`{code}`"
