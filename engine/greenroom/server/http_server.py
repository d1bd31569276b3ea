"""Serves routes on a listener, behind what every request passes: the access rules, CORS, the log and error bodies."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing
from functools import partial
from traceback import clear_frames

from aiohttp import web
from aiohttp.typedefs import Handler

from greenroom.server.access import check_access
from greenroom.server.connections import Connections
from greenroom.server.cors import add_cors
from greenroom.server.error_bodies import error_response
from greenroom.server.errors import api_error
from greenroom.server.listener import Listener
from greenroom.server.request_log import HUNG_UP, RequestLog, log_entry

_BACKLOG = 1024  # a connection that the system drops is retried only after a second, and its 429 would be that late


@asynccontextmanager
async def http_server(
    routes: Iterable[web.RouteDef], listener: Listener, log: RequestLog, refusals: Counter[int]
) -> AsyncIterator[None]:
    """Answers requests while it is open, and cancels those that are left. It counts error statuses in `refusals`."""
    connections = Connections()

    @web.middleware
    async def logged(request: web.Request, handler: Handler) -> web.StreamResponse:
        with log.recording(request) as entry:
            response = await handler(request)
            entry.status = response.status
            return response

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check_access(request, listener)
            with connections.busy(request):
                return await handler(request)
        except ConnectionError:
            return web.Response(status=HUNG_UP)  # the client left while sending, and never sees this
        except Exception as error:
            refusal = api_error(error)
            refusals[refusal.status] += 1
            log_entry.get().code = refusal.code
            clear_frames(error.__traceback__)  # they hold the whole request, until the next garbage collection
            return error_response(request, refusal)

    app = web.Application(middlewares=[guarded])
    add_cors(app, listener)
    app.middlewares.insert(0, logged)
    app.add_routes(routes)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        assert runner.server
        accept = partial(connections.accept, runner.server)
        with closing(await asyncio.get_running_loop().create_server(accept, sock=listener.socket, backlog=_BACKLOG)):
            yield
    finally:
        await runner.cleanup()
