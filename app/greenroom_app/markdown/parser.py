"""Markdown as models write it. Where a character may be either markup or content, it is content.

CommonMark would drop the stars of `4*1*6`, the underscores of `__init__.py`, the backslashes of paths and formulas,
reference definitions, link titles, and whatever is nested too deep. Here they are all text. So are HTML and images.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from unicodedata import category, east_asian_width

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis, strikethrough
from markdown_it.token import Token

PLAIN_LINE = "\ufdd0"  # a noncharacter, put before a line that must start no list, quote or heading
DEEPEST = 18  # of markdown-it's levels, of which a list takes two. It drops what lies at 20
CODE_SPAN = r"(?<!`)(?P<ticks>`+)(?!`).+?(?<!`)(?P=ticks)(?!`)"
FORMULA = (
    r"\$\$[^`]+?\$\$|\$[^$`\n]+\$(?![0-9A-Za-z])|\\\([^`]+?\\\)|\\\[[^`]+?\\\]"
    r"|\\begin\{(?P<name>[\w*]+)\}[^`]*?\\end\{(?P=name)\}"
)

BlockRule = Callable[[StateBlock, int, int, bool], bool]


def is_web_link(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


class Parser(MarkdownIt):
    """It adds one token, `formula`, and leaves no `image`. Tables are `MarkdownStream`'s."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable("strikethrough").disable(["escape", "entity", "reference"])
        self.inline.ruler.before("backticks", "formula", _formula)
        self.inline.ruler.at("emphasis", _outside_words(emphasis.tokenize, "*"))
        self.inline.ruler.at("strikethrough", _outside_words(strikethrough.tokenize, "~"))
        ends = ["paragraph", "blockquote"]  # what they may interrupt
        self.block.ruler.at("list", _shallow(rules_block.list_block), {"alt": ends})
        self.block.ruler.at("blockquote", _shallow(rules_block.blockquote), {"alt": [*ends, "list"]})
        self.core.ruler.push("written_numbers", _keep_numbers)
        self.core.ruler.push("written_signs", _keep_signs)
        self.core.ruler.push("written_stars", _keep_stars)
        self.core.ruler.push("hidden_words", _show_hidden_words)

    def validateLink(self, url: str) -> bool:
        return is_web_link(url)

    def normalizeLinkText(self, link: str) -> str:
        return link


def _formula(state: StateInline, silent: bool) -> bool:
    found = re.compile(FORMULA).match(state.src, state.pos, state.posMax)
    if not found or re.match(r"\$\d[\d.,]*\w?(\*\*|,? [A-Za-z]{2})", found[0]):  # a price
        return False
    if not silent:
        state.push("formula", "", 0).content = found[0]
    state.pos = found.end()
    return True


def _outside_words(rule: Callable[[StateInline, bool], bool], marker: str) -> Callable[[StateInline, bool], bool]:
    """Emphasis opens only before a word, and closes only after one."""

    def tokenize(state: StateInline, silent: bool) -> bool:
        start, known = state.pos, len(state.delimiters)
        if state.src[start] != marker or not rule(state, silent):
            return False
        before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 2].ljust(2)
        doubled = state.pos - start > 1
        # Chinese and Japanese have no spaces between words, and Korean none before a particle.
        opens = _is_edge(before, "([{\"'", ("Ps", "Pi"), doubled) or (doubled and before in "/:-")
        closes = _is_edge(after[0], ")]}\"',;:!?", ("Pe", "Pf"), doubled) or (doubled and after[0] in "/-")
        closes |= after[0] == "." and not after[1].isalnum()
        for delimiter in state.delimiters[known:]:
            delimiter.open &= opens and after[0] not in ("/)" if doubled else "./)")  # not `**/x` or `*.py`
            delimiter.close &= closes and before not in "(^"  # not `COUNT(*)` or `x^*`
        return True

    return tokenize


def _is_edge(letter: str, signs: str, categories: tuple[str, str], doubled: bool) -> bool:
    if letter.isspace() or letter in f"{signs}*~—…{PLAIN_LINE}" or category(letter) in categories:
        return True
    return east_asian_width(letter) in "WF" and (doubled or not letter.isalnum())


def _shallow(rule: BlockRule) -> BlockRule:
    return lambda state, start, end, silent: (silent or state.level < DEEPEST) and rule(state, start, end, silent)


def _keep_numbers(state: StateCore) -> None:
    """An item whose number is neither the next one nor a repeat starts a list of its own, as in a countdown."""
    tokens: list[Token] = []
    lists: dict[int, tuple[Token, int, int]] = {}  # by level: the opening, and the last number as written and as shown
    for token in state.tokens:
        if token.type == "list_item_open" and token.info:
            number = shown = int(token.info)
            if tokens[-1].type == "ordered_list_open":
                opening = tokens[-1]
            else:
                opening, written, last = lists[token.level]
                if number in (written, last + 1):
                    shown = last + 1
                else:
                    tokens += [Token("ordered_list_close", "ol", -1), opening.copy(attrs={"start": number})]
            lists[token.level] = opening, number, shown
        tokens.append(token)
    state.tokens[:] = tokens


def _keep_signs(state: StateCore) -> None:
    """Items marked `+` beside items marked `-` are a diff, a sum, or pros and cons."""
    items = [(at, token) for at, token in enumerate(state.tokens) if token.type == "list_item_open"]
    signs = {(item.level, item.markup) for _, item in items}
    for at, item in items:
        mixed = item.markup in ("+", "-") and {(item.level, "+"), (item.level, "-")} <= signs
        if mixed and state.tokens[at + 1].type == "paragraph_open" and (words := state.tokens[at + 2].children):
            words.insert(0, _text(f"{item.markup} "))


def _keep_stars(state: StateCore) -> None:
    """Single stars around a number, a part of an expression or a quoted pattern are operators and wildcards."""
    for token in state.tokens:
        children, opened = token.children or [], []
        for at, child in enumerate(children):
            if child.type == "em_open":
                opened.append(at)
            elif child.type == "em_close":
                start = opened.pop()
                inner = children[start + 1 : at]
                text = "".join(each.content for each in inner if each.type == "text")
                quoted = start and children[start - 1].content.endswith(("'", '"')) and " " not in text
                is_code = re.search(r"\A[\W\d]+\Z| [-+/=]=? [\w(]{1,4}\Z", text) or text.count("(") > text.count(")")
                if all(each.type == "text" for each in inner) and (quoted or is_code):
                    children[start], children[at] = _text("*"), _text("*")


def _show_hidden_words(state: StateCore) -> None:
    for before, token in pairwise(state.tokens):
        if (before.type, token.type) == ("paragraph_close", "paragraph_open"):  # items too deep to be a list
            token.hidden = False
    for token in state.tokens:
        token.content = token.content.replace(PLAIN_LINE, "")
        if token.type == "fence" and token.info.strip():
            token.content, token.info = f"{token.info.strip()}\n{token.content}", ""
        shown: list[Token] = []
        link = Token("link_open", "a", 1)
        for child in token.children or ():
            if child.type == "image":
                child = _text(f"[image: {child.content}] ({child.attrs['src']}){_title(child)}")
            child.content = child.content.replace(PLAIN_LINE, "")
            link = child if child.type == "link_open" else link
            if child.nesting and child.tag == "a" and not link.attrs["href"]:  # a call, such as `handlers[0]()`
                child = _text("[" if child is link else "]()")
            if child.type == "link_close" and shown[-1] is link:
                shown.append(_text(str(link.attrs["href"])))
            shown += [child, _text(_title(link))] if child.type == "link_close" else [child]
        token.children = shown if token.children else token.children


def _title(link: Token) -> str:
    return f" ({title})" if (title := link.attrs.pop("title", "")) else ""


def _text(content: str) -> Token:
    return Token("text", "", 0, content=content)
