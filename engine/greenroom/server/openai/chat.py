"""`/v1/chat/completions`. Reasoning goes in `reasoning_content`, as other servers have it."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from greenroom.chat.conversation import Conversation, Effort, call
from greenroom.chat.dialect import END_THINK, THINK
from greenroom.chat.template import Message
from greenroom.generation.reply import Delta, Logprob
from greenroom.server import conversations, jobs
from greenroom.server.errors import InvalidField
from greenroom.server.openai import protocol
from greenroom.server.openai.common import ChoiceWriter, logprob_entries, output_schema, with_tool_choice
from greenroom.server.openai.protocol import ChatCompletionRequest
from greenroom.server.protocol import joined, refuse_media
from greenroom.server.validation import Json
from greenroom.server.worker import Finished, Job, LoadedModel
from greenroom.server.writer import Block, Writer


def prepare(request: ChatCompletionRequest, loaded: LoadedModel) -> tuple[Job, Writer]:
    messages, schema = list(map(_message, request.messages)), output_schema(request, request.response_format)
    tools = [tool.function.to_tool(tool.function.parameters) for tool in request.tools]
    conversation = with_tool_choice(Conversation(messages, schema=schema, effort=_effort(request)), request, tools)
    if not tools and messages[-1]["role"] == "user":
        refuse_media(request.messages[-1].content, f"messages[{len(messages) - 1}].content")
    conversation = conversations.with_template_variables(conversation, request)
    if request.continue_final_message or not request.add_generation_prompt:
        if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
            problem = "must end in an assistant's message without calls, if that is to be continued"
            raise InvalidField(problem, "messages")
        conversation = conversations.with_final_message_continued(conversation)
    with_logprobs, top = request.logprobs or request.n_probs > 0, request.top_logprobs or request.n_probs
    if top and not with_logprobs:
        raise InvalidField("needs 'logprobs' to be true", "top_logprobs")
    max_tokens = request.max_completion_tokens or request.max_tokens
    limits = jobs.Limits(max_tokens, request.stop, top if with_logprobs else None, request.n)
    writer = _ChatWriter(loaded.opened.model.name, request, with_logprobs)
    return jobs.chat_job(request, loaded, conversation, limits), writer


def _effort(request: ChatCompletionRequest) -> Effort | None:
    """Some clients use the fields of the Responses API or of Anthropic's here."""
    if request.thinking.type == "disabled" or request.reasoning.enabled is False:
        return "none"
    return request.reasoning_effort or request.reasoning.effort


def _message(message: protocol.Message) -> Message:
    result: Json = {"role": message.role, "content": joined(message.content, "", message.role == "system")}
    if isinstance(message, protocol.ToolMessage):
        result["tool_call_id"] = message.tool_call_id
    if isinstance(message, protocol.AssistantMessage):
        if reasoning := message.reasoning_content or message.reasoning:
            result["reasoning_content"] = reasoning
        if message.tool_calls:
            result["tool_calls"] = list(map(template_call, message.tool_calls))
    return result


def template_call(tool_call: protocol.ToolCall) -> Json:
    if isinstance(arguments := tool_call.function.arguments, str):
        arguments = conversations.parse_arguments(arguments)
    return call(tool_call.id, tool_call.function.name, arguments)


class _ChatWriter(ChoiceWriter):
    prefix = "chatcmpl-"
    kinds = "chat.completion", "chat.completion.chunk"
    last_chunk: ClassVar[Json] = {"delta": {}}
    _last_call = -1

    def __init__(self, model: str, request: ChatCompletionRequest, with_logprobs: bool) -> None:
        super().__init__(model, request, with_logprobs)
        self._format = request.reasoning_format
        self._thinking = False

    def events(self, update: Iterable[Delta | Finished]) -> Iterator[Json]:
        return super().events(self._inline(update) if self._format in ("none", "deepseek-legacy") else update)

    def _inline(self, update: Iterable[Delta | Finished]) -> Iterator[Delta | Finished]:
        """The reasoning as part of the content, between its tags."""
        for item in update:
            thought = item.text if isinstance(item, Delta) and item.kind == "reasoning" else ""
            if bool(thought) != self._thinking and isinstance(item, Delta):
                self._thinking = bool(thought)
                yield Delta("text", f"{THINK}\n" if thought else f"\n{END_THINK}\n\n")
            if thought:
                yield Delta("text", thought)
            if not thought or self._format != "none":
                yield item

    def begin(self) -> Iterator[Json]:
        yield self.chunk({"delta": {"role": "assistant", "content": ""}})

    def block_start(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            self._last_call += 1
            yield self.chunk({"delta": {"tool_calls": [{"index": self._last_call, **_tool_call(block)}]}})

    def block_delta(self, block: Block, delta: Delta) -> Iterator[Json]:
        if block.kind == "call":
            more = {"index": self._last_call, "function": {"arguments": delta.text}}
            yield self.chunk({"delta": {"tool_calls": [more]}})
        elif block.kind == "reasoning":
            yield self.chunk({"delta": {"reasoning_content": delta.text}})
        else:
            yield self.chunk({"delta": {"content": delta.text}, "logprobs": self._logprobs(delta.logprobs)})

    def close_choice(self) -> Json:
        self._last_call, self._thinking = -1, False
        content = "".join(block.text for block in self.blocks if block.kind == "text")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := "".join(block.text for block in self.blocks if block.kind == "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [_tool_call(block) for block in self.blocks if block.kind == "call"]:
            message |= {"content": content or None, "tool_calls": calls}
        logprobs = self._logprobs(token for block in self.blocks for token in block.logprobs)
        return {"message": message, "logprobs": logprobs}

    def _logprobs(self, tokens: Iterable[Logprob]) -> Json | None:
        return {"content": logprob_entries(tokens), "refusal": None} if self.with_logprobs else None


def _tool_call(block: Block) -> Json:
    return {"id": f"call_{block.key}", "type": "function", "function": {"name": block.name, "arguments": block.text}}
