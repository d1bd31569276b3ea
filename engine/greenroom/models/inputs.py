"""Turns tokens into a backend's input, reading only the rows that they name from the mapped file."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from greenroom.backends.base import Floats, Step
from greenroom.models.blocks import Model, NgramHash
from greenroom.native import dequantize_rows


def embed(model: Model, tokens: Sequence[int], start: int, stop: int) -> Step:
    """The step for `tokens[start:stop]`. `tokens` is the whole sequence, since n-grams reach back before `start`."""
    embeddings = _embeddings(model, tokens[start:stop])
    if (ngram := model.ngram) is None:
        return Step(start, embeddings, None)
    rows = ngram_row_numbers(ngram.hash, tokens, start, stop)
    return Step(start, embeddings, dequantize_rows(ngram.table, rows.reshape(-1)).reshape(len(rows), -1))


def embed_draft(model: Model, token: int, position: int) -> Step:
    """A draft layer's step, which has no n-gram rows."""
    return Step(position, _embeddings(model, (token,)), None)


def _embeddings(model: Model, tokens: Sequence[int]) -> Floats:
    embeddings = dequantize_rows(model.embedding, tokens)
    if model.embedding_scale != 1:
        embeddings *= np.float32(model.embedding_scale)
    return embeddings


def ngram_row_numbers(hashing: NgramHash, tokens: Sequence[int], start: int, stop: int) -> NDArray[np.int64]:
    """The row of the n-gram table that each head reads for `tokens[start:stop]`: (tokens, heads)."""
    reset, reach = hashing.reset_token, len(hashing.multipliers) - 1
    padded = np.array([reset] * (reach - start) + list(tokens[max(start - reach, 0) : stop]), np.int64)
    mixed = padded[reach:] * hashing.multipliers[0]
    hashes = np.empty((len(mixed), reach, 1), np.int64)
    earlier = padded[reach - 1 : -1]
    for back in range(1, reach + 1):
        if back > 1:  # a reset token hides all that came before it
            earlier = np.where(earlier == reset, earlier, padded[reach - back : -back])
        mixed ^= earlier * hashing.multipliers[back]
        hashes[:, back - 1, 0] = mixed
    rows = (hashes % np.array(hashing.head_sizes, np.int64).reshape(reach, -1)).reshape(len(mixed), -1)
    rows += np.array(hashing.head_offsets, np.int64)
    return rows
