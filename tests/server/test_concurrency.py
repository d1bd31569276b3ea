"""Many clients at once, some of whom leave or send nonsense, against a real engine."""

import gc
import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from greenroom.backends.cpu.backend import CpuSequence
from greenroom.server.worker import Job
from tests.support.commands import wait_until
from tests.support.serving import server_thread

CLIENTS, REQUESTS, PROMPTS = 16, 200, 23
ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
MALFORMED = [b'{"messages": [', b"[]", b'{"stream": 1}', b"[" * 999]


def request(number, route=ROUTES[0], length=8):
    """Greedy, so that a reply belongs to its prompt. The first route's prompt is the others' after the template."""
    words = hashlib.sha256(bytes([number % PROMPTS])).hexdigest()[:12]
    said = {
        "/v1/completions": {"prompt": f"<|im_start|>user\n{words}<|im_end|>\n<|im_start|>assistant\n"},
        "/v1/responses": {"input": words, "max_output_tokens": length},
    }.get(route, {"messages": [{"role": "user", "content": words}]})
    return said | {"temperature": 0, "max_tokens": length}


def text_of(event):
    """What any of the four APIs' events adds to the text, and whether it is the one that ends a reply properly."""
    if choices := event.get("choices"):
        [choice] = choices
        return choice.get("text") or choice.get("delta", {}).get("content", ""), bool(choice["finish_reason"])
    delta = event.get("delta", "")
    ends = event["type"] in ("message_stop", "response.completed", "response.incomplete")
    return delta if isinstance(delta, str) else delta.get("text", ""), ends


def visit(server, expected, number):
    route, own = ROUTES[number % 4], expected[number % PROMPTS]
    if number % 3 == 0:
        with closing(server.send(route, request(number, route, 200) | {"stream": True})) as connection:
            if number % 2 or number % 9:  # the others leave before any answer
                with connection.getresponse() as response:
                    assert response.status == 200
                    events = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
                    first = next(text for text, _ in map(text_of, events) if text)
                # On a busy PC the first text can be the longer one. The other may end inside a character.
                assert own.startswith(first) or first.startswith(own.rstrip("\N{REPLACEMENT CHARACTER}"))
    elif number % 7 == 0:
        assert server.ask(route, MALFORMED[number // 7 % 4])[0] == 400
    else:
        with closing(server.send(route, request(number, route) | {"stream": True})) as connection:
            lines = connection.getresponse().read().splitlines()
        texts, ends = zip(
            *(text_of(json.loads(line[6:])) for line in lines if line.startswith(b"data: {")), strict=True
        )
        assert ("".join(texts), ends[-1]) == (own, True)


def open_sequences():
    return {each for each in gc.get_objects() if type(each) is CpuSequence and not each.is_closed}


def test_every_request_ends_rightly_and_leaves_nothing_behind(tiny_qwen, caplog):
    earlier = open_sequences()
    with server_thread(tiny_qwen) as server, ThreadPoolExecutor(CLIENTS) as clients:
        wait_until(lambda: server.ask("/health")[0] == 200)
        expected = [server.ask(ROUTES[0], request(number))[1]["choices"][0]["text"] for number in range(PROMPTS)]
        assert len(set(expected)) > PROMPTS * 3 // 4  # or text that crossed between requests could go unseen

        def blocks_after(count):
            list(clients.map(lambda number: visit(server, expected, number), range(count)))
            wait_until(lambda: not server.stats()["busy"])
            assert server.ask(ROUTES[0], request(0))[0] == 200  # the engine has passed all that was cancelled
            # Which sequence stays open is down to chance, and so is how many step shapes it has recorded.
            [idle] = open_sequences() - earlier
            idle.recorded.clear()
            gc.collect()
            return sys.getallocatedblocks()

        warm = blocks_after(60)
        # One request that was kept would hold more than a hundred blocks.
        assert blocks_after(REQUESTS) - warm < 5 * REQUESTS
        assert sum(type(thing) is Job for thing in gc.get_objects()) <= 2
        assert "cancelled" in {recent["finish"] for recent in server.stats()["recent_requests"]}
    assert not caplog.records
