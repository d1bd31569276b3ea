"""Blocks as HTML that is safe to show."""

import re
from functools import lru_cache
from html import escape

from greenroom_app.markdown.blocks import Cells, Prose, Table
from greenroom_app.markdown.parser import Parser

CELLS_REMEMBERED = 512


def cell_lines(source: str) -> list[str]:
    """`<br>` is the only way to break a cell's line, and models use it."""
    return [source] if "`" in source else re.split(r"<br ?/?>", source)


class _InertMarkdown(Parser):
    def __init__(self) -> None:
        super().__init__()
        self.add_render_rule("formula", lambda _, tokens, at, *rest: escape(tokens[at].content).replace("\n", "<br>"))


class Renderer:
    def __init__(self) -> None:
        self._plain = _InertMarkdown()
        self._in_list = _InertMarkdown().disable("code")
        self._inline = lru_cache(CELLS_REMEMBERED)(self._plain.renderInline)

    def html(self, block: Prose | Table) -> str:
        if isinstance(block, Prose):
            html: str = (self._in_list if block.in_list else self._plain).render(block.source).rstrip()
            return f'<div class="item">{html}</div>' if block.indented else html
        rows = [self._row("td", cells, block) for cells in block.rows]
        header = "" if block.joined else self._row("th", block.header, block)
        return f'<table width="100%" cellspacing="0">{header}{"".join(rows)}</table>'

    def _cell(self, source: str) -> str:
        return "<br>".join(map(self._inline, cell_lines(source)))

    def _row(self, tag: str, cells: Cells, table: Table) -> str:
        parts = []
        for at, (cell, rule) in enumerate(zip(cells, table.rules, strict=True)):
            side = ("center" if rule.startswith(":") else "right") if rule.endswith(":") else "left"
            width = f' width="{table.shares[at]}%"' if table.shares else ""
            parts.append(f'<{tag} align="{side}"{width}>{self._cell(cell)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"
