"""`greenroom serve`: the server's life as a process."""

import asyncio
import os
import signal
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from greenroom.cli.stdin import when_stdin_closes
from greenroom.cli.terminal import note, progress_bars, show
from greenroom.errors import UserError
from greenroom.origins import parse_origins
from greenroom.server.gpu_lock import lock_gpu
from greenroom.server.listener import Listener, listen

if TYPE_CHECKING:
    from greenroom.generation.loading import Overrides


_LONGEST_KEY = 1024


def run_serve(
    name: str,
    overrides: "Overrides",
    host: str,
    port: int,
    api_key: str | None,
    api_key_stdin: bool,
    allow_origin: list[str],
    exit_with_stdin: bool,
    for_chat: bool,
) -> None:
    origins = parse_origins(",".join(allow_origin))
    if api_key_stdin:
        if api_key is not None:
            raise UserError("Give either --api-key or --api-key-stdin.")
        api_key = _key_from_stdin()
    with ExitStack() as stack:
        publish = None if overrides.get("device") == "cpu" else stack.enter_context(lock_gpu())
        listener = listen(host, port, api_key, origins)
        if publish:
            publish(listener.url)
        show(f"Listening on {listener.url}")
        with listener.socket, suppress(KeyboardInterrupt):
            asyncio.run(_serve(name, overrides, listener, exit_with_stdin, for_chat))


def _key_from_stdin() -> str:
    with suppress(OSError), os.fdopen(0, "rb", buffering=0, closefd=False) as stdin:
        key = stdin.readline(_LONGEST_KEY + 2).decode("utf-8-sig", errors="replace").strip()
        if 0 < len(key) <= _LONGEST_KEY:
            return key
    raise UserError(f"--api-key-stdin needs the key, of up to {_LONGEST_KEY} characters, as the first line of stdin.")


async def _serve(name: str, overrides: "Overrides", listener: Listener, exit_with_stdin: bool, for_chat: bool) -> None:
    from greenroom.generation.loading import AGENT_CONTEXT
    from greenroom.server.app import serving
    from greenroom.server.worker import Worker

    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def request_stop(*signal_details: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(stop.set)

    signal.signal(signal.SIGTERM, request_stop)
    if exit_with_stdin:
        when_stdin_closes(request_stop)

    worker = Worker()
    async with serving(worker, listener):
        stopping = asyncio.create_task(stop.wait())
        with progress_bars() as progress:
            loading = asyncio.create_task(worker.load(name, overrides, progress, for_chat))
            await asyncio.wait((loading, stopping), return_when=asyncio.FIRST_COMPLETED)
        if not loading.done():
            loading.cancel()
            return
        loaded = loading.result()
        for notice in loaded.engine.notices:
            note(notice)
        settings = loaded.engine.settings
        note(f"Ready: {loaded.opened.model.name} on {settings.device}, {settings.max_context} tokens of context.")
        if overrides.get("max_context") is None and settings.max_context < min(
            AGENT_CONTEXT, loaded.opened.model.context
        ):
            note(f"A coding agent may need more. `greenroom plan MODEL --max-context {AGENT_CONTEXT}` shows the cost.")
        await stopping
