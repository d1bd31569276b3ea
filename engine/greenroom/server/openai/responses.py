"""`/v1/responses`: from a request to a conversation. Nothing is stored, so each request carries all of it."""

from collections.abc import Iterator
from dataclasses import replace

from greenroom.chat.conversation import Conversation, Tool, call
from greenroom.server import conversations, jobs
from greenroom.server.errors import InvalidField, UnsupportedField
from greenroom.server.openai import responses_protocol as protocol
from greenroom.server.openai.common import output_schema, with_tool_choice
from greenroom.server.openai.response_writer import Origin, ResponseWriter
from greenroom.server.openai.responses_protocol import ResponsesRequest, qualified
from greenroom.server.protocol import TextPart, joined, refuse_media
from greenroom.server.validation import Json
from greenroom.server.worker import Job, LoadedModel
from greenroom.server.writer import Writer

_LOCAL_SHELL = Tool(
    "local_shell",
    'Runs a program on the user\'s computer and returns its output. For shell syntax, run ["bash", "-lc", SCRIPT].',
    {
        "type": "object",
        "properties": {
            "command": {"type": "array", "items": {"type": "string"}, "description": "The program, then its arguments"},
            "working_directory": {"type": "string"},
            "timeout_ms": {"type": "integer"},
        },
        "required": ["command"],
    },
    strict=True,  # a client cannot parse an action of any other shape
)


def prepare(request: ResponsesRequest, loaded: LoadedModel) -> tuple[Job, Writer]:
    if not (messages := _messages(request)):
        raise InvalidField("must be a string or a list of at least one item", "input")
    if not (tools := _all_tools(request)):
        if request.tools:
            raise UnsupportedField(f"tools of type {request.tools[0].type[:40]!r}, which run at OpenAI", "tools[0]")
        if request.input and isinstance(last := request.input[-1], protocol.MessageItem):
            refuse_media(last.content, f"input[{len(request.input) - 1}].content")
    schema = output_schema(request, request.text.format)
    conversation = Conversation(messages, schema=schema, effort=request.reasoning.effort)
    conversation = with_tool_choice(conversation, request, [tool for tool, _ in tools])
    conversation = conversations.with_template_variables(conversation, request)
    with_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
    max_tokens = request.max_output_tokens or request.max_tokens
    limits = jobs.Limits(max_tokens, top_logprobs=request.top_logprobs if with_logprobs else None)
    job, origins = jobs.chat_job(request, loaded, conversation, limits), {tool.name: origin for tool, origin in tools}
    return job, ResponseWriter(loaded.opened.model.name, request.echoed, job.sampling, origins)


def _all_tools(request: ResponsesRequest) -> list[tuple[Tool, Origin]]:
    """The request's own, then those that its items add."""
    tools = list(_flattened(request.tools))
    items = (item for item in request.input if isinstance(item, protocol.AdditionalTools | protocol.ToolSearchOutput))
    added = {tool.name: (tool, origin) for item in items for tool, origin in _flattened(item.tools)}
    names = {tool.name for tool, _ in tools}
    return tools + [tool for name, tool in added.items() if name not in names]


def _flattened(tools: protocol.Tools, namespace: str | None = None) -> Iterator[tuple[Tool, Origin]]:
    """Templates know only a flat list of functions. A custom tool becomes one whose only parameter is its text."""
    for tool in tools:
        match tool:
            case protocol.Namespace():
                yield from _flattened(tool.tools, qualified(namespace, tool.name))
            case protocol.ClientToolSearch():
                yield tool.to_tool(tool.parameters), Origin(tool.name, tool.type)
            case protocol.LocalShellTool():
                yield _LOCAL_SHELL, Origin(_LOCAL_SHELL.name, tool.type)
            case protocol.FunctionTool() | protocol.CustomTool():
                parameters = _text_parameter(tool) if isinstance(tool, protocol.CustomTool) else tool.parameters
                function = replace(tool.to_tool(parameters), name=qualified(namespace, tool.name))
                yield function, Origin(tool.name, tool.type, namespace)


def _text_parameter(tool: protocol.CustomTool) -> Json:
    grammar = tool.format.definition
    text = {"type": "string", "description": f"Raw text in this grammar:\n{grammar}" if grammar else "Raw text"}
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def _messages(request: ResponsesRequest) -> list[Json]:
    instructions = joined([TextPart(text=request.instructions)], "", is_system=True)
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def add_call(id: str | None, name: str, arguments: Json) -> None:
        _assistant_turn(messages).setdefault("tool_calls", []).append(call(id, name, arguments))

    for item in request.input:
        match item:
            case protocol.MessageItem(role="assistant"):
                _extend(_assistant_turn(messages), "content", joined(item.content, "\n\n"))
            case protocol.MessageItem():
                messages.append({"role": item.role, "content": joined(item.content, "\n\n", item.role == "system")})
            case protocol.ReasoningItem():
                if reasoning := joined(item.content or item.summary, "\n\n"):
                    _extend(_assistant_turn(messages), "reasoning_content", reasoning)
            case protocol.FunctionCall():
                add_call(item.call_id, item.full_name, conversations.parse_arguments(item.arguments))
            case protocol.CustomToolCall():
                add_call(item.call_id, item.full_name, {"input": item.input})
            case protocol.ToolSearchCall():
                add_call(item.call_id, "tool_search", item.arguments)
            case protocol.LocalShellCall():
                add_call(item.call_id, _LOCAL_SHELL.name, item.action.model_dump(mode="json", exclude_none=True))
            case protocol.CallOutput() | protocol.LocalShellOutput():
                messages.append({"role": "tool", "content": joined(item.output, "\n\n"), "tool_call_id": item.call_id})
            case protocol.ToolSearchOutput():
                names = ", ".join(tool.name for tool, _ in _flattened(item.tools)) or "nothing new"
                messages.append({"role": "tool", "content": f"Now available: {names}.", "tool_call_id": item.call_id})
    return messages


def _assistant_turn(messages: list[Json]) -> Json:
    """Consecutive items of the assistant's are one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _extend(message: Json, field: str, text: str) -> None:
    message[field] = "\n\n".join(filter(None, (message.get(field), text)))
