"""The replies of `/v1/responses`: an item for each block, and numbered events."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Literal, NamedTuple

from greenroom.generation.reply import Delta
from greenroom.generation.sampling import Sampling
from greenroom.server.conversations import parse_arguments
from greenroom.server.errors import ApiError
from greenroom.server.openai.common import logprob_entries
from greenroom.server.openai.responses_protocol import ShellAction
from greenroom.server.validation import Json, validate
from greenroom.server.worker import Finished
from greenroom.server.writer import Block, Writer, new_id

_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    type: Literal["function", "custom", "tool_search", "local_shell"] = "function"
    namespace: str | None = None


class ResponseWriter(Writer):
    names_events = True

    def __init__(self, model: str, echoed: Json, sampling: Sampling, origins: Mapping[str, Origin]) -> None:
        super().__init__(model)
        self._origins = origins
        self._numbers = count()
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": model,
            **echoed,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("previous_response_id", "error", "incomplete_details", "usage")),
            "status": "in_progress",
            "output": [],
        }

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._head)
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[Json]:
        """An event, since a client that times out between events may never see a comment."""
        yield self._event("in_progress", response=self._head)

    def block_start(self, block: Block) -> Iterator[Json]:
        empty: Json = {} if block.kind == "call" else {"content": []}
        item = {**self._item(block), "status": "in_progress", **empty}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def block_delta(self, block: Block, delta: Delta) -> Iterator[Json]:
        if block.kind == "text":
            yield self._about(block, "output_text.delta", delta=delta.text, logprobs=logprob_entries(delta.logprobs))
        elif block.kind == "reasoning":
            yield self._about(block, "reasoning_text.delta", delta=delta.text)
        elif self._origin(block).type == "function":
            yield self._about(block, "function_call_arguments.delta", delta=delta.text)

    def block_stop(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if block.kind == "text":
            yield self._about(block, "output_text.done", text=block.text, logprobs=logprob_entries(block.logprobs))
        elif block.kind == "reasoning":
            yield self._about(block, "reasoning_text.done", text=block.text)
        elif self._origin(block).type == "custom":
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif self._origin(block).type == "function":
            yield self._about(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        if block.kind != "call":
            yield self._about(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end(self, finished: Finished) -> Iterator[Json]:
        response = self.response(finished)
        yield self._event(response["status"], response=response)

    def failed(self, error: ApiError) -> Iterator[Json]:
        reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        output = [self._item(block) for block in self.blocks]
        yield self._event("failed", response={**self._head, "status": "failed", "error": reason, "output": output})

    def response(self, finished: Finished) -> Json:
        cut = finished.reason == "length"
        return {
            **self._head,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": finished.prompt_tokens,
                "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": finished.reply_tokens,
                "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
                "total_tokens": finished.prompt_tokens + finished.reply_tokens,
            },
        }

    def _origin(self, block: Block) -> Origin:
        return self._origins.get(block.name) or Origin(block.name)

    def _item(self, block: Block) -> Json:
        item: Json = {
            "id": _PREFIXES[block.kind] + block.key,
            "status": "completed" if block.complete else "incomplete",
        }
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        name, kind, namespace = self._origin(block)
        item["call_id"] = f"call_{block.key}"
        if kind == "tool_search":
            return {**item, "type": "tool_search_call", "execution": "client", "arguments": parse_arguments(block.text)}
        if kind == "local_shell":
            return {**item, "type": "local_shell_call", "action": _shell_action(block.text)}
        item |= {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            text = parse_arguments(block.text).get("input")
            return {**item, "type": "custom_tool_call", "input": text if isinstance(text, str) else block.text}
        return {**item, "type": "function_call", "arguments": block.text}

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, kind: str, /, **fields: object) -> Json:
        place: Json = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=_PREFIXES[block.kind] + block.key, output_index=block.index, **place, **fields)


def _shell_action(arguments: str) -> Json:
    """Until the arguments are complete, the command is empty, so that no client runs a part of it."""
    try:
        action = validate(ShellAction, parse_arguments(arguments))
    except ApiError:
        action = ShellAction(command=())
    return {"type": "exec", "env": {}, **action.model_dump(mode="json", exclude_none=True)}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprob_entries(block.logprobs)}
