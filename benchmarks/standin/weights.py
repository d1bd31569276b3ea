"""Weights that count, for any of `families`.

Each token of the walk has a code of random signs. The head reads the first CODE dimensions, and its row for a token
begins with that token's code. An embedding begins with the code of the next token, and the layers add little to it.

A tied head alone would score n after n + 1 just as n + 1 after n. There an embedding has its own code and then the next
token's, and every expert of the last layer copies the second over the first.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from math import prod, sqrt

import numpy as np

from greenroom.hub.synthetic import RandomTensor
from greenroom.weights.gguf_writer import TensorSource
from greenroom.weights.quantize import quantize
from greenroom.weights.types import TYPES, QuantType
from tests.support.blocks import random_blocks

from .families import Family, Keys, Randoms
from .packing import pack
from .walk import CONSTANT, DRIFTS, WALK, drift, in_chunks, in_parallel

CODE = 256  # so the right token's logit is 16 times the spread of the others
LOGIT = 24  # about that of the right token
_OUTPUT_GAIN = 0.05  # of a block
_NORM_SPREAD = 0.15  # norms that differ by layer keep a router's look-ahead from being always right
_COPY_GAIN = 8
_POOL_VALUES = 2**22
_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # llama.cpp's, for rows that are no multiple of 256


def tensors(family: Family, keys: Keys, randoms: Randoms) -> list[TensorSource]:
    """Their pieces are made only when they are asked for."""
    weights = _Weights(family, keys, randoms)
    return [TensorSource(name, weights.type_of(name), randoms[name].shape, weights.pieces(name)) for name in randoms]


def _split(name: str) -> tuple[int, str]:
    """Its layer, or -1, and its name there."""
    layer, part = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(?:\.weight)?", name).groups()
    return int(layer or -1), part


class _Weights:
    def __init__(self, family: Family, keys: Keys, randoms: Randoms) -> None:
        self.family, self.randoms, self.rng = family, randoms, np.random.default_rng(0)
        self.keys = {key.removeprefix(f"{keys['general.architecture']}."): value for key, value in keys.items()}
        self.hidden, self.layers, self.tied = (
            family.sizes.hidden,
            self.keys["block_count"],
            "output.weight" not in randoms,
        )
        self.has_post_norms = "blk.0.post_ffw_norm.weight" in randoms
        self.embedding_scale = sqrt(self.hidden) if self.has_post_norms else self.keys.get("embedding_scale", 1)
        self.coded = CODE * (1 + self.tied)
        lasting = family.locality * np.array([CONSTANT, *(share for _, share in DRIFTS)])
        self.code_size = sqrt((1 - lasting.sum()) * self.hidden / self.coded)
        constant_size, *self.drift_sizes = np.sqrt(lasting * self.hidden / (self.hidden - self.coded)).tolist()
        self.constant = np.pad(constant_size * self.signs(self.hidden - self.coded), (self.coded, 0))
        self.pool = cache(self.pool)

    def signs(self, *shape: int) -> np.ndarray:
        return self.rng.integers(2, size=shape, dtype=np.int8) * np.float32(2) - 1

    @cached_property
    def codes(self) -> np.ndarray:
        return self.signs(len(WALK), CODE)

    def type_of(self, name: str) -> QuantType:
        (layer, part), tensor = _split(name), self.randoms[name]
        if not tensor.is_matrix or part.startswith("ffn_gate_inp"):
            return TYPES["F32"]
        kind = TYPES[self.family.types("output" if self.tied and part == "token_embd" else part, layer, self.layers)]
        return TYPES[_FALLBACKS[kind.name]] if tensor.shape[-1] % kind.block_values else kind

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        (layer, part), tensor, kind = _split(name), self.randoms[name], self.type_of(name)
        copies = self.tied and layer == self.layers - 1
        if part == "token_embd":
            yield from self.embeddings(kind, tensor.shape[0])
        elif part == "output":
            yield from self.head(kind, tensor.shape[0])
        elif copies and part.endswith("_exps"):
            yield from [pack(self.copying(part, tensor.shape[1:]), kind)] * tensor.shape[0]
        elif tensor.is_matrix:
            is_output = re.match("attn_output|ssm_out|ffn_down", part) and not self.has_post_norms
            gain = _OUTPUT_GAIN / self.keys.get("expert_weights_scale", 1) if is_output else 1
            yield from self.random(kind, prod(tensor.shape), gain / sqrt(tensor.shape[-1]))
        else:
            yield quantize(self.floats(part, tensor, copies), kind)

    def pool(self, kind: QuantType, rms: float) -> np.ndarray:
        count = 2 * _POOL_VALUES // kind.block_values
        return random_blocks(kind, count, self.rng, rms).reshape(count, -1)

    def random(self, kind: QuantType, values: int, rms: float) -> Iterator[np.ndarray]:
        """Runs of blocks from a small pool, each from another place."""
        blocks, run = values // kind.block_values, _POOL_VALUES // kind.block_values
        for done in range(0, blocks, run):
            yield self.pool(kind, rms)[self.rng.integers(run) :][: min(run, blocks - done)]

    def floats(self, part: str, tensor: RandomTensor, copies: bool) -> np.ndarray:
        if part == "output_norm":
            # After a copy, the code has nearly all the stream's variance.
            head, read = (self.code_size / self.embedding_scale, sqrt(self.hidden / CODE))
            product = head * read if self.tied else self.code_size / sqrt(self.hidden)
            weight = LOGIT * self.keys.get("logit_scale", 1) / (CODE * product)
            return np.where(np.arange(self.hidden) < CODE, weight, weight / 100)
        if part.endswith("res_query"):  # Inkling's blocks then attend mostly to the embedding
            return np.broadcast_to(0.25 * np.sign(self.constant), tensor.shape)
        if part == "rope_freqs":  # Gemma 4 rotates a quarter of a head, and FreeToken reads that from here
            return np.where(np.arange(tensor.shape[0]) < tensor.shape[0] // 4, 1, 1e30)
        if part == "layer_output_scale":
            return np.ones(1)
        if re.fullmatch(r"exp_probs_b\.bias|(attn_output|ffn_gate_inp|ffn_\w+_exps)\.bias", part):
            tensor = replace(tensor, spread=0.01 if "probs" not in part else 0.001)
        elif self.has_post_norms and part.startswith("post_"):
            copying = {"post_ffw_norm": _COPY_GAIN * self.code_size * sqrt(CODE / self.hidden), "post_ffw_norm_2": 1}
            tensor = replace(tensor, mean=copying.get(part, 0.02) if copies else 0.02, spread=0)
        elif "norm" in part or part.endswith(".scale"):
            tensor = replace(tensor, spread=_NORM_SPREAD * tensor.mean)
        return tensor.values(self.rng)

    def copying(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        """An expert's matrix. The constant part of the embeddings holds its gates open."""
        if part == "ffn_gate_up_exps":
            return np.vstack([self.copying(f"ffn_{half}_exps", (shape[0] // 2, shape[1])) for half in ("gate", "up")])
        values, unit, gate = np.zeros(shape, np.float32), np.arange(CODE), 4
        if part == "ffn_gate_exps":
            values[:] = gate * self.constant / np.square(self.constant).sum()
        elif part == "ffn_up_exps":
            values[unit, CODE + unit] = 1
        else:
            values[unit, unit] = _COPY_GAIN / gate / self.keys.get("residual_scale", 1)
        return values

    def head(self, kind: QuantType, vocab: int) -> Iterator[np.ndarray]:
        rms = 1 / sqrt(self.hidden)
        walk = np.vstack([*self.random(kind, len(WALK) * self.hidden, rms)]).reshape(len(WALK), -1)
        walk[:, : kind.bytes_for(CODE)] = pack(rms * self.codes, kind)
        yield from self.random(kind, WALK.start * self.hidden, rms)
        yield walk
        yield from self.random(kind, (vocab - WALK.stop) * self.hidden, rms)

    def embeddings(self, kind: QuantType, vocab: int) -> Iterator[np.ndarray]:
        """A token outside the walk has the embedding of one inside, but no code of its own."""
        paths = np.empty((len(DRIFTS), len(WALK), self.hidden - self.coded), np.float32)
        walk, codes = np.empty((len(WALK), kind.bytes_for(self.hidden)), np.uint8), self.codes

        def draw(rows: slice) -> None:
            rng = np.random.default_rng([1, rows.start])
            for path in paths:
                rng.standard_normal(dtype=np.float32, out=path[rows])

        def fill(rows: slice) -> None:
            following = codes.take(range(rows.start + 1, rows.stop + 1), 0, mode="wrap")
            named = np.hstack([codes[rows], following]) if self.tied else following
            topic = sum(size * path[rows] for size, path in zip(self.drift_sizes, paths, strict=True))
            walk[rows] = pack((np.hstack([self.code_size * named, topic]) + self.constant) / self.embedding_scale, kind)

        in_chunks(draw, len(WALK))
        in_parallel(lambda n: drift(paths[n], DRIFTS[n][0]), range(len(DRIFTS)))
        in_chunks(fill, len(WALK))
        outside = walk.copy()
        if self.tied:
            decoys = self.signs(len(WALK), CODE) * (self.code_size / self.embedding_scale)
            outside[:, : kind.bytes_for(CODE)] = pack(decoys, kind)
        yield outside[-WALK.start :]
        yield walk
        for start in range(WALK.stop, vocab, len(WALK)):
            yield outside[: vocab - start]
