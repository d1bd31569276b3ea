"""CORS: tells a browser that the pages of the origins that the user named may read the server's responses."""

from aiohttp import web
from aiohttp.typedefs import Handler

from greenroom.server.listener import Listener

_PREFLIGHT_SECONDS = 600  # for which a browser may keep the answer


def add_cors(app: web.Application, listener: Listener) -> None:
    """Preflights are answered ahead of the app's own middleware, since a browser sends them without the key."""

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or request.headers.get("Origin") not in listener.origins:
            return await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "")  # each SDK has headers of its own
        headers = {
            "Access-Control-Allow-Methods": "GET, HEAD, POST",
            "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
            "Access-Control-Allow-Private-Network": "true",  # Chrome asks, before a public site may reach loopback
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        """A signal, since a stream's headers have gone out by the time that it returns to a middleware."""
        response.headers["Vary"] = "Origin"
        if (origin := request.headers.get("Origin", "")) in listener.origins:
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After"

    if listener.origins:
        app.middlewares.insert(0, answer_preflight)
        app.on_response_prepare.append(add_headers)
