"""Turns tokens into a backend's input, reading only the rows that they name from the file."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from greenroom.backends.base import Floats, ModelInput
from greenroom.kvcache.segments import Prompt
from greenroom.models.blocks import Model, NgramHash
from greenroom.native.library import address_of, library
from greenroom.vision.projector import Tile


def embed(model: Model, tokens: Sequence[int], start: int, stop: int, threads: int = 1) -> ModelInput:
    """The input for `tokens[start:stop]`. `tokens` is the whole text, since n-grams reach back before `start`."""
    embeddings = _embeddings(model, tokens[start:stop], threads)
    if layers := model.layer_embeddings:
        own_rows = model.read_rows(layers.table, tokens[start:stop], threads)
        own_rows *= np.float32(layers.norm.columns**0.5)
        return ModelInput(start, embeddings, own_rows)
    if (ngram := model.ngram) is None:
        return ModelInput(start, embeddings, None)
    rows = ngram_row_numbers(ngram.hash, tokens, start, stop)
    return ModelInput(start, embeddings, model.read_rows(ngram.table, rows, threads).reshape(len(rows), -1))


def embed_prompt(
    model: Model, prompt: Prompt, start: int, stop: int, encoded: Mapping[Tile, Floats], threads: int = 1
) -> ModelInput:
    """Like `embed`, with the own rows of a tile or of an embedded segment in place of its placeholder's."""
    inputs = embed(model, prompt.tokens, start, stop, threads)
    for segment in prompt.segments:
        at = segment.positions.start
        source = segment.tile or segment.embeddings
        if source and (first := max(start, at)) < (last := min(stop, segment.positions.stop)):
            rows = encoded[source] if isinstance(source, Tile) else source.rows
            inputs.embeddings[first - start : last - start] = rows[first - at : last - at]
    if not (model.is_bidirectional and (images := prompt.tile_positions(start, stop))):
        return inputs
    ahead = np.zeros(inputs.rows, np.int32)
    for image in images:
        own = np.arange(max(start, image.start), min(stop, image.stop))
        ahead[own - start] = image.stop - 1 - own
    return replace(inputs, ahead=ahead)


def embed_mtp(model: Model, token: int, position: int) -> ModelInput:
    """The MTP layer's input, which has no table rows."""
    return ModelInput(position, _embeddings(model, (token,)), None)


def _embeddings(model: Model, tokens: Sequence[int], threads: int = 1) -> Floats:
    embeddings = model.read_rows(model.embedding, tokens, threads)
    if model.embedding_norm:
        squares = np.square(embeddings, dtype=np.float64).mean(1, keepdims=True)
        embeddings *= model.read_rows(model.embedding_norm, [0], 1) / np.sqrt(squares + model.epsilon)
    if model.embedding_scale != 1:
        embeddings *= np.float32(model.embedding_scale)
    return embeddings


def ngram_row_numbers(hashing: NgramHash, tokens: Sequence[int], start: int, stop: int) -> NDArray[np.int64]:
    """The row of the n-gram table that each head reads for `tokens[start:stop]`: (tokens, heads)."""
    reach = len(hashing.multipliers) - 1
    recent = array("q", [*[hashing.reset_token] * (reach - start), *tokens[max(start - reach, 0) : stop]])
    rows = np.empty((len(recent) - reach, len(hashing.head_sizes)), np.int64)
    library().gr_hash_ngrams(hashing.packed, recent.tobytes(), len(rows), address_of(rows))
    return rows
