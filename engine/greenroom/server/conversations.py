"""The steps that every API takes to build a `Conversation` from its request."""

from collections.abc import Sequence
from dataclasses import replace

from greenroom.chat.conversation import Conversation, Tool
from greenroom.chat.dialect import END_THINK, THINK
from greenroom.server.errors import InvalidField
from greenroom.server.protocol import TemplateFields
from greenroom.server.request_body import parse_json
from greenroom.server.validation import Json

MAX_TOOLS = 512


def with_template_variables(conversation: Conversation, request: TemplateFields) -> Conversation:
    """Applies `chat_template_kwargs`, and the other fields that switch reasoning."""
    kwargs, think = request.chat_template_kwargs, request.think
    switch = next((it for it in (kwargs.enable_thinking, request.enable_thinking, think) if isinstance(it, bool)), None)
    effort = None if switch and conversation.effort == "none" else conversation.effort
    effort = effort or kwargs.reasoning_effort or (think if isinstance(think, str) else None)
    variables = dict(kwargs.model_extra or {})
    if switch:
        variables["enable_thinking"] = True
    if conversation.tools:  # or an agent's whole last turn would be prefilled again, without its reasoning
        variables.setdefault("preserve_thinking", True)
    return replace(conversation, effort="none" if switch is False else effort, variables=variables)


def with_final_message_continued(conversation: Conversation) -> Conversation:
    *earlier, last = conversation.messages
    reasoning, answer = last.get("reasoning_content", ""), last["content"]
    if not reasoning and answer.lstrip().startswith(THINK):
        reasoning, _, answer = (part.lstrip("\n") for part in answer.lstrip().removeprefix(THINK).partition(END_THINK))
    reasoning = reasoning.rstrip("\n") if answer else reasoning
    return replace(conversation, messages=earlier, answer_prefix=answer, reasoning_prefix=reasoning)


def with_tools(conversation: Conversation, tools: Sequence[Tool], mode: str, names: Sequence[str] = ()) -> Conversation:
    """`mode` is none, auto or required. `names`, if there are any, are the only tools that the reply may call."""
    if len(tools) > MAX_TOOLS:
        raise InvalidField(f"must be at most {MAX_TOOLS}", "tools")
    if len({tool.name for tool in tools}) < len(tools):
        raise InvalidField("must have different names", "tools")
    if set(names) - {tool.name for tool in tools} or (mode == "required" and not tools):
        raise InvalidField("asks for a tool that is not among 'tools'", "tool_choice")
    chosen = [tool for tool in tools if not names or tool.name in names]
    if mode == "required":
        return replace(conversation, tools=tools, forced=chosen)
    return replace(conversation, tools=chosen if mode == "auto" else ())


def parse_arguments(text: str) -> Json:
    """Clients send back what the model wrote. A call that was cut short must not spoil the whole conversation."""
    try:
        arguments = parse_json(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": text}
