"""Writes a reply as a stream of events or as one JSON response. In every API it is a run of blocks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from aiohttp import web

from greenroom.generation.reply import Delta, Logprob
from greenroom.server.errors import ApiError, api_error
from greenroom.server.streams import send_pieces
from greenroom.server.validation import Json
from greenroom.server.worker import Finished

KEEP_ALIVE_SECONDS = 5.0

Updates = AsyncIterator[Sequence[Delta | Finished]]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # of a call
    key: str = field(default_factory=lambda: new_id(""))  # for the API's ids
    pieces: list[str] = field(default_factory=list)  # of a call: its arguments
    logprobs: list[Logprob] = field(default_factory=list)
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Writer(ABC):
    """For one request. A subclass formats the events, and the unstreamed response, in its API's way."""

    content_type: ClassVar[str] = "text/event-stream"
    separators: ClassVar[tuple[str, str] | None] = None  # of JSON
    names_events: ClassVar[bool] = False  # by their `type`
    terminator: ClassVar[bytes] = b""

    def __init__(self, model: str) -> None:
        self.model = model
        self.created = int(time.time())
        self.blocks: list[Block] = []
        self._open: Block | None = None

    def begin(self) -> Iterable[Json]:
        return ()

    def keep_alive(self) -> Iterable[Json]:
        """Without an event for it, a comment is sent."""
        return ()

    def block_start(self, block: Block) -> Iterable[Json]:
        return ()

    @abstractmethod
    def block_delta(self, block: Block, delta: Delta) -> Iterable[Json]: ...

    def block_stop(self, block: Block) -> Iterable[Json]:
        return ()

    @abstractmethod
    def end(self, finished: Finished) -> Iterable[Json]: ...

    @abstractmethod
    def failed(self, error: ApiError) -> Iterable[Json]: ...

    @abstractmethod
    def response(self, finished: Finished) -> Json | list[Json]: ...

    def frame(self, event: Json) -> str:
        """A server-sent event."""
        name = f"event: {event['type']}\n" if self.names_events else ""
        return f"{name}data: {json.dumps(event, separators=self.separators)}\n\n"

    def events(self, update: Iterable[Delta | Finished]) -> Iterator[Json]:
        for item in update:
            if isinstance(item, Finished):
                yield from self._close(cut=item.reason == "length")
                yield from self.end(item)
            elif item.kind == "call_end":
                yield from self._close(complete=True)
            else:
                kind = "call" if item.kind == "arguments" else item.kind
                if item.kind == "call" or self._open is None or self._open.kind != kind:
                    yield from self._close()
                    self._open = Block(kind, len(self.blocks), item.text if item.kind == "call" else "")
                    self.blocks.append(self._open)
                    yield from self.block_start(self._open)
                if item.kind != "call":
                    self._open.pieces.append(item.text)
                    self._open.logprobs += item.logprobs
                    yield from self.block_delta(self._open, item)

    async def send_response(self, updates: Updates) -> web.Response:
        async for update in updates:
            list(self.events(update))
        finished = update[-1]
        assert isinstance(finished, Finished)
        return web.json_response(text=json.dumps(self.response(finished), separators=self.separators))

    async def send_stream(self, request: web.Request, updates: Updates) -> web.StreamResponse:
        """The status has gone out before the engine starts, so a failure is an event too."""
        headers = {"Content-Type": self.content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return await send_pieces(request, web.StreamResponse(headers=headers), self._encoded(updates))

    async def _encoded(self, updates: Updates) -> AsyncIterator[bytes]:
        if data := self._encode(self.begin()):
            yield data
        sent = time.monotonic()
        try:
            async for update in updates:
                data = self._encode(self.events(update))
                if data or time.monotonic() - sent >= KEEP_ALIVE_SECONDS:
                    yield data or self._encode(self.keep_alive()) or b": keep-alive\n\n"
                    sent = time.monotonic()
        except Exception as error:
            yield self._encode(self.failed(api_error(error)))
        if self.terminator:
            yield self.terminator

    def _encode(self, events: Iterable[Json]) -> bytes:
        return "".join(map(self.frame, events)).encode()

    def _close(self, complete: bool = False, cut: bool = False) -> Iterator[Json]:
        """Only its parser knows whether a call is complete. Other blocks are, unless the reply is `cut` in them."""
        block, self._open = self._open, None
        if block:
            block.complete = complete if block.kind == "call" else not cut
            yield from self.block_stop(block)
