"""The routes that turn text into vectors: OpenAI's, Ollama's, and Ollama's older one."""

import asyncio
import json
import time
from base64 import b64encode
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from aiohttp import web
from pydantic import PlainValidator

from greenroom.backends.base import Floats
from greenroom.embeddings.embedder import Embedder, normalized
from greenroom.server.errors import InvalidField
from greenroom.server.history import Record
from greenroom.server.request_body import parse_object, read_body
from greenroom.server.validation import Int, Json, JsonObject, in_range, validate
from greenroom.server.worker import Worker

MAX_INPUTS = 2048
"""In one request, as at OpenAI."""

Input = str | list[int]


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _inputs(value: object) -> list[Input]:
    inputs = [value] if isinstance(value, str) or _is_ids(value) else value
    if not isinstance(inputs, list) or not all(isinstance(each, str) or _is_ids(each) for each in inputs):
        raise InvalidField("must be a string, a list of token ids, or a list of either")
    if len(inputs) > MAX_INPUTS:
        raise InvalidField(f"has {len(inputs):,} items, and the limit is {MAX_INPUTS:,}. Send several requests")
    return inputs


Inputs = Annotated[list[Input], PlainValidator(_inputs)]


@dataclass(frozen=True)
class _Answer:
    model: str
    vectors: Sequence[Floats]  # as they were pooled
    tokens: int
    seconds: float


class _Request(JsonObject):
    """An input is never cut unless the request, or the API's own default, says so."""

    input: Inputs
    truncate: bool = False
    dimensions: Annotated[Int, in_range(1)] | None = None

    def inputs(self) -> list[Input]:
        return self.input

    def response(self, answer: _Answer) -> Json:
        raise NotImplementedError

    def unit_vectors(self, answer: _Answer) -> list[Floats]:
        return [normalized(vector[: self.dimensions]) for vector in answer.vectors]


class EmbeddingsRequest(_Request):
    encoding_format: Literal["float", "base64"] = "float"

    def inputs(self) -> list[Input]:
        if self.input in ([], [""]):
            raise InvalidField("must not be empty", "input")
        return self.input

    def response(self, answer: _Answer) -> Json:
        def encoded(vector: Floats) -> object:
            packs = self.encoding_format == "base64"
            return b64encode(vector.astype("<f4").tobytes()).decode() if packs else vector.tolist()

        vectors = enumerate(self.unit_vectors(answer))
        data = [{"object": "embedding", "index": index, "embedding": encoded(vector)} for index, vector in vectors]
        usage = {"prompt_tokens": answer.tokens, "total_tokens": answer.tokens}
        return {"object": "list", "model": answer.model, "data": data, "usage": usage}


class OllamaEmbedRequest(_Request):
    """Without an input it only has the model loaded."""

    input: Inputs = []  # noqa: RUF012 (pydantic copies it)
    truncate: bool = True

    @classmethod
    def normalize(cls, data: Json) -> Json:
        unset = {"input": "", "dimensions": 0}  # Go's zero values
        return super().normalize({name: value for name, value in data.items() if value != unset.get(name)})

    def response(self, answer: _Answer) -> Json:
        return {
            "model": answer.model,
            "embeddings": [vector.tolist() for vector in self.unit_vectors(answer)],
            "total_duration": round(answer.seconds * 1e9),
            "load_duration": 0,
            "prompt_eval_count": answer.tokens,
        }


class OllamaEmbeddingsRequest(OllamaEmbedRequest):
    """As in Ollama, its vector is not normalised."""

    prompt: str = ""

    def inputs(self) -> list[Input]:
        if self.input:
            raise InvalidField("belongs to /api/embed. This route takes 'prompt'", "input")
        return [self.prompt] if self.prompt else []

    def response(self, answer: _Answer) -> Json:
        return {"embedding": answer.vectors[0][: self.dimensions].tolist() if answer.vectors else []}


def _prepare(schema: type[_Request], data: bytearray, embedder: Embedder) -> tuple[_Request, list[list[int]]]:
    """Every input is checked before any is computed."""
    body = validate(schema, parse_object(data))
    if (body.dimensions or 0) > embedder.model.hidden:
        raise InvalidField(f"must be at most this model's {embedder.model.hidden}", "dimensions")
    return body, [embedder.tokens(given, body.truncate, f"Input {index}") for index, given in enumerate(body.inputs())]


def embedding_routes(worker: Worker, parser_thread: Executor) -> list[web.RouteDef]:
    async def handle(route: str, schema: type[_Request], request: web.Request) -> web.Response:
        embedder, began, loop = worker.ready_embedder(), time.perf_counter(), asyncio.get_running_loop()
        with worker.queued():
            body, inputs = await loop.run_in_executor(
                parser_thread, _prepare, schema, await read_body(request), embedder
            )
            vectors, tokens, outcome = [], 0, "cancelled"
            try:
                for ids in inputs:  # a task each, so that a search need not wait for a whole batch of documents
                    vectors.append(await worker.embed(ids))
                    tokens += len(ids)
                outcome = "stop"
            except Exception:
                outcome = "error"
                raise
            finally:
                seconds = time.perf_counter() - began
                worker.record(Record(time.time(), route, tokens, 0, 0, tokens / seconds, 0.0, outcome))
            answer = _Answer(embedder.name, vectors, tokens, seconds)
            text = await loop.run_in_executor(parser_thread, lambda: json.dumps(body.response(answer)))
        return web.json_response(text=text)

    schemas: dict[str, type[_Request]] = {
        "/v1/embeddings": EmbeddingsRequest,
        "/api/embed": OllamaEmbedRequest,
        "/api/embeddings": OllamaEmbeddingsRequest,
    }
    return [web.post(route, partial(handle, route, schema)) for route, schema in schemas.items()]
