"""The prompt cache and long prefills, as a client meets them."""

import threading

import pytest

from greenroom.backends.cpu.backend import CpuBackend
from tests.support.commands import wait_until
from tests.support.serving import server_thread

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def real(tiny_qwen):
    """Its replies are random bytes, which come back as other tokens than it wrote."""
    with server_thread(tiny_qwen, max_context=2048) as server:
        wait_until(lambda: server.ask("/health")[0] == 200)
        yield server


def say(server, route, messages):
    """The reply's text, the prompt's tokens, and the cached ones."""
    fields = {"input": messages, "max_output_tokens": 16} if route == RESPONSES else {"messages": messages}
    status, answer = server.ask(route, {"model": "any", "max_tokens": 16, "temperature": 0, **fields})
    assert status == 200, answer
    usage = answer["usage"]
    if route == CHAT:
        text = answer["choices"][0]["message"]["content"]
        return text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    if route == RESPONSES:
        text = answer["output"][0]["content"][0]["text"]
        return text, usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    cached = usage["cache_read_input_tokens"]
    return answer["content"][0]["text"], usage["input_tokens"] + cached, cached


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_follow_up_reuses_its_conversation_after_a_side_request(real, route):
    before = real.stats()["counters"]["prompt_tokens_reused"]
    text, first, cached = say(real, route, asked := [user(f"{route} " * 6)])
    assert cached == 0
    say(real, route, [user(f"A title for {route}?")])
    _, second, cached = say(real, route, [*asked, {"role": "assistant", "content": text}, user("And?")])
    assert first <= cached < second
    stats = real.stats()
    assert stats["recent_requests"][-1]["cached_tokens"] == cached
    assert stats["counters"]["prompt_tokens_reused"] - before == cached


def test_a_second_conversation_reuses_the_system_prompt(real):
    system = {"role": "system", "content": "Be brief. " * 30}
    say(real, CHAT, [system, user("One")])
    _, tokens, cached = say(real, CHAT, [system, user("Another question")])
    assert tokens - cached == len("Another question") + len("$\n$assistant\n")


def test_a_long_prefill_shows_its_progress_can_be_cancelled_and_is_not_lost(real, monkeypatch):
    prefill, permits = CpuBackend.prefill, threading.Semaphore(1)

    def held(backend, *given):
        permits.acquire()
        return prefill(backend, *given)

    monkeypatch.setattr(CpuBackend, "prefill", held)
    chunk = real.stats()["settings"]["prefill"]
    request = {"prompt": [token % 97 for token in range(3 * chunk)], "max_tokens": 1}
    connection = real.send("/v1/completions", request)
    try:
        wait_until(lambda: real.stats()["reading"] == {"done": chunk, "total": 3 * chunk})
        connection.close()
        wait_until(lambda: not real.stats()["busy"])
    finally:
        permits.release(10)
    wait_until(lambda: real.stats()["reading"] is None)
    usage = real.ask("/v1/completions", request)[1]["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 2 * chunk
