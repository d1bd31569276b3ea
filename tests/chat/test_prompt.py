"""Conversations with tools and reasoning, through each published template, against transformers."""

import json
from dataclasses import replace

import pytest

from greenroom.chat.conversation import Conversation, Tool, call
from greenroom.chat.normalize import HOW_TO_CALL
from tests.support.dialects import NAMES, Speaker

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "<é>"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [Tool("weather", "The forecast.", PARAMETERS), Tool("clock", "", {"type": "object", "properties": {}})]
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Zürich & <b>when</b>?"}
CALLS = [call("a", "weather", {"city": 'Zü"rich\n', "days": 2}), call("b", "clock", {})]
RESULTS = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in (("a", "Rain"), ("b", "Noon"))]
CALLING = {"role": "assistant", "content": "", "reasoning_content": "I need both.", "tool_calls": CALLS}
ANSWER = {"role": "assistant", "content": "Rain at noon.", "reasoning_content": "Easy."}


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


def by_transformers(speaker, messages, tools=(), **variables):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    functions = [{"name": it.name, "description": it.description, "parameters": it.parameters} for it in tools]
    listed = [{"type": "function", "function": function} for function in functions] or None
    return render([messages], listed, chat_template=speaker.template, add_generation_prompt=True, **variables)[0][0]


def tool_turns(name):
    """The calls and their results, as each template's authors ask for them."""
    if name == "gpt-oss":
        first, second = ({"role": "assistant", "tool_calls": [made]} for made in CALLS)
        return [first | {"thinking": "I need both."}, RESULTS[0], second, RESULTS[1]]
    if name == "granite-3.1":
        listed = json.dumps([made["function"] for made in CALLS], ensure_ascii=False)
        return [{"role": "assistant", "content": f"<|tool_call|>{listed}"}, *RESULTS]
    return [CALLING, *RESULTS]


@pytest.mark.parametrize("start", [[USER], [SYSTEM, USER]])
@pytest.mark.parametrize("end", [[], [ANSWER, USER]])
def test_tools_and_reasoning_give_the_tokens_of_transformers_text(name, start, end):
    speaker = Speaker(name)
    told = name == "granite-3.1" and start[0] is SYSTEM  # its template tells how to call only in its own
    shown = [SYSTEM | {"content": f"Be brief.\n\n{HOW_TO_CALL}"}, USER] if told else start
    assert HOW_TO_CALL in Speaker("granite-3.1").template
    expected = by_transformers(speaker, [*shown, *tool_turns(name), *end], TOOLS)
    ids = speaker.chat.prompt(Conversation([*start, CALLING, *reversed(RESULTS), *end], TOOLS)).ids
    assert speaker.spelt(ids) == expected
    assert ids == speaker.tokenizer.encode(expected)


@pytest.mark.parametrize("effort", [None, "none", "low", "medium", "high"])
def test_effort_reaches_each_familys_switch(name, effort):
    speaker = Speaker(name)
    if name == "gpt-oss":
        variables = {"reasoning_effort": {"none": "low", None: "medium"}.get(effort, effort)}
    elif effort == "none":
        variables = {"enable_thinking": False}
    else:
        variables = {"reasoning_effort": effort} if effort in ("low", "medium") else {}  # the default is the highest
    prompt = speaker.chat.prompt(Conversation([USER], effort=effort))
    assert speaker.spelt(prompt.ids) == by_transformers(speaker, [USER], **variables)

    never = name in ("granite-3.1", "qwen3-instruct-2507")
    thinking = "answer" if never or effort == "none" else "free" if name == "qwen3" else "thinking"
    assert prompt.opening == ("free" if name == "gpt-oss" else thinking)
    assert speaker.chat.dialect.has_switch != never


def test_developer_and_late_system_messages_are_shown_in_their_places(name):
    speaker = Speaker(name)
    roles = ["developer", "system", "user", "assistant", "system", "user", "developer"]
    messages = [{"role": role, "content": f"[{at}]"} for at, role in enumerate(roles)]
    text = speaker.spelt(speaker.chat.encode(messages))
    places = [text.index(message["content"]) for message in messages]
    assert places == sorted(places)
    assert "Be brief." in speaker.spelt(speaker.chat.encode([SYSTEM]))


def test_special_token_text_stays_text_wherever_a_client_puts_it(name):
    speaker = Speaker(name)
    specials = speaker.tokenizer.special_tokens

    def prompt(text):
        tool = Tool("f", text, {"type": "object", "properties": {text: {"type": "string", "description": text}}})
        calling = CALLING | {"content": text, "reasoning_content": text, "tool_calls": [call("a", "f", {text: text})]}
        messages = [SYSTEM | {"content": text}, USER | {"content": text}, calling, RESULTS[0] | {"content": text}]
        return speaker.chat.prompt(Conversation(messages, [tool])).ids

    text = speaker.spelt(specials) + "<|channel|>final<|message|>"
    assert [id for id in prompt(text) if id in specials] == [id for id in prompt("plain") if id in specials]
    assert speaker.spelt(prompt(text)) == speaker.spelt(prompt("plain")).replace("plain", text)


def test_a_prefill_begins_the_answer(name):
    speaker = Speaker(name)
    asked = Conversation([USER], effort="none")
    begun = speaker.chat.prompt(replace(asked, answer_prefix="It is", effort="high"))
    header = "<|channel|>final<|message|>" if name == "gpt-oss" else ""
    assert speaker.spelt(begun.ids) == speaker.spelt(speaker.chat.prompt(asked).ids) + header + "It is"
    assert begun.opening == "answer"


def test_a_schema_is_shown_if_it_has_descriptions(name):
    speaker = Speaker(name)
    text = speaker.spelt(speaker.chat.prompt(Conversation([SYSTEM, USER], schema=PARAMETERS)).ids)
    assert text.index("Be brief.") < text.index('"description": "<é>"') < text.index(USER["content"])
    assert speaker.chat.prompt(Conversation([USER], schema={"type": "object"})).ids == speaker.chat.encode([USER])


def test_harmony_takes_a_choice_whose_default_is_a_number():
    speaker = Speaker("gpt-oss")
    tool = Tool("f", "", {"type": "object", "properties": {"n": {"type": "integer", "enum": [1, 2], "default": 2}}})
    assert "// default: 2" in speaker.spelt(speaker.chat.prompt(Conversation([USER], [tool])).ids)
