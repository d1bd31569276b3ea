"""`/v1/completions`: a raw prompt, with no template."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import ClassVar

from greenroom.generation.reply import Delta, Logprob
from greenroom.server.jobs import Limits, raw_job
from greenroom.server.openai.common import ChoiceWriter, output_schema, token_text
from greenroom.server.openai.protocol import CompletionRequest
from greenroom.server.validation import Json
from greenroom.server.worker import Job, LoadedModel
from greenroom.server.writer import Block, Writer

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


def prepare(request: CompletionRequest, loaded: LoadedModel) -> tuple[Job, Writer]:
    max_tokens = request.max_tokens or _DEFAULT_MAX_TOKENS
    limits = Limits(max_tokens, request.stop, request.n_probs or request.logprobs, request.n)
    job = raw_job(request, loaded, request.prompt, limits, output_schema(request, request.response_format))
    return job, _CompletionWriter(loaded.opened.model.name, request, limits.top_logprobs is not None)


class _CompletionWriter(ChoiceWriter):
    prefix = "cmpl-"
    kinds = "text_completion", "text_completion"
    last_chunk: ClassVar[Json] = {"text": ""}
    _sent = 0  # characters

    def block_delta(self, block: Block, delta: Delta) -> Iterator[Json]:
        yield self.chunk({"text": delta.text, "logprobs": self._logprobs(delta.logprobs, self._sent)})
        self._sent += len(delta.text)

    def close_choice(self) -> Json:
        self._sent = 0
        block = self.blocks[0] if self.blocks else Block("text", 0)
        return {"text": block.text, "logprobs": self._logprobs(block.logprobs, 0)}

    def _logprobs(self, tokens: Sequence[Logprob], offset: int) -> Json | None:
        if not self.with_logprobs:
            return None
        characters = (sum(byte & 0xC0 != 0x80 for byte in token.token_bytes) for token in tokens)  # that begin in each
        return {
            "tokens": [token_text(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{token_text(one): one.logprob for one in (*token.top, token)} for token in tokens],
            "text_offset": list(accumulate(characters, initial=offset))[:-1],
        }
