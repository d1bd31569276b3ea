"""BERT's forward pass. The native kernels do every matrix product, so no result depends on the number of threads."""

from collections.abc import Sequence
from functools import cache
from math import sqrt

import numpy as np

from greenroom.backends.base import Floats
from greenroom.models.bert import Bert, LayerNorm
from greenroom.models.blocks import GROUP
from greenroom.native import Pool, dequantize_rows
from greenroom.native.library import library
from greenroom.native.structures import Projection
from greenroom.weights.types import TYPES, Tensor

# erfc(z) = exp(-z * z) * polynomial(1 / (1 + p * z)), within 1.5e-7: Abramowitz and Stegun, 7.1.26.
_ERFC_P, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_GELU_ROWS = 32  # at a time, so that its many passes stay within the CPU's cache


class Encoder:
    def __init__(self, model: Bert, pool: Pool) -> None:
        self._model, self._pool = model, pool
        self._first_row = cache(lambda tensor: dequantize_rows(tensor, [0]))

    def pooled(self, tokens: Sequence[int]) -> Floats:
        """(hidden,), not normalised."""
        model = self._model
        x = dequantize_rows(model.embedding, tokens) + self._first_row(model.token_types)
        x = self._norm(x + dequantize_rows(model.positions, range(len(tokens))), model.embedding_norm)
        for layer in model.layers:
            mixed = self._attend(*(self._linear(x, matrix) for matrix in layer.qkv))
            x = self._norm(x + self._linear(mixed, layer.output), layer.attention_norm)
            x = self._norm(x + self._linear(_gelu(self._linear(x, layer.up)), layer.down), layer.output_norm)
        vector: Floats = x.mean(0) if model.pooling == "mean" else x[0 if model.pooling == "cls" else -1].copy()
        return vector

    def _norm(self, x: Floats, norm: LayerNorm) -> Floats:
        x -= x.mean(1, keepdims=True)
        x /= np.sqrt(np.square(x).mean(1, keepdims=True) + self._model.epsilon)
        x *= self._first_row(norm.weight)
        x += self._first_row(norm.bias)
        return x

    def _attend(self, query: Floats, key: Floats, value: Floats) -> Floats:
        """Every token sees every other. All are (tokens, hidden)."""
        (tokens, hidden), heads = query.shape, self._model.heads
        query *= 1 / sqrt(hidden // heads)
        queries, keys, values = (x.reshape(tokens, heads, -1).swapaxes(0, 1) for x in (query, key, value))
        mixed = []
        for q, k, v in zip(_padded(queries), _padded(keys), _padded(values.swapaxes(1, 2)), strict=True):
            scores = self._product(q, k)
            scores -= scores.max(1, keepdims=True)
            np.exp(scores, out=scores)
            mixed.append(self._product(_padded(scores), v) / scores.sum(1, keepdims=True))
        return np.hstack(mixed)

    def _linear(self, x: Floats, matrix: Tensor) -> Floats:
        bias = matrix.bias and self._first_row(matrix.bias).ctypes.data
        return self._project(x, Projection(matrix.address, None, matrix.type.id, matrix.rows, bias), self)

    def _product(self, x: Floats, y: Floats) -> Floats:
        """x @ y.T"""
        return self._project(x, Projection(y.ctypes.data, None, TYPES["F32"].id, len(y), None), y)

    def _project(self, x: Floats, projection: Projection, weights_owner: object) -> Floats:
        out = np.empty((len(x), projection.rows), np.float32)
        projection.out = out.ctypes.data
        status = library().gr_project(self._pool.handle, bytes(projection), 1, x.ctypes.data, *x.shape)
        self._pool.check(status, x, out, weights_owner)
        return out


def _padded(x: Floats) -> Floats:
    """Dense, with zeros up to a width that the kernels take."""
    if not (lacking := -x.shape[-1] % GROUP):
        return np.ascontiguousarray(x)
    padded = np.zeros((*x.shape[:-1], x.shape[-1] + lacking), np.float32)
    padded[..., :-lacking] = x
    return padded


def _gelu(rows: Floats) -> Floats:
    """In place, as max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2. numpy has no erf."""
    for start in range(0, len(rows), _GELU_ROWS):
        x = rows[start : start + _GELU_ROWS]
        size = np.abs(x)
        t = 1 / (1 + size * (_ERFC_P / sqrt(2)))
        tail = t * (_ERFC_TERMS[0] / 2)
        for term in _ERFC_TERMS[1:]:
            tail += term / 2
            tail *= t
        tail *= np.exp(-0.5 * x * x) * size
        np.maximum(x, 0, out=x)
        x -= tail
    return rows
