"""What the APIs' requests have in common, read into a job. Fields that cannot change the answer are ignored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from greenroom.chat.conversation import Conversation, Effort, Schema, Tool
from greenroom.chat.dialect import END_THINK, THINK, Opening
from greenroom.chat.grammar import lazy_grammars, reply_grammar, without_patterns
from greenroom.chat.parser import TagParser
from greenroom.chat.prompt import ChatFormat, Prompt
from greenroom.errors import UserError
from greenroom.generation.answer import Answer
from greenroom.generation.engine import PromptTooLong, check_prompt
from greenroom.generation.guide import Guide
from greenroom.generation.sampling import Sampling, default_sampling
from greenroom.generation.steering import Budget, Steering
from greenroom.kvcache.prompt_cache import common_length
from greenroom.server.fields import Fields
from greenroom.server.guards import parse_json
from greenroom.server.worker import Job, Loaded

STOP_STRINGS, STOP_LENGTH = 64, 256
TOP_LOGPROBS = 20
TOOLS = 512
COUNTED_TOKENS = 2**19  # the most that a request may have counted, if the context is less

_CHUNK = 2**16  # characters
_LONGEST_TOKENS = 32  # characters, on average. Only white space has more, and it is slow to count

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
    opened, context = loaded.opened, loaded.engine.settings.max_context
    chat, tokenizer, budget = opened.chat, opened.tokenizer, _budget(body)
    prompt = bounded_prompt(loaded, conversation, context)
    check_prompt(loaded.engine.model, prompt.ids, context)
    reasons = prompt.opening != "answer"
    sampling = _sampling(body, default_sampling(opened.file.metadata, reasons))
    guide = _guide(loaded, conversation, prompt.opening)
    lazy = {} if guide else _lazy_guides(loaded, conversation.tools)
    steering = None
    if reasons or lazy:
        steering = Steering(chat, tokenizer, opened.model.vocab, conversation, prompt.opening, budget, lazy)
    parser, ends = chat.parser(conversation, prompt.opening), () if _endless(body, guide) else chat.stop_tokens
    answer = Answer(parser, tokenizer, ends, limits.stop_strings, conversation.single_call)
    preamble = partial(_preamble, chat, conversation, prompt.ids)
    return Job(prompt.ids, limits.max_tokens, sampling, answer, guide, limits.top_logprobs, preamble, steering)


def raw_job(body: Fields, loaded: Loaded, prompt: str | list[int], limits: Limits, schema: Schema | None) -> Job:
    tokenizer, sampling = loaded.opened.tokenizer, _sampling(body, loaded.opened.sampling)
    context = loaded.engine.settings.max_context
    if isinstance(prompt, str):
        _refuse_far_too_long(loaded, context, prompt)
        prompt = tokenizer.encode(prompt)
    check_prompt(loaded.engine.model, prompt, context)
    grammar = reply_grammar(Conversation((), schema=schema), None, "answer", tokenizer)
    guide = _tried(loaded, [grammar])[0] if grammar else None
    answer = Answer(TagParser(), tokenizer, () if _endless(body, guide) else tokenizer.stop_tokens, limits.stop_strings)
    return Job(prompt, limits.max_tokens, sampling, answer, guide, limits.top_logprobs)


def bounded_prompt(loaded: Loaded, conversation: Conversation, context: int) -> Prompt:
    """Refuses one that is far longer than `context`, at little cost."""
    check = partial(_refuse_far_too_long, loaded, context)
    # A template may drop the reasoning of earlier replies, so those count only once it has run.
    check("".join(message["content"] for message in conversation.messages if message["role"] != "assistant"))
    return loaded.opened.chat.prompt(conversation, check)


def with_variables(conversation: Conversation, body: Fields) -> Conversation:
    """Takes in `chat_template_kwargs`, and the other ways to switch reasoning."""
    given = body.inner("chat_template_kwargs")
    switches = given.optional("enable_thinking", bool), body.optional("enable_thinking", bool), body.values.get("think")
    switch = next((each for each in switches if isinstance(each, bool)), None)
    effort = None if switch and conversation.effort == "none" else conversation.effort
    effort = effort or read_effort(given, "reasoning_effort")
    if isinstance(body.values.get("think"), str):
        effort = effort or read_effort(body, "think")
    variables = {name: value for name, value in given.values.items() if value is not None}
    variables.pop("reasoning_effort", None)
    if switch:
        variables["enable_thinking"] = True
    if conversation.tools:  # or an agent's whole last turn would be read again, without its reasoning
        variables.setdefault("preserve_thinking", True)
    return replace(conversation, effort="none" if switch is False else effort, variables=variables)


def with_final_message_continued(conversation: Conversation) -> Conversation:
    *earlier, last = conversation.messages
    reasoning, answer = last.get("reasoning_content", ""), last["content"]
    if not reasoning and answer.lstrip().startswith(THINK):
        reasoning, _, answer = (part.lstrip("\n") for part in answer.lstrip().removeprefix(THINK).partition(END_THINK))
    reasoning = reasoning.rstrip("\n") if answer else reasoning
    return replace(conversation, messages=earlier, prefill=answer, prefill_reasoning=reasoning)


def read_effort(fields: Fields, name: str) -> Effort | None:
    return None if fields.values.get(name) in (None, "", "default") else _EFFORTS[fields.choice(name, _EFFORTS)]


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
        arguments = parse_json(text or "{}")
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
    conversation = replace(conversation, prefill="", prefill_reasoning="")
    instructions = takewhile(lambda message: message["role"] in ("system", "developer"), conversation.messages)
    try:
        other = chat.prompt(replace(conversation, messages=[*instructions, {"role": "user", "content": "\u2042"}]))
    except UserError:  # a template may refuse what nobody has asked
        return 0
    return common_length(np.array(prompt_ids, np.int32), np.array(other.ids, np.int32))


def _guide(loaded: Loaded, asked: Conversation, opening: Opening) -> Guide | None:
    syntax, tokenizer = loaded.opened.chat.dialect.syntax, loaded.opened.tokenizer
    if not (grammar := reply_grammar(asked, syntax, opening, tokenizer)):
        return None
    try:
        return _tried(loaded, [grammar])[0]
    except UserError:
        tools, forced = ([*map(without_patterns, each)] for each in (asked.tools, asked.forced))
        if (
            plainer := reply_grammar(replace(asked, tools=tools, forced=forced), syntax, opening, tokenizer)
        ) == grammar:
            raise
        return _tried(loaded, [plainer or ""])[0]


def _lazy_guides(loaded: Loaded, tools: Sequence[Tool]) -> dict[str, Guide]:
    syntax, tokenizer = loaded.opened.chat.dialect.syntax, loaded.opened.tokenizer
    grammars = lazy_grammars([tool for tool in tools if tool.strict], syntax, tokenizer)
    return dict(zip(grammars, _tried(loaded, list(grammars.values())), strict=True)) if grammars else {}


def _tried(loaded: Loaded, grammars: Sequence[str]) -> list[Guide]:
    loaded.trial.check(grammars)
    return [loaded.guides.guide(grammar) for grammar in grammars]


def _endless(body: Fields, guide: Guide | None) -> bool:
    return bool(body.optional("ignore_eos", bool)) and not guide


def _budget(body: Fields) -> Budget:
    thinking, reasoning = (object_in(body, name) for name in ("thinking", "reasoning"))
    given = (
        body.optional("reasoning_budget_tokens", int),
        thinking.optional("budget_tokens", int),
        reasoning.optional("max_tokens", int),
    )
    if len(message := body.optional("reasoning_budget_message", str) or "") > _CHUNK:
        raise body.invalid("reasoning_budget_message", f"must have at most {_CHUNK} characters")
    return Budget(next((tokens for tokens in given if tokens is not None and tokens >= 0), None), message)


def object_in(body: Fields, name: str) -> Fields:
    """Like `inner`, for a name under which some clients send other things."""
    return body.inner(name) if isinstance(body.values.get(name), dict) else Fields({})


def _sampling(body: Fields, usual: Sampling) -> Sampling:
    numbers = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    given = {name: body.optional(name, float) for name in numbers}
    given |= {name: body.optional(name, int) for name in ("top_k", "seed", "repeat_last_n")}
    for name in ("temperature", "top_k"):  # below 0, llama.cpp takes them as 0
        if (given[name] or 0) < 0:
            given[name] = 0
    if given["repeat_last_n"] == 0:
        given["repetition_penalty"] = 1
    return usual.changed(**given)


def _refuse_far_too_long(loaded: Loaded, context: int, text: str) -> None:
    """Tokenising megabytes at once takes seconds and gigabytes, so a long text is first counted piece by piece."""
    if len(text) <= min(8 * context, 4 * context + _CHUNK):
        return
    step, count = min(8 * context, _CHUNK), 0
    for pieces, start in enumerate(range(0, len(text) - step, step), 1):
        count += len(loaded.opened.tokenizer.encode(text[start : start + step]))
        if start > _LONGEST_TOKENS * context:
            raise UserError(
                f"The prompt has {len(text)} characters, and the context holds {context} tokens. Shorten it."
            )
        if count > context + 64 * pieces:  # a cut can change the tokens around it
            raise PromptTooLong(
                f"The first {start + step} of the prompt's {len(text)} characters already make {count} tokens, "
                f"and the context holds {context}. Shorten it, or raise --max-context if the model allows.",
                count,
                context,
            )
