"""Turns generated tokens into a reply's reasoning, text and tool calls, for the terminal and the server alike."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, Self

from greenroom.chat.line_limits import LineLimits
from greenroom.chat.parser import Parser, Piece, TagParser
from greenroom.chat.stop_strings import StopStringFilter
from greenroom.chat.tokenizer import Tokenizer
from greenroom.chat.tool_calls import Kind
from greenroom.generation.sampling import Odds

Finish = Literal["stop", "length", "tool_calls"]


class Logprob(NamedTuple):
    token_bytes: bytes
    logprob: float
    top: Sequence["Logprob"] = ()


class Delta(NamedTuple):
    kind: Kind
    text: str
    logprobs: Sequence[Logprob] = ()  # of the tokens that made a piece of the answer


class Reply:
    """Stop strings are looked for in the answer only: neither reasoning nor a call's arguments end a reply."""

    def __init__(
        self,
        parser: Parser,
        tokenizer: Tokenizer,
        stop_tokens: Collection[int],
        stop_strings: Sequence[str] = (),
        single_call: bool = False,
        line_limits: LineLimits | None = None,
    ) -> None:
        self.stop_tokens = stop_tokens
        self.finish: Finish | None = None  # once it is set, no more tokens are wanted
        self.token_ids: list[int] = []  # a stop token is the last of them, and has no text
        self.reasoning_tokens = 0
        self._parser = parser
        self._tokenizer = tokenizer
        self._marks = {tokenizer.special(text): mark for text, mark in parser.marks.items()}
        self._stop_filter = StopStringFilter(stop_strings)
        self._line_limits = line_limits or LineLimits()
        self._single_call = single_call
        self._called = False
        self._logprobs: list[Logprob] = []  # of tokens whose text is still held back

    @classmethod
    def unparsed(
        cls,
        tokenizer: Tokenizer,
        stop_strings: Sequence[str] = (),
        stop_tokens: Collection[int] | None = None,
        line_limits: LineLimits | None = None,
    ) -> Self:
        """All of it is text, with any tags of reasoning or calls left in. `stop_tokens` replace the model's."""
        stop_tokens = tokenizer.stop_tokens if stop_tokens is None else stop_tokens
        return cls(TagParser(), tokenizer, stop_tokens, stop_strings, line_limits=line_limits)

    @property
    def stop_string(self) -> str | None:
        return self._stop_filter.stopped_by

    def stream(self, tokens: Iterable[int]) -> Iterator[Delta]:
        """`add` and `end`, for a caller that may block until each token comes."""
        for token in tokens:
            yield from self.add(token)
            if self.finish:
                return
        yield from self.end(cut=True)

    def add(self, token: int, odds: Odds | None = None) -> list[Delta]:
        self.token_ids.append(token)
        if token in self.stop_tokens:
            return self.end(cut=False)
        raw = self._tokenizer.token_bytes
        pieces = self._parser.feed(self._marks.get(token) or raw(token))
        self.reasoning_tokens += self._parser.kind == "reasoning"
        if self._parser.kind != "text":
            self._logprobs.clear()
        elif odds and (pieces or token not in self._marks):
            self._logprobs.append(Logprob(raw(token), odds.logprob, [Logprob(raw(id), p) for id, p in odds.top]))
        deltas = self._deltas(pieces)
        if self._parser.broken:
            self.finish = self.finish or "length"
        return deltas

    def end(self, cut: bool) -> list[Delta]:
        deltas = self._deltas(self._parser.end(cut))
        if self.finish is None:
            deltas += self._text("", final=True)
        cut |= self._parser.broken  # so that no client runs what there is of the call
        self.finish = self.finish or ("length" if cut else "tool_calls" if self._called else "stop")
        return deltas

    def _deltas(self, pieces: list[Piece]) -> list[Delta]:
        deltas = []
        for kind, text in pieces:
            if self.finish:
                break
            if kind == "text":
                deltas += self._text(text)
                continue
            if kind in ("call", "reasoning"):
                deltas += self._text("", final=True)
            deltas.append(Delta(kind, text))
            self._called |= kind == "call"
            if kind == "call_end" and self._single_call:
                self.finish = "tool_calls"
        return deltas

    def _text(self, text: str, final: bool = False) -> list[Delta]:
        text = self._line_limits.feed(self._stop_filter.feed(text, final))
        if self._line_limits.reached:
            self.finish = "length"
        elif self.stop_string:
            self.finish = "stop"
        if not text and not (final and self._logprobs):
            return []
        logprobs, self._logprobs = self._logprobs, []
        return [Delta("text", text, logprobs)]
