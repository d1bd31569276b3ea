"""What a browser would ask of the server, and what it would be told."""

import http.client
from contextlib import closing

import pytest

from greenroom.errors import UserError
from greenroom.origins import parse_origins

SITE, KEY = "https://chat.invalid", {"Authorization": "Bearer secret"}
ALLOW = "Access-Control-Allow-Origin"


def preflight(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("OPTIONS", "/v1/completions", headers={"Origin": origin, **asked})
        response = connection.getresponse()
        return response.status, response.headers


def test_a_named_origin_reads_replies_streams_and_errors_and_still_needs_the_key(start):
    server = start("secret", [SITE])
    status, headers = preflight(server, SITE)
    assert (status, headers[ALLOW]) == (204, SITE)
    assert headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    for path, body, sent, status in [
        ("/v1/completions", {"prompt": "Hi"}, KEY, 200),
        ("/v1/completions", {"prompt": "Hi", "stream": True}, KEY, 200),
        ("/v1/completions", {"prompt": "Hi"}, {}, 401),
        ("/nowhere", None, KEY, 404),
    ]:
        with closing(server.send(path, body, sent | {"Origin": SITE})) as connection:
            response = connection.getresponse()
            assert (response.status, response.headers[ALLOW], response.headers["Vary"]) == (status, SITE, "Origin")
    for other in (f"{SITE}:444", f"{SITE}.other.invalid", "http://chat.invalid", "null"):
        status, headers = preflight(server, other)
        assert (status, headers[ALLOW]) == (403, None)


def test_by_default_no_origin_gets_cors_headers(server):
    assert preflight(server, SITE)[0] == 403
    assert ALLOW not in preflight(server, "http://localhost:3000")[1]


def test_origins_are_spelt_as_browsers_send_them():
    named = "HTTPS://Chat.invalid:443/, https://chat.invalid http://[::1]:3000,app://obsidian.md"
    assert parse_origins(named) == [SITE, "http://[::1]:3000", "app://obsidian.md"]
    for bad in (
        "*",
        "null",
        "chat.invalid",
        "https://*.invalid",
        f"{SITE}/chat",
        f"{SITE}:70000",
        "https://a@b.invalid",
    ):
        with pytest.raises(UserError, match="is not an origin"):
            parse_origins(bad)
