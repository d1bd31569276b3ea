"""Replies in Anthropic's shapes."""

import json
from collections.abc import Iterable, Iterator

from greenroom.generation.reply import Delta
from greenroom.server.error_bodies import anthropic_error
from greenroom.server.errors import ApiError
from greenroom.server.validation import Json
from greenroom.server.worker import Finished
from greenroom.server.writer import Block, Writer, new_id

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    names_events = True

    def __init__(self, model: str, prompt_tokens: int, with_thinking: bool) -> None:
        super().__init__(model)
        self._prompt_tokens = prompt_tokens
        self._with_thinking = with_thinking
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def events(self, update: Iterable[Delta | Finished]) -> Iterator[Json]:
        """Some models cannot stop reasoning, and a client that asked for none takes the first block as the answer."""
        unasked = "" if self._with_thinking else "reasoning"
        return super().events(item for item in update if isinstance(item, Finished) or item.kind != unasked)

    def begin(self) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": {**self._head, **empty, "usage": _usage(self._prompt_tokens, 0, 0)}}

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def block_start(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def block_delta(self, block: Block, delta: Delta) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: delta.text}}

    def block_stop(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": _content(block)["signature"]}
            yield {"type": "content_block_delta", "index": block.index, "delta": signed}
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, finished: Finished) -> Iterator[Json]:
        usage = _usage(finished.prompt_tokens, finished.cached_tokens, finished.reply_tokens)
        yield {"type": "message_delta", "delta": _ending(finished), "usage": usage}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield anthropic_error(error)

    def response(self, finished: Finished) -> Json:
        usage = _usage(finished.prompt_tokens, finished.cached_tokens, finished.reply_tokens)
        return {
            **self._head,
            "content": [_content(block) for block in self.blocks],
            **_ending(finished),
            "usage": usage,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # clients drop thinking that has no signature; this one is never checked
        return {"type": "thinking", "thinking": block.text, "signature": block.key if block.pieces else ""}
    return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": _input(block.text)}


def _input(arguments: str) -> Json:
    """Empty, if the model wrote no valid object."""
    try:
        parsed = json.loads(arguments, parse_constant=str)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _ending(finished: Finished) -> Json:
    cut = "model_context_window_exceeded" if finished.context_full else "max_tokens"
    reason = {"stop": "end_turn", "length": cut, "tool_calls": "tool_use"}[finished.reason]
    return {"stop_reason": "stop_sequence" if finished.stop_string else reason, "stop_sequence": finished.stop_string}


def _usage(prompt_tokens: int, cached_tokens: int, reply_tokens: int) -> Json:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": reply_tokens,
    }
