"""Requests from a command to this user's running servers."""

import json
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from greenroom.errors import EngineFault, UserError
from greenroom.server.registry import Registered, running_servers

Json = dict[str, Any]

_ANSWER_SECONDS = 30.0


def send(server: Registered, path: str, body: Json | None = None) -> HTTPResponse:
    """Past any proxy. A POST has no time limit, since it may wait for a model to load or a reply to end."""
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=_ANSWER_SECONDS if body is None else None)
    headers = {"x-api-key": server.key, "Connection": "close"}
    connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers)
    return connection.getresponse()


def ask(server: Registered, path: str, body: Json | None = None) -> Json:
    try:
        with send(server, path, body) as response:
            answer: Json = json.load(response)
    except (OSError, HTTPException, ValueError) as error:
        raise EngineFault(f"The server at {server.url} does not answer: {error}") from None
    if error_body := answer.get("error"):
        message = error_body if isinstance(error_body, str) else error_body["message"]
        raise (UserError if response.status < 500 else EngineFault)(message)
    return answer


def loaded_models() -> list[tuple[Registered, Json]]:
    """Every server's entries of /api/ps."""
    return [(server, model) for server in running_servers() for model in ask(server, "/api/ps")["models"]]
