"""The server's log on stderr: one line for each request, which never holds its text, its query or its headers."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import Full, Queue
from threading import Thread

from aiohttp import web

from greenroom.server.history import Record

HUNG_UP = 499
"""nginx's status for a client that left before the answer's end."""

_POLLED = "/health", "/stats", "/stats/experts", "/metrics", "/api/ps"  # up to several times a second
_WAITING_LINES = 4096


@dataclass
class LogEntry:
    status: int = HUNG_UP
    code: str | None = None  # of an error
    replies: list[Record] = field(default_factory=list)
    forwarded: bool = False  # to a child process, which writes the line


log_entry: ContextVar[LogEntry] = ContextVar("log_entry")
"""That of the request which the running task answers."""


class RequestLog:
    """A thread writes it, and lines are dropped once too many wait: a paused console must not stop the server."""

    def __init__(self) -> None:
        self._lines: Queue[str | None] = Queue(_WAITING_LINES)
        self._thread = Thread(target=self._drain, name="log", daemon=True)
        self._thread.start()

    def write(self, line: str) -> None:
        with suppress(Full):
            self._lines.put_nowait(line)

    @contextmanager
    def recording(self, request: web.Request) -> Iterator[LogEntry]:
        entry, began = LogEntry(), time.monotonic()
        token = log_entry.set(entry)
        try:
            yield entry
        finally:
            log_entry.reset(token)
            if not entry.forwarded and (request.path not in _POLLED or entry.status in (401, 403)):
                self.write(_line(request, entry, time.monotonic() - began))

    async def close(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
        await asyncio.to_thread(self._thread.join, 1.0)

    def _drain(self) -> None:
        for line in iter(self._lines.get, None):
            shown = "".join(letter if " " <= letter <= "~" else ascii(letter)[1:-1] for letter in line)
            with suppress(OSError):  # not through sys.stderr, whose lock a blocked thread would hold at the exit
                os.write(2, f"{shown}\n".encode())


def _line(request: web.Request, entry: LogEntry, seconds: float) -> str:
    facts = [
        f"{time.strftime('%Y-%m-%d %H:%M:%S')} {request.method:.16} {request.rel_url.raw_path:.80} {entry.status}",
        f"{seconds:.2f} s",
    ]
    if replies := entry.replies:
        first, last = replies[0], replies[-1]
        facts += [
            f"prompt {first.prompt_tokens} ({first.cached_tokens} cached)",
            f"reply {sum(reply.completion_tokens for reply in replies)} at {last.decode_tok_s:.1f} tok/s",
            last.finish,
        ]
    return ", ".join([*facts, *filter(None, [entry.code])])
