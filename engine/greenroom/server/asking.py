"""What the APIs' requests have in common, read into a job. Fields that cannot change the answer are ignored."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from greenroom.chat.conversation import Conversation, Effort, Tool
from greenroom.chat.grammar import reply_grammar
from greenroom.chat.parser import TagParser
from greenroom.chat.prompt import ChatFormat
from greenroom.errors import UserError
from greenroom.generation.answer import Answer
from greenroom.generation.engine import PromptTooLong, check_prompt
from greenroom.generation.prompt_cache import common_length
from greenroom.generation.sampling import Sampling
from greenroom.server.fields import Fields
from greenroom.server.worker import Job, Loaded

STOP_STRINGS, STOP_LENGTH = 16, 256
TOP_LOGPROBS = 20
TOOLS = 512

_EFFORTS: dict[str, Effort] = {
    "none": "none",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


@dataclass(frozen=True)
class Limits:
    """The fields that each API spells in its own way."""

    max_tokens: int | None
    stop_strings: Sequence[str] = ()
    top_logprobs: int | None = None  # None: no log probabilities at all


def chat_job(body: Fields, loaded: Loaded, conversation: Conversation, limits: Limits) -> Job:
    chat, tokenizer = loaded.opened.chat, loaded.opened.tokenizer
    sampling = _sampling(body, loaded)
    # A template may drop the reasoning of earlier replies, so those do not count here.
    said = [message["content"] for message in conversation.messages if message["role"] != "assistant"]
    _refuse_far_too_long("".join(said), loaded)
    prompt = chat.prompt(conversation)
    check_prompt(loaded.engine.model, prompt.ids, loaded.engine.settings.max_context)
    grammar = reply_grammar(conversation, chat.dialect.syntax, prompt.opening, tokenizer)
    guide = loaded.guides.guide(grammar) if grammar else None
    parser = chat.parser(conversation, prompt.opening)
    answer = Answer(parser, tokenizer, chat.stop_tokens, limits.stop_strings, conversation.single_call)
    preamble = partial(_preamble, chat, conversation, prompt.ids)
    return Job(prompt.ids, limits.max_tokens, sampling, answer, guide, limits.top_logprobs, preamble)


def raw_job(body: Fields, loaded: Loaded, prompt: str | list[int], limits: Limits) -> Job:
    tokenizer, sampling = loaded.opened.tokenizer, _sampling(body, loaded)
    if isinstance(prompt, str):
        _refuse_far_too_long(prompt, loaded)
        prompt = tokenizer.encode(prompt)
    check_prompt(loaded.engine.model, prompt, loaded.engine.settings.max_context)
    answer = Answer(TagParser(), tokenizer, tokenizer.stop_tokens, limits.stop_strings)
    return Job(prompt, limits.max_tokens, sampling, answer, None, limits.top_logprobs)


def read_effort(fields: Fields, name: str) -> Effort | None:
    return None if fields.values.get(name) is None else _EFFORTS[fields.choice(name, _EFFORTS)]


def read_stop_strings(body: Fields, name: str) -> list[str]:
    stop = body.values.get(name)
    stops = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if len(stops) > STOP_STRINGS or not all(isinstance(text, str) and len(text) <= STOP_LENGTH for text in stops):
        raise body.invalid(name, f"must be at most {STOP_STRINGS} strings of at most {STOP_LENGTH} characters")
    return stops


def read_tool(fields: Fields, schema: str) -> Tool:
    """`schema` is the API's name for the field that describes the parameters."""
    name = fields.required("name", str)
    if not re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII):
        raise fields.invalid("name", "must be 1 to 128 letters, digits, underscores, dots or dashes")
    parameters = fields.optional(schema, dict) or {"type": "object", "properties": {}}
    return Tool(name, fields.optional("description", str) or "", parameters, bool(fields.optional("strict", bool)))


def read_arguments(text: str) -> dict[str, Any]:
    """Clients send back what the model wrote. A call that was cut short must not spoil the whole conversation."""
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": text}


def with_tools(
    conversation: Conversation, body: Fields, tools: Sequence[Tool], mode: str, names: Sequence[str] = ()
) -> Conversation:
    """`mode` is none, auto or required. `names`, if there are any, are the only tools that a forced call may use."""
    if len(tools) > TOOLS:
        raise body.invalid("tools", f"must be at most {TOOLS}")
    if len({tool.name for tool in tools}) < len(tools):
        raise body.invalid("tools", "must have different names")
    if set(names) - {tool.name for tool in tools} or (mode == "required" and not tools):
        raise body.invalid("tool_choice", "asks for a tool that is not among 'tools'")
    chosen = [tool for tool in tools if not names or tool.name in names]
    if mode == "required":
        return replace(conversation, tools=tools, forced=chosen)
    return replace(conversation, tools=chosen if mode == "auto" else ())


def _preamble(chat: ChatFormat, conversation: Conversation, prompt_ids: Sequence[int]) -> int:
    """How much of the prompt any conversation with these instructions and tools would have."""
    instructions = takewhile(lambda message: message["role"] in ("system", "developer"), conversation.messages)
    try:
        other = chat.prompt(replace(conversation, messages=[*instructions, {"role": "user", "content": "\u2042"}]))
    except UserError:  # a template may refuse what nobody has asked
        return 0
    return common_length(np.array(prompt_ids, np.int32), np.array(other.ids, np.int32))


def _sampling(body: Fields, loaded: Loaded) -> Sampling:
    numbers = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    top_k = body.optional("top_k", int)
    return loaded.opened.sampling.changed(
        **{name: body.optional(name, float) for name in numbers},
        top_k=0 if top_k == -1 else top_k,  # other servers spell "off" both ways
        seed=body.optional("seed", int),
    )


def _refuse_far_too_long(text: str, loaded: Loaded) -> None:
    """Tokenising megabytes takes seconds, so a long text is first judged by its start."""
    context = loaded.engine.settings.max_context
    start = text[: 8 * context]
    # The margin is for the cut, which can change the last few tokens.
    if len(start) < len(text) and (count := len(loaded.opened.tokenizer.encode(start))) > context + 64:
        raise PromptTooLong(
            f"The first {len(start)} of the prompt's {len(text)} characters already make {count} tokens, "
            f"and the context holds {context}. Shorten it, or raise --max-context if the model allows.",
            count,
            context,
        )
