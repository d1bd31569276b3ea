"""Requests from a command to this user's running servers."""

import json
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from greenroom.cli.terminal import note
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


def models_by_server() -> dict[Registered, list[Json]]:
    """Their entries of /api/ps. A server that is ending no longer answers, and is left out."""
    models = {}
    for server in running_servers():
        try:
            models[server] = ask(server, "/api/ps")["models"]
        except EngineFault as error:
            note(str(error))
    return models


def loaded_models() -> list[tuple[Registered, Json]]:
    return [(server, model) for server, models in models_by_server().items() for model in models]
