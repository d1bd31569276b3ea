"""Refuses requests from other sites' web pages, and those without the API key."""

import hmac
from itertools import product
from urllib.parse import urlsplit

from aiohttp import web

from greenroom.server.errors import ApiError
from greenroom.server.listener import Listener, is_loopback


def check_access(request: web.Request, listener: Listener) -> None:
    """Host stops a web page whose own name was pointed at this PC, and Origin one that calls across sites."""
    host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
    if listener.loopback and not is_loopback(_host_name(f"//{host}")):
        raise ApiError(403, f"The Host header does not name this PC. Connect to {listener.url}.", "forbidden_host")
    foreign = origin is not None and origin.partition("://")[2] != host and not is_loopback(_host_name(origin))
    if foreign and origin not in listener.origins:
        refusal = "Web pages of other sites may not use this server, unless --allow-origin or the app names them."
        raise ApiError(403, refusal, "forbidden_origin")
    if listener.api_key and not (request.path == "/health" and request.method in ("GET", "HEAD")):
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        pairs = product(filter(str.isascii, keys), (listener.api_key, listener.local_key))
        if not any(hmac.compare_digest(key.strip(), known) for key, known in pairs):
            how = "Send the server's API key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
            raise ApiError(401, how, "invalid_api_key")


def _host_name(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
