"""Forwards a request to a child process, and its answer to the client as it comes."""

import io
import json
from collections.abc import AsyncIterator

from aiohttp import ClientError, ClientResponse, web

from greenroom.server.error_bodies import error_body
from greenroom.server.front.child import Child
from greenroom.server.request_log import log_entry
from greenroom.server.streams import send_pieces

_REQUEST_HEADERS = "anthropic-version", "X-Request-Id"  # never the client's key, Host or Origin
_RESPONSE_HEADERS = "Content-Type", "Cache-Control", "X-Accel-Buffering", "Retry-After"


async def forward(request: web.Request, child: Child, body: bytes | None) -> web.StreamResponse:
    """Cancelling it closes the connection to the child, which cancels the reply."""
    passed = {name: value for name in _REQUEST_HEADERS if (value := request.headers.get(name)) and value.isprintable()}
    headers = passed | child.headers
    url, data = child.url + request.rel_url.raw_path, None if body is None else io.BytesIO(body)
    log_entry.get().forwarded = True
    try:
        async with child.session.request(request.method, url, data=data, headers=headers) as answer:
            kept = {name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers}
            if answer.content_length is not None:
                return web.Response(status=answer.status, headers=kept, body=await answer.read())
            response = web.StreamResponse(status=answer.status, headers=kept)
            return await send_pieces(request, response, _pieces(request, child, answer))
    except ClientError:
        log_entry.get().forwarded = False
        raise await child.failure() from None


async def _pieces(request: web.Request, child: Child, answer: ClientResponse) -> AsyncIterator[bytes]:
    """The status has gone out, so a crash becomes the stream's last event."""
    whole = True
    try:
        async for data in answer.content.iter_any():
            whole = data.endswith(b"\n")
            yield data
    except ClientError:
        failure, entry = await child.failure(), log_entry.get()
        entry.forwarded, entry.code = False, failure.code
        error = json.dumps(error_body(request, failure))
        event = f"event: error\ndata: {error}\n\n" if answer.content_type == "text/event-stream" else f"{error}\n"
        yield (event if whole else f"\n\n{event}").encode()
