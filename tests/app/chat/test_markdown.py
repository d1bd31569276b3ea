"""Cutting a reply into blocks, against markdown-it's reading of the whole."""

import random
import re

import pytest
from markdown_it import MarkdownIt

from greenroom_app.markdown.blocks import Code, MarkdownStream, Table
from greenroom_app.markdown.to_html import Renderer
from tests.support.replies import SHAPES, long_reply, medley


def blocks_of(text):
    return MarkdownStream().blocks(text, finished=True)


def words(html):
    return re.sub("<[^>]*>", " ", html).split()


@pytest.mark.parametrize("seed", range(12))
def test_a_streamed_reply_ends_like_a_whole_one(seed):
    rng, text = random.Random(seed), medley(seed, 40)
    stream, length = MarkdownStream(), 0
    while length < len(text):
        length += rng.randint(1, 30)
        stream.blocks(text[:length])
    assert stream.blocks(text, finished=True) == blocks_of(text)


@pytest.mark.parametrize("shape", ["prose", "table", "list", "one-line"])
def test_cutting_loses_no_word(shape):
    text, renderer = long_reply(shape, 12_000), Renderer()
    blocks = blocks_of(text)
    assert len(blocks) > 3
    assert words("".join(map(renderer.html, blocks))) == words(MarkdownIt().enable("table").render(text))


@pytest.mark.parametrize(
    "text",
    [
        "````md\n```py\nx\n```\n````",
        "~~~\n```\n~~~",
        "```py\n    ```\n\n\nx\n```   \n",
        "1. Do:\n   ```sh\n   if a; then\n     b\n   fi\n   ```\n2. Next",
        "- ```c\n  int a;\n  ```\n- two",
        "- a\n    - b\n      ```\n      deep\n      ```",
        "```not a fence``` here\n```\nbut this\n```",
        "```\r\nWindows\r\n```\r\n",
        "```js\n" + "a = 1; " * 900 + "\n```",
    ],
)
def test_fences_are_found_as_commonmark_finds_them(text):
    fences = [token for token in MarkdownIt().parse(text) if token.type == "fence"]
    expected = [Code(token.content.removesuffix("\n"), token.info) for token in fences]
    assert [block for block in blocks_of(text) if isinstance(block, Code)] == expected != []


def test_a_list_keeps_its_numbers_around_code():
    blocks = blocks_of("1. One\n    ```\n    x\n    ```\n    Then this.\n2. Two")
    assert "<p>Then this.</p>" in Renderer().html(blocks[2])
    assert '<ol start="2">' in Renderer().html(blocks[3])


def test_an_unfinished_fence_is_code_already():
    assert MarkdownStream().blocks("```sh\nls -") == [Code("ls -", "sh", closed=False)]


def test_the_blocks_of_a_long_table_share_their_widths():
    first, *rest = blocks = blocks_of(long_reply("table", 3000))
    assert all(isinstance(block, Table) and block.shares == first.shares != () for block in blocks)
    assert [block.joined for block in blocks] == [False] + [True] * len(rest)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_line_is_read_once(shape):
    text, stream = long_reply(shape, 20_000), MarkdownStream()
    before, after = stream.blocks(text), stream.blocks(text + "More")
    assert len(text) - stream.read_chars <= 1500
    assert sum(old is not new for old, new in zip(before, after, strict=False)) <= 2
