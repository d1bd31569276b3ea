import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.chat.conversation import Conversation, Tool, call
from greenroom.chat.tool_calls import HELD_CHARACTERS
from tests.support import parsing
from tests.support.dialects import NAMES, Speaker
from tests.support.parsing import parse

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"$ref": "#/$defs/items"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": ["1", "2"]},
    "loop": {"$ref": "#/properties/loop"},
}
TOOLS = [Tool("f", "", {"type": "object", "properties": PROPERTIES, "$defs": {"items": {"type": "array"}}})]
JSON_CALL = '<tool_call>\n{"name": "f", "arguments": {"text": "é"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=f>\n<parameter=text>\né\n</parameter>\n</function>\n</tool_call>"
LIST_CALL = '<|tool_call|>[{"name": "f", "arguments": {"text": "é"}}]'
CALLS = {"json": JSON_CALL, "xml": XML_CALL, "list": LIST_CALL}
CALLED = [("call", "f"), ("arguments", '{"text": "é"}'), ("call_end", "")]
FRAGMENTS = [
    *CALLS.values(),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<function=f>", "</function>"),
    *("<parameter=text>", "<parameter=count>", "</parameter>", '{"name": "f", "arguments": {', '"name": "f"'),
    *("<|start|>assistant", "<|channel|>analysis", "<|channel|>final", " to=functions.f", "<|message|>", "<|end|>"),
    *("```", "~~~", *'\n\n `<{}[],"\\1é語🙂'),
]


def parser_for(syntax, opening="answer", tools=TOOLS):
    return parsing.parser_for(syntax, opening, tools)


@pytest.mark.parametrize("syntax", ["json", "xml", "list", "harmony"])
@settings(derandomize=True, deadline=None, max_examples=250)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=16).map("".join),
    st.sampled_from(["thinking", "free", "answer"]),
    st.lists(st.integers(1, 9), min_size=1, max_size=6),
    st.booleans(),
)
def test_the_result_does_not_depend_on_where_the_stream_is_cut(syntax, text, opening, cuts, cut):
    whole = parse(parser_for(syntax, opening), text, cut=cut)
    assert parse(parser_for(syntax, opening), text, cuts, cut) == whole
    assert parse(parser_for(syntax, opening), text, [1], cut) == whole
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(said for _, said in whole).encode().decode()


@pytest.mark.parametrize("name", NAMES)
def test_what_a_template_writes_for_a_turn_is_parsed_back(name):
    speaker = Speaker(name)
    arguments = {
        "text": ' 12\n\t"語"</parameter> \\n\n',
        "count": 3,
        "flag": True,
        "items": [{"a": None}],
        "level": "2",
    }
    made = [call("a", "f", arguments), call("b", "f", {"maybe": None})][: 1 if name == "gpt-oss" else 2]
    asked = Conversation([{"role": "user", "content": "Go"}], TOOLS)
    prompt = speaker.chat.prompt(asked)
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm 🙂", "tool_calls": made}
    result = {"role": "tool", "content": "Done"}
    whole = speaker.spelt(speaker.chat.prompt(Conversation([*asked.messages, turn, result], TOOLS)).ids)
    reply = re.split(r"<\|(?:im_end|end_of_text|call)\|>", whole.removeprefix(speaker.spelt(prompt.ids)))[0]

    pieces = parse(speaker.chat.parser(asked, prompt.opening), reply, [1])
    thought = [] if prompt.opening == "answer" else [("reasoning", "Hm 🙂")]
    calls = [[("call", "f"), ("arguments", it["function"]["arguments"]), ("call_end", "")] for it in made]
    found = [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in pieces]
    assert found == thought + [piece for pieces in calls for piece in pieces]


@pytest.mark.parametrize("syntax", CALLS)
def test_call_syntax_in_reasoning_or_code_is_not_a_call(syntax):
    made = CALLS[syntax]
    assert parse(parser_for(syntax, "thinking"), f"Try {made}\n</think>\n\nNo.") == [
        ("reasoning", f"Try {made}"),
        ("text", "No."),
    ]
    for code in (f"```xml\n{made}\n```", f"1. ~~~\n{made}\n~~~", f"````\n```\n{made}\n````", f"Use `{made}`"):
        assert parse(parser_for(syntax), code) == [("text", code)]
        if not code.startswith("Use"):
            assert parse(parser_for(syntax), f"{code}\n\n{made}\n") == [("text", code), *CALLED]
    assert parse(parser_for(syntax, tools=[]), made) == [("text", made)]
    assert parse(parser_for(syntax), "A <tool_call> tag.\n") == [("text", "A <tool_call> tag.\n")]


@pytest.mark.parametrize(
    ("parameter", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "true", "true"),
        ("count", "7.0", 7),
        ("count", "seven", "seven"),
        ("count", "NaN", "NaN"),
        ("flag", "False", False),
        ("maybe", "7", "7"),
        ("maybe", "null", None),
        ("items", '["é"]', ["é"]),
        ("loop", "7", 7),
        ("unknown", "{}", {}),
    ],
)
def test_xml_values_are_typed_by_the_schema(parameter, written, value):
    reply = XML_CALL.replace("text", parameter).replace("é", written)
    assert parse(parser_for("xml"), reply)[1] == ("arguments", json.dumps({parameter: value}, ensure_ascii=False))


@pytest.mark.parametrize(
    ("syntax", "reply"),
    [
        ("json", '<tool_call>{"arguments": {"text": "é"}, "name": "f"}</tool_call>'),
        ("json", '<tool_call>{"name": "f", "arguments": "{\\"text\\": \\"é\\"}"}'),
        ("list", '<tool_call>[{"name":"f","arguments":{"text": "é"}, "id": {}}]'),
        ("xml", XML_CALL.replace("</parameter>\n", "")),
        ("xml", XML_CALL.removesuffix("</function>\n</tool_call>")),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"text": "é"}'),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"text": "é"}'),
    ],
)
def test_other_spellings_of_a_call(syntax, reply):
    assert parse(parser_for(syntax, "free"), reply) == CALLED


@pytest.mark.parametrize("syntax", CALLS)
def test_long_arguments_flow_before_the_call_ends_and_a_cut_one_stays_unclosed(syntax):
    parser, begun = parser_for(syntax), CALLS[syntax].partition("é")[0]
    assert parser.feed(begun.encode() + b"x" * HELD_CHARACTERS) == [
        ("call", "f"),
        ("arguments", '{"text": "' + "x" * HELD_CHARACTERS),
    ]
    assert parser.feed(b"so far") == [("arguments", "so far")]
    assert parser.end(cut=True) == []
    assert parse(parser_for(syntax), begun, cut=True) == [("text", begun)]


def test_harmony_goes_by_channels_and_by_real_tokens_only():
    reply = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    assert parse(parser_for("harmony", "free"), reply) == [("reasoning", "Hm"), ("text", "Yes")]
    parser = parser_for("harmony")
    assert parser.feed(reply.encode()) == [("text", reply)]
