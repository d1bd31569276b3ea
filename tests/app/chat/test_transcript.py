"""How messages are drawn."""

import random

import pytest
from PySide6.QtCore import QEvent, QObject, Qt, QUrl
from PySide6.QtGui import QDesktopServices, QFont, QGuiApplication
from PySide6.QtWidgets import QAbstractButton, QTextBrowser

from greenroom_app.markdown.highlight import RELEX_CHARS
from greenroom_app.markdown.to_html import Renderer
from greenroom_app.state.chat.conversation import Conversation, Ending, Exchange
from greenroom_app.views.chat.code_view import CodeView
from greenroom_app.views.chat.markdown_view import GROUP
from greenroom_app.views.chat.text_views import ProseView
from greenroom_app.views.chat.transcript import PAGE, Transcript
from greenroom_app.views.common.theme import DARK, LIGHT
from tests.support.replies import long_reply, medley
from tests.support.window_driver import visible_text


@pytest.fixture
def show(qtbot, theme):
    alive = []

    def transcript_of(prompt, reply, ending=Ending.COMPLETE, count=1, **fields):
        transcript, chat = Transcript(), Conversation()
        qtbot.addWidget(transcript)
        alive.append(transcript)
        transcript.resize(700, 400)
        for _ in range(count):
            chat.add(Exchange(prompt, "<i>model</i>", reply, ending, parent=chat.leaf, **fields))
        transcript.show_conversation(chat, can_send=True)
        transcript.show()
        qtbot.waitUntil(lambda: not transcript.drawing, timeout=60_000)
        return transcript

    return transcript_of


def write(transcript, text, ending=None):
    view = transcript.views[-1]
    view.exchange.reply += text
    view.exchange.ending = ending
    view.refresh()
    while transcript.step():
        pass


def coloured(code):
    """Every coloured run of characters. Qt counts them in UTF-16."""
    found, block = [], code.text.document().begin()
    while block.isValid():
        units = block.text().encode("utf-16-le")
        for run in block.layout().formats():
            text = units[2 * run.start : 2 * (run.start + run.length)].decode("utf-16-le")
            found.append((text, run.format.foreground().color().name()))
        block = block.next()
    return found


def runs(transcript):
    """The text and the format of every run of characters."""
    for text in transcript.findChildren(QTextBrowser):
        block = text.document().begin()
        while block.isValid():
            for run in block.textFormats():
                yield block.text()[run.start : run.start + run.length], type(run.format)(run.format)
            block = block.next()


def test_a_reply_is_markdown(show):
    transcript = show("Hi", "Some **bold** and a [link](https://example.org/a).\n\n```c\nint *a, *b;\n```")
    assert [text for text, style in runs(transcript) if style.fontWeight() > QFont.Weight.Normal] == ["bold"]
    assert [style.anchorHref() for _, style in runs(transcript) if style.isAnchor()] == ["https://example.org/a"]
    transcript.findChild(CodeView).findChild(QAbstractButton).click()
    assert QGuiApplication.clipboard().text() == "int *a, *b;"


@pytest.mark.parametrize(
    ("markup", "shown"),
    [
        ("<b>bold</b> <script>x()</script>", None),
        ('<img src="{picture}">', None),
        ('<a href="{picture}">open</a>', None),
        ("[open]({picture})", None),
        ("[open](FILE:///picture.png) [open](picture.png) [open](//pc/share) [open](javascript:x)", None),
        ("<{picture}>", None),
        ("![a picture]({picture})", None),
        ("![a <b>picture</b>](https://example.org/picture.png)", "[image: a <b>picture</b>]"),
        ("```<b>c</b>\n<b>code</b>\n```", "<b>code</b>"),
    ],
)
@pytest.mark.parametrize("place", ["{}", "| |\n|-|\n| {} |", "reasoning"])
def test_markup_stays_inert(show, tmp_path, markup, shown, place):
    markup = markup.format(picture=(tmp_path / "picture.png").as_uri())
    if place == "reasoning":
        transcript = show("Hi", "", reasoning=markup)
        transcript.views[0].fold.click()
        write(transcript, "")
    else:
        transcript = show("Hi", place.format(markup))
    assert (shown or markup) in visible_text(transcript)
    for _, style in runs(transcript):
        assert not style.isAnchor() and not style.isImageFormat() and style.fontWeight() == QFont.Weight.Normal


def test_only_web_links_open(show, monkeypatch):
    opened = []
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: opened.append(url.toString()))
    transcript = show("Hi", "Text")
    for url in ("file:///picture.png", "https://example.org"):
        transcript.findChild(ProseView).anchorClicked.emit(QUrl(url))
    assert opened == ["https://example.org"]


def test_the_users_text_stays_text(show):
    command_line = "# not a heading\n**stars** <b>tags</b> &amp;  [link](https://example.org)"
    transcript = show(command_line, "Fine")
    assert command_line in visible_text(transcript)
    assert transcript.views[0].summary.textFormat() == Qt.TextFormat.PlainText


def test_links_follow_the_theme(show, theme):
    transcript = show("Hi", "[link](https://example.org)")
    for scheme, colours in ((Qt.ColorScheme.Dark, DARK), (Qt.ColorScheme.Light, LIGHT)):
        theme.apply(scheme)
        links = [style.foreground().color().name() for _, style in runs(transcript) if style.isAnchor()]
        assert links == [colours.accent]


def test_the_view_follows_a_reply_unless_the_reader_has_scrolled_up(show, qtbot):
    transcript = show("Hi", "Line\n\n" * 100, None)
    qtbot.waitUntil(lambda: transcript.verticalScrollBar().maximum() > 0)
    bar, exchange = transcript.verticalScrollBar(), transcript.views[0].exchange

    def grow():
        height = bar.maximum()
        exchange.reply += "Line\n\n" * 100
        transcript.reply_grew()
        qtbot.waitUntil(lambda: bar.maximum() > height + 1000 and not transcript.drawing)

    grow()
    assert bar.value() == bar.maximum()
    bar.setValue(50)
    grow()
    assert bar.value() == 50
    transcript.latest.click()
    assert bar.value() == bar.maximum()


def test_a_table_has_its_cells_and_their_alignment(show):
    transcript = show("Hi", "Look:\n| a | b |\n|---|--:|\n| x \\| y | 1<br>2 |\n| short |")
    (table,) = transcript.views[0].reply.views[1].document().rootFrame().childFrames()
    cells = [table.cellAt(row, column).firstCursorPosition().block() for row in range(3) for column in range(2)]
    assert [cell.text() for cell in cells] == ["a", "b", "x | y", "1\u20282", "short", ""]
    assert cells[3].blockFormat().alignment() & Qt.AlignmentFlag.AlignRight


def test_code_is_coloured_in_both_themes(show, qtbot, theme):
    code = show("Hi", "1. Run:\n   ```Python\n   x = '😀' if y else 12\n   ```").findChild(CodeView)
    qtbot.waitUntil(lambda: bool(coloured(code)))
    light = dict(coloured(code))
    assert list(light) == ["'", "😀", "if", "else", "12"]
    assert light["if"] == light["else"] != light["12"]
    theme.apply(Qt.ColorScheme.Dark)
    qtbot.waitUntil(lambda: dict(coloured(code))["if"] != light["if"])
    theme.apply(Qt.ColorScheme.Light)


def test_streamed_code_ends_in_the_colours_of_a_whole_pass(show, qtbot):
    text = "```html\n<script>\n" + "const a = 1;\n" * 300 + "</script>\n```"
    whole = show("Hi", text).findChild(CodeView)
    transcript = show("Hi", text[:30], None)
    code = transcript.findChild(CodeView)
    qtbot.waitUntil(lambda: bool(code.highlighter and whole.highlighter and not whole.pending))
    for at in range(30, len(text) - 3, 200):
        write(transcript, text[at : min(at + 200, len(text) - 3)])
    for tick in "```":
        write(transcript, tick)
    assert coloured(code) == coloured(whole)
    assert [text for text, _ in coloured(code)].count("const") == 300


@pytest.mark.parametrize("seed", range(4))
def test_a_streamed_reply_looks_like_a_whole_one(show, seed):
    rng, text = random.Random(seed), medley(seed, 20)
    transcript, at = show("Hi", "", None), 0
    while at < len(text):
        write(transcript, text[at : (at := at + rng.choice((1, 1, 2, 5, 40)))])
    write(transcript, "", Ending.COMPLETE)
    assert visible_text(transcript.views[0].reply) == visible_text(show("Hi", text).views[0].reply)


@pytest.mark.parametrize("shape", ["prose", "table", "list", "one-line"])
def test_more_of_a_long_reply_draws_only_its_end(show, monkeypatch, shape):
    text = long_reply(shape, 30_000)
    transcript, drawn, html = show("Hi", text[:-400], None), [], Renderer.html
    monkeypatch.setattr(Renderer, "html", lambda *arguments: drawn.append(html(*arguments)) or drawn[-1])
    for at in range(len(text) - 400, len(text), 50):
        drawn.clear()
        write(transcript, text[at : at + 50])
        assert 1 <= len(drawn) <= 2
        assert max(map(len, drawn)) < 8000


@pytest.mark.parametrize("shape", ["code", "minified"])
def test_more_of_a_long_code_block_lexes_only_its_end(show, qtbot, shape):
    text = long_reply(shape, 30_000)
    transcript = show("Hi", text[:-400], None)
    code, changes = transcript.findChild(CodeView), []
    qtbot.waitUntil(lambda: bool(code.highlighter and not code.pending), timeout=60_000)
    code.text.document().contentsChange.connect(lambda _, removed, added: changes.append(added))
    for at in range(len(text) - 400, len(text), 50):
        before = code.highlighter.lexed_chars
        write(transcript, text[at : at + 50])
        assert 50 <= code.highlighter.lexed_chars - before < 2 * RELEX_CHARS
    assert 0 < max(changes) < 2 * RELEX_CHARS
    code.findChild(QAbstractButton).click()
    assert QGuiApplication.clipboard().text() == text.partition("\n")[2].removesuffix("\n")


def test_reasoning_is_folded_and_is_drawn_only_when_unfolded(show):
    transcript = show("Hi", "Four", reasoning="Two and two", reasoning_seconds=75)
    (view,) = transcript.views
    assert "Thought for 1 min 15 s" in view.fold.text()
    assert view.reasoning.views == []
    view.fold.click()
    write(transcript, "", Ending.COMPLETE)
    assert "Two and two" in visible_text(transcript)
    view.fold.click()
    assert "Two and two" not in visible_text(transcript)


def test_a_long_chat_opens_on_its_end(show, qtbot):
    transcript = show("Hi", "Hello", count=PAGE + 5)
    assert len(transcript.views) == PAGE
    assert "5 more" in transcript.earlier.text()
    transcript.earlier.click()
    qtbot.waitUntil(lambda: len(transcript.views) == PAGE + 5)
    assert transcript.views[0].exchange.parent is None
    assert not transcript.earlier.isVisible()


def test_the_work_of_laying_out_code_blocks_grows_linearly(show, qapp):
    class Counter(QObject):
        moves = 0

        def eventFilter(self, watched, event):
            self.moves += event.type() in (QEvent.Type.Move, QEvent.Type.Resize)
            return False

    transcript, counter, costs = show("Hi", "", None), Counter(), []
    qapp.installEventFilter(counter)
    for _ in range(3):
        before = counter.moves
        for _ in range(20):
            write(transcript, "Then:\n\n```\nx = 1\n```\n\n")
            qapp.processEvents()
        costs.append(counter.moves - before)
    qapp.removeEventFilter(counter)
    assert costs[2] < 1.3 * costs[0]
    assert max(view.parentWidget().layout().count() for view in transcript.views[0].reply.views) <= 2 * GROUP
