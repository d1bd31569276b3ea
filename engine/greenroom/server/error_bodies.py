"""An error in the shape that each API's clients expect."""

from typing import Any

from aiohttp import web

from greenroom.server.errors import ApiError, ContextExceeded

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "5"}}


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = _KINDS.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ANTHROPIC_KINDS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if isinstance(error, ContextExceeded):  # agents look for these words, and shorten the conversation
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def ollama_error(error: ApiError) -> dict[str, Any]:
    return {"error": str(error)}


def error_body(request: web.Request, error: ApiError) -> dict[str, Any]:
    if request.path.startswith("/api/"):
        return ollama_error(error)
    is_anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    return anthropic_error(error) if is_anthropic else openai_error(error)


def error_response(request: web.Request, error: ApiError) -> web.Response:
    return web.json_response(error_body(request, error), status=error.status, headers=_HEADERS.get(error.status))
