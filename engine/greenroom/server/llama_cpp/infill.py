"""`/infill`: an editor's suggestion for the text at the cursor."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Annotated

from pydantic import Field

from greenroom.chat.infill import Snippet, infill_prompt
from greenroom.generation.reply import Delta, Logprob
from greenroom.server import jobs
from greenroom.server.error_bodies import openai_error
from greenroom.server.errors import ApiError
from greenroom.server.openai.common import logprob_entries
from greenroom.server.protocol import MAX_TOKENS_NAMES, Choices, GenerationRequest, StopStrings, TopLogprobs
from greenroom.server.validation import Array, Int, Json, JsonObject, aliases, in_range, must
from greenroom.server.worker import Finished, Job, LoadedModel
from greenroom.server.writer import Block, Writer

MAX_RESPONSE_FIELDS = 256


class Extra(JsonObject):
    filename: str = "untitled"
    text: str


class InfillRequest(GenerationRequest):
    input_prefix: str
    input_suffix: str
    input_extra: Array[Extra] = ()
    prompt: str = ""  # the cursor's line, up to the cursor

    max_tokens: Annotated[Annotated[Int, in_range(0)] | None, aliases(*MAX_TOKENS_NAMES)] = None
    n: Choices = 1
    n_indent: Annotated[Int, in_range(0)] = 0
    t_max_predict_ms: Annotated[Int, in_range(-1, 2**31)] = 0
    stop: StopStrings = ()
    n_probs: TopLogprobs = 0
    response_fields: Annotated[
        Array[str], Field(max_length=MAX_RESPONSE_FIELDS), must(f"be at most {MAX_RESPONSE_FIELDS} strings")
    ] = ()


def prepare(request: InfillRequest, loaded: LoadedModel) -> tuple[Job, Writer]:
    snippets = [Snippet(extra.filename, extra.text) for extra in request.input_extra]
    max_tokens = 1 if request.max_tokens == 0 else request.max_tokens  # with 0, an editor only warms the prompt cache
    prefix, context = request.input_prefix + request.prompt, loaded.engine.settings.max_context
    prompt = infill_prompt(loaded.opened.tokenizer, prefix, request.input_suffix, snippets, context, max_tokens)
    lines = request.n_indent, max(request.t_max_predict_ms, 0) / 1000
    limits = jobs.Limits(max_tokens, request.stop, request.n_probs or None, request.n, prompt.stop_tokens, *lines)
    job = jobs.raw_job(request, loaded, prompt.ids, limits, request.json_schema)
    return job, _InfillWriter(loaded.opened.model.name, request, prompt.truncated)


class _InfillWriter(Writer):
    separators = ",", ":"  # llama.vim looks for `"content":"` before it parses

    def __init__(self, model: str, request: InfillRequest, truncated: bool) -> None:
        super().__init__(model)
        self._truncated = truncated
        self._streams, self._with_logprobs, self._fields = request.stream, request.n_probs > 0, request.response_fields
        self._is_silent = request.max_tokens == 0
        self._choices: list[Json] = []

    def events(self, update: Iterable[Delta | Finished]) -> Iterator[Json]:
        return super().events(item for item in update if isinstance(item, Finished) or not self._is_silent)

    def block_delta(self, block: Block, delta: Delta) -> Iterator[Json]:
        yield self._piece(delta.text, delta.logprobs) | {"stop": False}

    def end(self, finished: Finished) -> Iterator[Json]:
        block = self.blocks.pop() if self.blocks and not self._streams else Block("text", 0)
        stop_type = "word" if finished.stop_string else "limit" if finished.reason == "length" else "eos"
        result = self._piece(block.text, block.logprobs) | {
            "stop": True,
            "model": self.model,
            "stop_type": stop_type,
            "stopping_word": finished.stop_string or "",
            "truncated": self._truncated or finished.context_full,
            "tokens_evaluated": finished.prompt_tokens,
            "tokens_predicted": finished.reply_tokens,
            "tokens_cached": finished.prompt_tokens + finished.reply_tokens - 1,  # those in the KV cache now
            "timings": {
                "cache_n": finished.cached_tokens,
                **_timings("prompt", finished.prompt_tokens - finished.cached_tokens, finished.prefill_seconds),
                **_timings("predicted", finished.reply_tokens, finished.decode_seconds),
            },
        }
        self._choices.append(_selected(result, self._fields) if self._fields else result)
        yield self._choices[-1]

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield openai_error(error)

    def response(self, finished: Finished) -> Json | list[Json]:
        return self._choices if len(self._choices) > 1 else self._choices[0]

    def _piece(self, text: str, logprobs: Sequence[Logprob]) -> Json:
        piece: Json = {"index": len(self._choices), "content": text}
        return piece | {"completion_probabilities": logprob_entries(logprobs)} if self._with_logprobs else piece


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _selected(result: Json, paths: Iterable[str]) -> Json:
    """Each value under its path, such as "timings/prompt_n". A path that leads nowhere is left out."""
    selected = {}
    for path in paths:
        with suppress(KeyError, TypeError):
            selected[path] = reduce(getitem, path.split("/", 2), result)
    return selected
