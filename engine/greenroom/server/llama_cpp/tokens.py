"""`/tokenize` and `/detokenize`. Neither waits for the engine."""

from typing import Annotated

from pydantic import Field

from greenroom.server.errors import InvalidField
from greenroom.server.validation import Array, Int, Json, JsonObject, must
from greenroom.server.worker import LoadedModel

MAX_CHARACTERS = 2**21
_MAX_BYTES = 4 * MAX_CHARACTERS


class TokenizeRequest(JsonObject):
    content: Annotated[
        str, Field(max_length=MAX_CHARACTERS), must(f"be a string of at most {MAX_CHARACTERS:,} characters")
    ]
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(JsonObject):
    tokens: Array[Int]


def tokenize(request: TokenizeRequest, loaded: LoadedModel) -> Json:
    tokenizer = loaded.opened.tokenizer
    ids = tokenizer.encode(request.content) if request.parse_special else tokenizer.encode_plain(request.content)
    ids = tokenizer.with_ends(ids) if request.add_special else ids
    if not request.with_pieces:
        return {"tokens": ids}
    entries = {token: {"id": token, "piece": _text_or_bytes(tokenizer.piece(token))} for token in set(ids)}
    return {"tokens": [entries[token] for token in ids]}


def detokenize(request: DetokenizeRequest, loaded: LoadedModel) -> Json:
    used, vocab = set(request.tokens), loaded.opened.model.vocab
    if not all(0 <= token < vocab for token in used):
        raise InvalidField(f"must be ids from 0 to {vocab - 1}", "tokens")
    pieces = {token: loaded.opened.tokenizer.piece(token) for token in used}
    if sum(len(pieces[token]) for token in request.tokens) > _MAX_BYTES:
        raise InvalidField(f"must spell at most {_MAX_BYTES >> 20} MiB", "tokens")
    return {"content": b"".join(pieces[token] for token in request.tokens).decode(errors="replace")}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
