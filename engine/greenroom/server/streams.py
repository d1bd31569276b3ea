"""Sends a response piece by piece, to a client that may leave or stop reading."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from aiohttp import web

from greenroom.server.limits import STALLED_SECONDS


async def send_pieces(
    request: web.Request, response: web.StreamResponse, pieces: AsyncIterator[bytes]
) -> web.StreamResponse:
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            async for data in pieces:
                async with asyncio.timeout(STALLED_SECONDS):
                    await response.write(data)
        except TimeoutError:
            if request.transport:
                request.transport.abort()
    return response
