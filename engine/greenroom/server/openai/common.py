"""What OpenAI's APIs share: output formats, tool choice, log probabilities and choices."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from greenroom.chat.conversation import Conversation, Schema, Tool
from greenroom.generation.reply import Logprob
from greenroom.server.conversations import with_tools
from greenroom.server.error_bodies import openai_error
from greenroom.server.errors import ApiError
from greenroom.server.openai.protocol import (
    ChatCompletionRequest,
    ChoiceRequest,
    ForcedTool,
    Format,
    NestedAllowedTools,
    NestedFormat,
)
from greenroom.server.openai.responses_protocol import ResponsesRequest
from greenroom.server.protocol import ApiRequest
from greenroom.server.validation import Json
from greenroom.server.worker import Finished
from greenroom.server.writer import Writer, new_id


def output_schema(request: ApiRequest, format: Format | NestedFormat) -> Schema | None:
    """llama.cpp also takes a schema at the top of the request."""
    if isinstance(format, NestedFormat):
        return format.json_schema.schema_
    if format.type == "text":
        return request.json_schema
    return request.json_schema or {"type": "object"} if format.schema_ is None else format.schema_


def with_tool_choice(
    conversation: Conversation, request: ChatCompletionRequest | ResponsesRequest, tools: Sequence[Tool]
) -> Conversation:
    choice = request.tool_choice
    if isinstance(choice, ForcedTool):
        return with_tools(replace(conversation, single_call=True), tools, "required", [choice.full_name])
    conversation = replace(conversation, single_call=not request.parallel_tool_calls)
    if isinstance(choice, str):
        return with_tools(conversation, tools, choice)
    allowed = choice.allowed_tools if isinstance(choice, NestedAllowedTools) else choice
    return with_tools(conversation, tools, allowed.mode, [tool.full_name for tool in allowed.tools])


def token_text(token: Logprob) -> str:
    return token.token_bytes.decode(errors="backslashreplace")


def logprob_entries(tokens: Iterable[Logprob]) -> list[Json]:
    def entry(token: Logprob) -> Json:
        return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.token_bytes)}

    return [{**entry(token), "top_logprobs": [entry(other) for other in token.top]} for token in tokens]


class ChoiceWriter(Writer):
    """The frame that completions and chat completions share: the choices, one after another, and the usage."""

    terminator = b"data: [DONE]\n\n"
    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # the `object` of the response, and of a chunk
    last_chunk: ClassVar[Json]  # its choice's fields, beside the finish reason

    def __init__(self, model: str, request: ChoiceRequest, with_logprobs: bool) -> None:
        super().__init__(model)
        self.with_logprobs = with_logprobs
        self._with_usage = request.stream_options.include_usage
        self._count = request.n
        self._choices: list[Json] = []
        self._finished: list[Finished] = []
        self._head = {"id": new_id(self.prefix), "object": self.kinds[1], "created": self.created, "model": model}

    def chunk(self, fields: Json) -> Json:
        chunk = {**self._head, "choices": [self._choice(fields)]}
        return {**chunk, "usage": None} if self._with_usage else chunk

    @abstractmethod
    def close_choice(self) -> Json:
        """The unstreamed fields of the choice that `blocks` holds. What comes next belongs to another."""

    def response(self, finished: Finished) -> Json:
        return {**self._head, "object": self.kinds[0], "choices": self._choices, "usage": _usage(self._finished)}

    def end(self, finished: Finished) -> Iterator[Json]:
        yield self.chunk({**self.last_chunk, "finish_reason": finished.reason})
        self._choices.append(self._choice({**self.close_choice(), "finish_reason": finished.reason}))
        self._finished.append(finished)
        self.blocks = []
        if len(self._choices) < self._count:
            yield from self.begin()
        elif self._with_usage:
            yield {**self._head, "choices": [], "usage": _usage(self._finished)}

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield openai_error(error)

    def _choice(self, fields: Json) -> Json:
        return {"index": len(self._choices), "logprobs": None, "finish_reason": None, **fields}


def _usage(choices: Sequence[Finished]) -> Json:
    """The prompt counts once."""
    first, reply_tokens = choices[0], sum(choice.reply_tokens for choice in choices)
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": reply_tokens,
        "total_tokens": first.prompt_tokens + reply_tokens,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)},
    }
