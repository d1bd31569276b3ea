"""One reply as text: what the terminal shows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from greenroom.chat.stream import TextStream
from greenroom.chat.tokenizer import Tokenizer
from greenroom.generation.decode import Token


class Reply:
    """Iterate once for the pieces of text. The attributes follow along."""

    def __init__(
        self,
        tokens: Iterable[Token],
        tokenizer: Tokenizer,
        on_token: Callable[[Token], None] | None = None,
    ) -> None:
        self.token_ids: list[int] = []  # a stop token is the last of them, and has no text
        self.finish_reason: Literal["stop", "length"] = "length"
        self._tokens = tokens
        self._tokenizer = tokenizer
        self._stream = TextStream()
        self._on_token = on_token

    def __iter__(self) -> Iterator[str]:
        stop_tokens = self._tokenizer.stop_tokens
        for token in self._tokens:
            self.token_ids.append(token.id)
            if self._on_token:
                self._on_token(token)
            if token.id in stop_tokens:
                self.finish_reason = "stop"
                break
            if piece := self._stream.feed(self._tokenizer.token_bytes(token.id)):
                yield piece
        if piece := self._stream.feed(b"", final=True):
            yield piece
