import math

import pytest

from tests.support.serving import TWO_CALLS, WEATHER

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # the client's word on /v1/completions

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
TEXT = "Héllo, 世界!"


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


def test_chat_whole_and_streamed(client, backend):
    whole = client.chat.completions.create(**HELLO)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (TEXT, "stop")
    assert whole.usage.completion_tokens == len(backend.script)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + len(backend.script)

    with client.chat.completions.stream(**HELLO, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    message = streamed.choices[0].message
    assert (message.role, message.content, streamed.choices[0].finish_reason) == ("assistant", TEXT, "stop")
    assert streamed.usage == whole.usage


def test_completions_take_text_or_ids(client, server, tokenizer):
    ids = tokenizer.encode("Say it")
    for prompt in ("Say it", ["Say it"], ids, [ids]):
        answer = client.completions.create(model="any", prompt=prompt, max_tokens=50)
        assert (answer.choices[0].text, answer.usage.prompt_tokens) == (TEXT, len(ids))

    # The client's own type forbids the null finish_reason that OpenAI sends in a stream.
    with openai.OpenAI(base_url=client.base_url, api_key="none") as lenient:
        chunks = list(lenient.completions.create(model="any", prompt=ids, max_tokens=50, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == TEXT
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_stop_strings_are_left_out(client):
    choice = client.chat.completions.create(**HELLO, stop=["llo?", ", 世"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Héllo", "stop")


def test_max_tokens_is_obeyed_and_capped_at_the_context(client, backend):
    backend.script = backend.script[:1]
    short = client.chat.completions.create(**HELLO, max_completion_tokens=3)
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (3, "length")
    assert client.chat.completions.create(**HELLO, max_tokens=10**9).usage.total_tokens == 256


def test_models_names_the_one_that_answers(client):
    assert [model.id for model in client.models.list()] == [client.chat.completions.create(**HELLO).model]


def test_errors_raise_the_clients_own_types(start, backend):
    server = start("secret")
    with client_of(server, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(**HELLO)
    with client_of(server, "secret") as client:
        with pytest.raises(openai.BadRequestError, match=r"300 tokens.*256") as caught:
            client.completions.create(model="any", prompt=[1] * 300, stream=True)
        assert caught.value.code == "context_length_exceeded"
        with pytest.raises(openai.NotFoundError):
            client.moderations.create(input="x")
        with pytest.raises(openai.BadRequestError, match="is a chat model"):
            client.embeddings.create(model="any", input="x")

        script, backend.script = backend.script, [backend.script[0], None]
        with pytest.raises(openai.InternalServerError, match=r"not finite.*fault-[\w-]+\.json"):
            client.chat.completions.create(**HELLO)
        with pytest.raises(openai.APIError, match=r"not finite.*fault-[\w-]+\.json"):
            list(client.chat.completions.create(**HELLO, stream=True))
        backend.script = script
        assert client.chat.completions.create(**HELLO).choices[0].message.content == TEXT


def test_logprobs_cover_the_text(client, tokenizer):
    choice = client.chat.completions.create(**HELLO, logprobs=True, top_logprobs=2).choices[0]
    assert bytes(byte for token in choice.logprobs.content for byte in token.bytes).decode() == TEXT
    assert {tuple(top.logprob for top in token.top_logprobs) for token in choice.logprobs.content} == {(0, -1000)}
    chunks = client.chat.completions.create(**HELLO, logprobs=True, top_logprobs=2, stream=True)
    streamed = [token for chunk in chunks if chunk.choices[0].logprobs for token in chunk.choices[0].logprobs.content]
    assert streamed == choice.logprobs.content

    old = client.completions.create(model="any", prompt="Hi", max_tokens=4, logprobs=0).choices[0].logprobs
    assert (old.tokens, old.text_offset) == (["H", "\\xc3", "\\xa9", "l"], [0, 1, 2, 2])
    assert math.fsum(old.token_logprobs) == 0


@pytest.fixture
def tooled(agent):
    with client_of(agent, "secret") as client:
        yield client


def test_chat_reasons_and_calls_and_takes_the_results(tooled, agent):
    asked = HELLO | {"tools": [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]}
    agent.say(TWO_CALLS)
    whole = tooled.chat.completions.create(**asked, reasoning_effort="low", stop=["Hm", "Oslo"], logprobs=True)
    with tooled.chat.completions.create(**asked, stream=True) as chunks:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
    for choice in (whole.choices[0], state.get_final_completion().choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm.", "Wait.", "tool_calls")
        arguments = [call.function.arguments for call in message.tool_calls]
        assert arguments == ['{"city": "Oslo", "days": 2}', '{"city": "7"}']
    assert whole.usage.completion_tokens_details.reasoning_tokens == len("Hm.\n") + 3  # the tag and two line breaks
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert "".join(token.token for token in whole.choices[0].logprobs.content).strip() == "Wait."
    assert agent.prompts[0] == "low|weather,|user:Hi|<think>"

    message = whole.choices[0].message
    results = [{"role": "tool", "tool_call_id": it.id, "content": f"R{at}"} for at, it in enumerate(message.tool_calls)]
    history = [*HELLO["messages"], message.model_dump(), *reversed(results)]
    one = tooled.chat.completions.create(**asked | {"messages": history}, parallel_tool_calls=False).choices[0]
    assert (len(one.message.tool_calls), one.finish_reason) == (1, "tool_calls")
    assert agent.prompts[-1].endswith(
        '|assistant:(Hm.)Wait.<function=weather>{"city": "Oslo", "days": 2}<function=weather>{"city": "7"}'
        "|tool:R0|tool:R1|<think>"
    )
    assert not tooled.chat.completions.create(**asked, tool_choice="none").choices[0].message.tool_calls
    tooled.chat.completions.create(**HELLO, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert agent.prompts[-1].endswith("<think></think>")


def test_responses_reason_and_call_and_take_the_results(tooled, agent):
    asked = {"model": "any", "tools": [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]}
    agent.say(TWO_CALLS)
    whole = tooled.responses.create(**asked, input="Hi", instructions="Be brief.", reasoning={"effort": "high"})
    with tooled.responses.stream(**asked, input="Hi") as stream:
        events, streamed = list(stream), stream.get_final_response()
    for response in (whole, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.status, response.output[0].content[0].text, response.output_text) == (
            "completed",
            "Hm.",
            "Wait.",
        )
        assert response.output[2].arguments == '{"city": "Oslo", "days": 2}'
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == 'Hm.Wait.{"city": "Oslo", "days": 2}{"city": "7"}'
    assert agent.prompts[0] == "high|weather,|system:Be brief.|user:Hi|<think>"

    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "R"} for item in whole.output[2:]]
    cut = tooled.responses.create(**asked, input=[*HELLO["messages"], *whole.output, *results], max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert "|user:Hi|assistant:(Hm.)Wait.<function=weather>" in agent.prompts[-1]
    assert agent.prompts[-1].endswith('{"city": "7"}|tool:R|tool:R|<think>')


def test_responses_give_back_custom_and_namespaced_tools_as_they_were_declared(tooled, agent):
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    agent.say("<tool_call>\n<function=files.patch>\n<parameter=input>\n+ a\n</parameter>\n</function>\n</tool_call>")
    with tooled.responses.stream(model="any", input="Hi", tools=tools, reasoning={"effort": "none"}) as stream:
        [made] = stream.get_final_response().output
    assert (made.type, made.namespace, made.name, made.input) == ("custom_tool_call", "files", "patch", "+ a")
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "R"}
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    tooled.responses.create(model="any", input=[added, *HELLO["messages"], made, result])
    assert agent.prompts[-1].startswith("|files.patch,|user:Hi|")
    assert '<function=files.patch>{"input": "+ a"}|tool:R' in agent.prompts[-1]


def test_a_response_that_fails_midway_says_so(client, backend):
    backend.script = [backend.script[0], None]
    *_, last = client.responses.create(model="any", input="Hi", stream=True)
    assert (last.type, last.response.output_text) == ("response.failed", "H")
    assert "not finite" in last.response.error.message
