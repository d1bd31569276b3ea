"""Requests and connections that must not crash, stall or fill the server, nor show its key."""

import re
import socket
import threading
from contextlib import ExitStack, closing

import pytest

from greenroom.chat.tokenizer import Tokenizer
from greenroom.server.openai import chat
from tests.support.commands import wait_until

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
CHAIN = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(1000)} | {"d1000": {"type": "string"}}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/d0", "$defs": CHAIN},
        {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(10_000)}},
        {"$ref": "#"},
    ],
)
def test_a_schema_that_is_too_much_is_refused(server, schema):
    status, answer = server.ask(CHAT, HELLO | {"json_schema": schema})
    assert status == 400 and "cannot be enforced" in answer["error"]["message"]
    assert server.ask(CHAT, HELLO)[0] == 200


def test_a_pattern_that_forces_a_gigabyte_does_not_stall_the_engine(server):
    schema = {"prefixItems": [{"type": "boolean"}, {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}]}
    answer = server.ask(CHAT, HELLO | {"json_schema": schema | {"type": "array", "minItems": 2}, "max_tokens": 20})[1]
    assert answer["choices"][0]["message"]["content"].endswith("aaaa")


def test_a_request_whose_client_has_left_is_not_even_parsed(server, monkeypatch):
    def places():
        with closing(server.send("/metrics")) as connection:
            return float(re.search(rb"^greenroom_requests_open (.+)", connection.getresponse().read(), re.M)[1])

    held, read, message = threading.Event(), [], chat._message
    monkeypatch.setattr(chat, "_message", lambda fields: (read.append(1), held.wait(60), message(fields))[-1])
    connections = [server.send(CHAT, HELLO) for _ in range(6)]
    wait_until(lambda: read and places() == 6)
    for connection in connections:
        connection.close()
    wait_until(lambda: not places())
    held.set()
    assert server.ask(CHAT, HELLO)[0] == 200 and len(read) == 2


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_text_that_cannot_fit_is_refused_after_little_tokenising(server, monkeypatch, role):
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda it, text, *more: sizes.append(len(text)) or encode(it, text, *more))
    messages = [{"role": role, "content": "word " * 10**6}, *HELLO["messages"]]
    assert server.ask(CHAT, {"messages": messages})[1]["error"]["code"] == "context_length_exceeded"
    assert sum(sizes) < 10_000


def test_a_body_of_countless_values_is_refused_unparsed(server):
    assert server.ask(CHAT, b'{"extra": [' + b"[]," * 2**20 + b"[]]}")[0] == 413


def test_a_key_that_spoils_its_header_is_shown_nowhere(start, caplog):
    server = start("secret")
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /stats HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\r\n\r\n")
        answer = connection.makefile("rb").read().decode()
    assert " 400 " in answer and "secret" not in answer + caplog.text


def test_idle_connections_make_room_and_a_busy_one_stays(server, backend, monkeypatch):
    monkeypatch.setattr("greenroom.server.connections.IDLE_LIMIT", 4)
    backend.running.clear()
    with ExitStack() as stack:
        busy = stack.enter_context(closing(server.send(CHAT, HELLO)))
        wait_until(lambda: backend.calls)
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in range(12)]
        assert server.ask("/health")[0] == server.ask("/health")[0] == 200
        assert [connection.recv(1) for connection in idle[:8]] == [b""] * 8
        backend.running.set()
        assert busy.getresponse().status == 200
