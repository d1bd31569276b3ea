from contextlib import ExitStack

import pytest

from greenroom.chat.tokenizer import Tokenizer
from greenroom.weights.gguf import GgufFile
from tests.support.commands import wait_until
from tests.support.dialects import header
from tests.support.scripted import ScriptedBackend
from tests.support.serving import server_thread
from tests.support.tiny import rewrite, write_tiny

# Reasoning with a switch, and XML-style calls, as Flash-Next has them.
AGENT_TEMPLATE = (
    "{{ reasoning_effort }}|{% for tool in tools or [] %}{{ tool.function.name }},{% endfor %}"
    "{% for m in messages %}|{{ m.role }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}<function={{ call.function.name }}>"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "|<think>{% if enable_thinking is false %}</think>{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer(tiny_qwen):
    return Tokenizer(GgufFile(tiny_qwen).metadata)


@pytest.fixture
def backend(monkeypatch, tokenizer):
    return ScriptedBackend(monkeypatch, [*tokenizer.encode("Héllo, 世界!"), min(tokenizer.stop_tokens)])


@pytest.fixture
def start(tiny_qwen, backend):
    """Starts the real server over the scripted backend."""
    with ExitStack() as stack:

        def start(api_key=None, origins=()):
            client = stack.enter_context(server_thread(tiny_qwen, api_key, origins=origins))
            if backend.running.is_set():
                wait_until(lambda: client.ask("/health")[0] == 200)
            return client

        yield start
        backend.running.set()


@pytest.fixture
def server(start):
    return start()


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    return rewrite(write_tiny(folder / "a.gguf", "qwen4exp", vocab=320), folder / "b.gguf", header(AGENT_TEMPLATE))


@pytest.fixture
def agent(agent_model, backend, monkeypatch):
    """A server whose model reasons and calls tools. `.say` sets its reply, and `.prompts` are those it got."""
    tokenizer, encode = Tokenizer(GgufFile(agent_model).metadata), Tokenizer.encode

    def say(text):
        backend.script = [*encode(tokenizer, text), min(tokenizer.stop_tokens)]

    def recorded(self, text, shield=""):
        if shield:
            server.prompts.append(text.replace(shield, ""))
        return encode(self, text, shield)

    monkeypatch.setattr(Tokenizer, "encode", recorded)
    with server_thread(agent_model, "secret", max_context=512) as server:
        wait_until(lambda: server.ask("/health")[0] == 200)
        server.say, server.prompts = say, []
        yield server
