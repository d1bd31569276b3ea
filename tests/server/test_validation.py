"""The error body for each kind of invalid field, and the values that are let through."""

import pytest

from greenroom.server.anthropic.protocol import MessagesRequest
from greenroom.server.errors import ApiError
from greenroom.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from greenroom.server.openai.responses_protocol import ResponsesRequest
from greenroom.server.validation import validate

USER = {"role": "user", "content": "Hi"}
VALID = {"messages": [USER], "max_tokens": 8}


def refusal(schema, body):
    with pytest.raises(ApiError) as caught:
        validate(schema, body)
    return caught.value.status, caught.value.code, caught.value.param, str(caught.value)


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"messages": None}, "messages", "must be a list of at least one message"),
        ({"messages": [USER, None]}, "messages[1]", "must be an object"),
        ({"messages": [{}]}, "messages[0].role", "must be one of system, developer, user, assistant, tool"),
        ({"messages": [USER | {"content": [{}]}]}, "messages[0].content[0].text", "is missing. It must be a string"),
        ({"tools": {}}, "tools", "must be a list"),
        ({"tools": [{}]}, "tools[0].function.name", "is missing. It must be a string"),
        ({"stream": 1}, "stream", "must be true or false"),
        ({"temperature": "1"}, "temperature", "must be a number"),
        ({"seed": True}, "seed", "must be a whole number"),
        ({"max_tokens": None, "n_predict": 1.5}, "max_tokens", "must be a whole number"),
        ({"top_logprobs": 21}, "top_logprobs", "must be 0 to 20"),
        ({"stop": ["a", 1]}, "stop", "must be at most 64 strings of at most 256 characters"),
        (
            {"response_format": {"type": "json_schema"}},
            "response_format.json_schema.schema",
            "is missing. It must be an object",
        ),
    ],
)
def test_an_invalid_field_is_named_by_its_path(fields, param, problem):
    assert refusal(ChatCompletionRequest, VALID | fields) == (400, "invalid_value", param, f"'{param}' {problem}.")


@pytest.mark.parametrize(
    ("schema", "fields", "param", "feature"),
    [
        (CompletionRequest, {"prompt": "Hi", "best_of": 2}, "best_of", "picking the best of several replies"),
        (ResponsesRequest, {"input": "Hi", "n_cmpl": 2}, "n", "more than one choice on this route"),
        (ChatCompletionRequest, {"tools": [{"type": "custom"}]}, "tools[0]", "tools other than functions"),
        (ResponsesRequest, {"input": [USER, {"type": "other"}]}, "input[1]", "items of type 'other'"),
        (MessagesRequest, {"container": "a"}, "container", "containers"),
    ],
)
def test_an_unsupported_field_is_refused(schema, fields, param, feature):
    message = f"This server does not support {feature}. Leave '{param}' out."
    assert refusal(schema, VALID | fields) == (400, "unsupported_parameter", param, message)


def test_null_unknown_and_overridden_fields_are_ignored():
    fields = {"stream": None, "other": 1, "max_tokens": 0, "max_completion_tokens": 5.0}
    request = validate(ChatCompletionRequest, VALID | fields)
    assert (request.stream, request.max_tokens, request.max_completion_tokens) == (False, None, 5)
