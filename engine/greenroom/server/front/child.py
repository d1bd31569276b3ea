"""One model's process: `greenroom serve MODEL` on a loopback port, with a key that only the front has."""

import asyncio
import secrets
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import ClientError, ClientSession, ClientTimeout

from greenroom.hub.installed import Installed
from greenroom.installation import greenroom_command
from greenroom.server.errors import ApiError
from greenroom.server.listener import LISTENING
from greenroom.server.request_log import RequestLog

_GRACE_SECONDS = 35.0  # for a prefill chunk to end and the caches to be saved
_ANSWER_SECONDS = 10.0
_LONGEST_LINE = 4096
_USER_ERROR = 2  # the exit status


class Child:
    """It watches its stdin, so it ends with the front however the front ends."""

    def __init__(self, model: Installed, session: ClientSession, log: RequestLog) -> None:
        self.model = model
        self.session = session
        self.url = ""
        self._log = log
        self._key = secrets.token_hex(20)
        self._error = ""  # the message with which it ended
        self._process: asyncio.subprocess.Process | None = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {"x-api-key": self._key}

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def has_ended(self) -> bool:
        return bool(self._watcher and self._watcher.done())

    async def start(self, flags: Sequence[str], on_end: Callable[[], None]) -> None:
        """Returns once it listens, or has ended."""
        self._process = process = await asyncio.create_subprocess_exec(
            *greenroom_command(),
            *("serve", self.model.path, f"--alias={self.model.name}", "--port=0", "--api-key-stdin"),
            *("--exit-with-stdin", *flags),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the front's to answer
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._watcher = asyncio.create_task(self._watch(process))
        self._watcher.add_done_callback(lambda _: on_end())
        assert process.stdin and process.stdout
        process.stdin.write(f"{self._key}\n".encode())
        async for line in process.stdout:
            if line.startswith(LISTENING.encode()):
                self.url = line.decode().removeprefix(LISTENING).strip()
                break

    async def get(self, path: str) -> dict[str, Any]:
        """Empty if it does not answer."""
        with suppress(ClientError, TimeoutError):
            timeout = ClientTimeout(_ANSWER_SECONDS)
            async with self.session.get(self.url + path, headers=self.headers, timeout=timeout) as response:
                return dict(await response.json())
        return {}

    async def failure(self) -> ApiError:
        """For a request that it did not answer."""
        if self._watcher:
            await asyncio.wait([self._watcher], timeout=1.0)
        name, status = self.model.name, self._process and self._process.returncode
        if status == _USER_ERROR and self._error:
            return ApiError(400, f"{name} cannot be loaded. {self._error}", "model_not_loaded", "model")
        cause = self._error or ("It closed the connection." if status is None else f"Its exit status is {status}.")
        return ApiError(500, f"The process of {name} failed. {cause} Try again.", "engine_fault")

    async def stop(self) -> None:
        if self._process and self._process.stdin and self._watcher:
            self._process.stdin.close()
            await asyncio.wait([self._watcher], timeout=_GRACE_SECONDS)
            if not self.has_ended:
                with suppress(ProcessLookupError):
                    self._process.kill()
                await self._watcher

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        """Passes its log on, until it has ended."""
        assert process.stderr
        rest = b""
        while data := await process.stderr.read(_LONGEST_LINE):
            *lines, rest = (rest[-_LONGEST_LINE:] + data).split(b"\n")
            for line in (each.decode(errors="replace").rstrip() for each in lines):
                self._log.write(f"[{self.model.name}] {line}")
                if line.startswith("Error: "):
                    self._error = line.removeprefix("Error: ")
        await process.wait()
