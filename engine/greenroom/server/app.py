"""The aiohttp application: its routes, and the middleware that checks access and writes errors."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from traceback import clear_frames
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from greenroom.server.access import check_access
from greenroom.server.anthropic import message_writer, messages
from greenroom.server.anthropic.protocol import CountTokensRequest, MessagesRequest
from greenroom.server.connections import Connections
from greenroom.server.cors import add_cors
from greenroom.server.errors import ApiError, api_error
from greenroom.server.listener import Listener
from greenroom.server.openai import chat, common, completions, responses
from greenroom.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from greenroom.server.openai.responses_protocol import ResponsesRequest
from greenroom.server.protocol import ApiRequest, GenerationRequest
from greenroom.server.request_body import parse_object, read_body
from greenroom.server.status import StatusRoutes
from greenroom.server.validation import validate
from greenroom.server.worker import Job, LoadedModel, Worker
from greenroom.server.writer import Writer

T = TypeVar("T")
Body = TypeVar("Body", bound=ApiRequest)
Generation = TypeVar("Generation", bound=GenerationRequest)


def _routes(worker: Worker, parser_thread: Executor) -> list[web.RouteDef]:
    async def parse(request: web.Request, schema: type[Body], convert: Callable[[Body], T]) -> T:
        """One at a time, which bounds the memory that it takes. A disconnect takes a request out of that queue."""
        data = await read_body(request)
        return await asyncio.wrap_future(parser_thread.submit(lambda: convert(validate(schema, parse_object(data)))))

    def generating(
        route: str, schema: type[Generation], prepare: Callable[[Generation, LoadedModel], tuple[Job, Writer]]
    ) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            loaded = worker.ready()
            with worker.queued():
                stream, job, writer = await parse(request, schema, lambda body: (body.stream, *prepare(body, loaded)))
                async with aclosing(worker.reply(job, route, request.headers.get("X-Request-Id", ""))) as updates:
                    return await (writer.send_stream(request, updates) if stream else writer.send_response(updates))

        return web.post(route, handle)

    async def count_tokens(request: web.Request) -> web.Response:
        count = partial(messages.count_tokens, loaded=worker.ready())
        with worker.queued():
            return web.json_response(await parse(request, CountTokensRequest, count))

    status = StatusRoutes(worker)
    return [
        web.get("/health", status.health),
        web.get("/stats", status.stats),
        web.get("/stats/experts", status.experts),
        web.get("/metrics", status.metrics),
        web.get("/v1/models", status.models),
        web.get("/v1/models/{name:.+}", status.model),
        generating("/v1/chat/completions", ChatCompletionRequest, chat.prepare),
        generating("/v1/completions", CompletionRequest, completions.prepare),
        generating("/v1/responses", ResponsesRequest, responses.prepare),
        generating("/v1/messages", MessagesRequest, messages.prepare),
        web.post("/v1/messages/count_tokens", count_tokens),
    ]


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    is_anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    body = message_writer.error_body(error) if is_anthropic else common.error_body(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "5"}}
    return web.json_response(body, status=error.status, headers=headers.get(error.status))


@asynccontextmanager
async def serving(worker: Worker, listener: Listener) -> AsyncIterator[None]:
    """Answers requests while it is open. On leaving, it cancels those that are left and closes the worker."""
    connections, parser_thread = Connections(), ThreadPoolExecutor(1, "requests")

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check_access(request, listener)
            with connections.busy(request):
                return await handler(request)
        except ConnectionError:
            return web.Response(status=400)  # the client left while sending, and never sees this
        except Exception as error:
            refusal = api_error(error)
            worker.history.refusals[refusal.status] += 1
            clear_frames(error.__traceback__)  # they hold the whole request, until the next garbage collection
            return _error_response(request, refusal)

    app = web.Application(middlewares=[guarded])
    add_cors(app, listener)
    app.add_routes(_routes(worker, parser_thread))
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        assert runner.server
        accept = partial(connections.accept, runner.server)
        with closing(await asyncio.get_running_loop().create_server(accept, sock=listener.socket, backlog=128)):
            yield
    finally:
        await runner.cleanup()
        parser_thread.shutdown(wait=False, cancel_futures=True)
        await worker.close()
