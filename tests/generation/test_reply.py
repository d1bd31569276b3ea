from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.generation.reply import Reply

LETTERS = "ab é語🙂"


class Chunks(list):
    """A tokenizer whose tokens are these bytes."""

    stop_tokens = ()
    token_bytes = list.__getitem__


def streamed(chunks, stops=()):
    reply = Reply.unparsed(Chunks(chunks), stops)
    return [delta.text for delta in reply.stream(range(len(chunks)))], reply.finish


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text(LETTERS, max_size=20), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3), st.data())
def test_the_text_does_not_depend_on_where_tokens_end(text, stops, data):
    raw = text.encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)), max_size=12)))
    pieces, finish = streamed([raw[start:stop] for start, stop in pairwise([0, *cuts, len(raw)])], stops)

    ended = (text[: end - len(stop)] for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True)
             if text[:end].endswith(stop))  # fmt: skip
    assert "".join(pieces) == next(ended, text)
    assert finish == ("stop" if any(stop in text for stop in stops) else "length")


def test_text_is_held_no_longer_than_needed():
    assert streamed([b"a E", b"N", b"x\xc3", b"\xa9"], ["END"])[0] == ["a ", "ENx", "é"]


def test_a_reply_cut_inside_a_character_says_so():
    assert "".join(streamed(["a語".encode()[:-1]])[0]) == "a\N{REPLACEMENT CHARACTER}"
