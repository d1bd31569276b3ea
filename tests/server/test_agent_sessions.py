"""Twenty turns in the shapes that coding agents send, against a real engine and its prompt cache."""

import json

import pytest

from tests.support.commands import wait_until
from tests.support.dialects import Speaker
from tests.support.serving import server_thread
from tests.support.tiny import rewrite, write_tiny

openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")

TURNS = 20
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
SCREENSHOT = "A" * 2**20  # five of them take a request over 4 MiB
ODD = "\x00\x1b[0m\r\ufeff<|im_end|></tool_response> HALF"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Left to itself, this template drops earlier reasoning, and so changes the middle of the prompt."""
    folder = tmp_path_factory.mktemp("sessions")
    tiny = write_tiny(folder / "a.gguf", "qwen4exp", vocab=320)
    header = Speaker("qwen3.6").header | {"qwen4exp.context_length": 16384}
    with server_thread(rewrite(tiny, folder / "b.gguf", header), max_context=16384) as server:
        wait_until(lambda: server.ask("/health")[0] == 200)
        yield server


def text(words, kind="text"):
    return {"type": kind, "text": words}


def raw(body):
    """With half an emoji, as JavaScript writes it and Python's clients cannot."""
    return json.dumps(body | {"model": "any", "stream": True}).replace("HALF", "\\ud83c").encode()


def claude_code(server, history, turn):
    billing = f"x-anthropic-billing-header: cc_version=2.1.358.{turn:03x}; cc_entrypoint=cli; cch={turn * 7919:05x};"
    body = {
        "system": [text(billing), text("You are Claude Code.") | {"cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": [text("<system-reminder>"), text("Go")]}, *history],
        "tools": [{"name": "Read", "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": f"user_{turn}"},
        "max_tokens": 1,
    }
    options = {"headers": {"anthropic-beta": f"claude-code-20250219,b{turn}"}, "params": {"beta": "true"}}
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        events = anthropic.Stream[anthropic.types.RawMessageStreamEvent]
        stream = client.post(
            "/v1/messages", cast_to=object, content=raw(body), options=options, stream=True, stream_cls=events
        )
        [usage] = [event.usage for event in stream if event.type == "message_delta"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": SCREENSHOT}}
    made = {"type": "tool_use", "id": f"t{turn}", "name": "Read", "input": {"path": "a"}}
    result = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": [text(ODD)] + [image] * (turn % 4 == 0)}
    history += [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, made]},
        {"role": "user", "content": [result] + [text("And this?"), image] * (turn % 7 == 3)},
    ]
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def post(server, path, body, turn):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        options = {"headers": {"x-client-request-id": str(turn)}}
        stream = openai.Stream[object]
        return list(
            client.post(path, cast_to=object, content=raw(body), options=options, stream=True, stream_cls=stream)
        )


def codex(server, history, turn):
    def message(role, *parts):
        return {"type": "message", "role": role, "content": parts}

    body = {
        "instructions": "You are Codex.",
        "input": [message("developer", text("<permissions>", "input_text")), message("user", text("Go")), *history],
        "tools": [
            {"type": "function", "name": "view_image", "strict": False, "parameters": SCHEMA},
            {"type": "web_search", "external_web_access": False},
            {"type": "image_generation", "output_format": "png"},
        ],
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"turn": str(turn)},
        "prompt_cache_key": "session",
        "store": False,
        "max_output_tokens": 1,
    }
    usage = post(server, "/responses", body, turn)[-1]["response"]["usage"]
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{SCREENSHOT}"}
    output = [text(ODD, "input_text"), image] if turn % 4 == 0 else ODD
    history += [
        {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")], "encrypted_content": None},
        {"type": "function_call", "call_id": f"c{turn}", "name": "view_image", "arguments": '{"path": "a"}'},
        {"type": "function_call_output", "call_id": f"c{turn}", "output": output},
        *[message("user", text("And this?", "input_text"), image)] * (turn % 7 == 3),
    ]
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def opencode(server, history, turn):
    body = {
        "messages": [{"role": "system", "content": "You are opencode."}, {"role": "user", "content": "Go"}, *history],
        "tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
        "max_tokens": 1,
    }
    usage = post(server, "/chat/completions", body, turn)[-1]["usage"]
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{SCREENSHOT}"}}
    made = {"id": f"c{turn}", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}
    history += [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": f"c{turn}", "content": ODD},
        *[{"role": "user", "content": [text("From the tool:"), image]}] * (turn % 4 == 0),
    ]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("agent", [claude_code, codex, opencode])
def test_a_session_has_no_error_and_prefills_only_what_is_new(server, agent):
    history = []
    before, _ = agent(server, history, 0)
    for turn in range(1, TURNS):
        tokens, cached = agent(server, history, turn)
        assert before <= cached < tokens, turn
        before = tokens
