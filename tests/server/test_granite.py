"""The official clients against the real server process and a real model."""

import json

import pytest

from tests.support.commands import server_process

openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # the client's word on /v1/completions

FRANCE = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
OSLO = [{"role": "user", "content": "What is the weather in Oslo?"}]
BRIEF = "Be brief."  # in place of the template's own instructions, which hold today's date
RESULT = '{"temperature": 17}'


@pytest.fixture(scope="module")
def granite_server(granite):
    with server_process(granite, "--device", "cpu") as server:
        yield server


def test_openai(granite_server):
    client = openai.OpenAI(base_url=f"{granite_server.url}/v1", api_key="none", max_retries=0)

    def ask(system, messages, **fields):
        messages = [{"role": "system", "content": system}, *messages]
        return client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=40, **fields)

    with client:
        first = ask(BRIEF, FRANCE)
        choice = first.choices[0]
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        follow_up = ask(BRIEF, [*FRANCE, choice.message, {"role": "user", "content": "And of Italy? One word."}])
        assert "Rome" in follow_up.choices[0].message.content
        assert follow_up.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
        chunks = ask(BRIEF, FRANCE, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
        bound = ask(
            BRIEF, FRANCE, response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}
        )
        assert json.loads(bound.choices[0].message.content) == {"city": "Paris"}

        tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
        calling = ask(BRIEF, OSLO, tools=tools).choices[0].message
        assert calling.content is None
        strict = [{"type": "function", "function": WEATHER | {"parameters": CITY, "strict": True}}]
        both = [{"role": "user", "content": "What is the weather in Oslo and in Rome?"}]
        held = ask(BRIEF, both, tools=strict, max_completion_tokens=80).choices[0].message.tool_calls
        assert [json.loads(made.function.arguments) for made in held] == [{"city": "Oslo"}, {"city": "Rome"}]
        [call] = calling.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        assert "17" in ask(BRIEF, [*OSLO, calling, result], tools=tools).choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="holds 65536"):
            client.completions.create(model="any", prompt=[5] * 65536)


def test_anthropic(granite_server):
    client = anthropic.Anthropic(base_url=granite_server.url, api_key="none", max_retries=0)
    asked = {"model": "any", "max_tokens": 40, "system": BRIEF, "extra_body": {"temperature": 0}}
    with client:
        message = client.messages.create(**asked, messages=FRANCE)
        assert "Paris" in message.content[0].text and message.stop_reason == "end_turn"
        with client.messages.stream(**asked, messages=FRANCE) as stream:
            assert "".join(stream.text_stream) == message.content[0].text
        schema = {"format": {"type": "json_schema", "schema": CITY}}
        bound = client.messages.create(**asked, messages=FRANCE, output_config=schema)
        assert json.loads(bound.content[0].text) == {"city": "Paris"}

        asked["tools"] = [WEATHER | {"input_schema": CITY}]
        [call] = client.messages.create(
            **asked, messages=OSLO, tool_choice={"type": "tool", "name": "get_weather"}
        ).content
        assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        turns = [*OSLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        assert "17" in client.messages.create(**asked, messages=turns).content[0].text
        del asked["tools"]
        with pytest.raises(anthropic.BadRequestError, match="no images"):
            client.messages.create(**asked, messages=[{"role": "user", "content": [{"type": "image", "source": {}}]}])


def test_ollama_and_an_editor(granite_server):
    """This model has FIM tokens but fills in poorly, so it is compared with StarCoder's format, spelt by hand."""
    before, after = "def add(a, b):\n    return", "\n\nprint(add(1, 2))\n"
    options, spelt = {"temperature": 0, "num_predict": 5}, f"<fim_prefix>{before}<fim_suffix>{after}<fim_middle>"
    expected = granite_server.ask("/v1/completions", {"prompt": spelt, **options})[1]
    text, length = expected["choices"][0]["text"], expected["usage"]["prompt_tokens"]
    filled = granite_server.ask("/infill", {"input_prefix": before, "input_suffix": after, **options})[1]
    assert text and (filled["content"], filled["tokens_evaluated"]) == (text, length)
    with pytest.importorskip("ollama").Client(granite_server.url) as client:
        assert client.generate("any", before, suffix=after, options=options).response == text
        assert "Paris" in client.generate("any", FRANCE[0]["content"], system=BRIEF, options=options).response
