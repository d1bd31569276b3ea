"""A catalogue entry as a parts list with no weights behind it, so that it can be planned before it is downloaded.

The shapes are the header's. The types of single tensors are not known, so experts get the mean bits a value of the
file's experts, and all else those of the rest of the file.
"""

from dataclasses import replace
from math import ceil

import numpy as np

from greenroom.hub.catalogue import Entry
from greenroom.models.blocks import (
    Attention,
    DeltaNet,
    FeedForward,
    HyperMixer,
    Indexer,
    Layer,
    Model,
    Moe,
    Reader,
    RmsNorm,
    Rope,
    SharedExpert,
)
from greenroom.weights.types import QuantType, Tensor

_KEY_HEADS, _DELTA_SIZE, _TAPS = 16, 128, 4
_INDEX_HEADS, _INDEX_SIZE, _INDEX_BLOCK, _INDEX_KEPT = 4, 128, 4, 512


def outline(entry: Entry) -> Model:
    counted = _Outline(entry, dense_value_bytes=1).model()
    biases = counted.expert_bias_bytes
    values = sum(tensor.nbytes for tensor in {*counted.dense_tensors(), counted.embedding}) - biases
    dense_bytes = (entry.converted_bytes or entry.download_bytes) - entry.expert_bytes - entry.table_bytes
    return _Outline(entry, (dense_bytes - biases) / values).model()


def _tensor(value_bytes: float, *shape: int, like: str = "mean") -> Tensor:
    row = QuantType(like, -1, shape[-1], ceil(shape[-1] * value_bytes))
    return Tensor("", row, shape, np.empty(0, np.uint8))


class _Outline:
    def __init__(self, entry: Entry, dense_value_bytes: float) -> None:
        self.title = entry.title
        self.s = s = entry.shape
        self.dense_value_bytes = dense_value_bytes
        self.gate_type = entry.types[0]
        self.expert_value_bytes = entry.expert_bytes / (s.layers * s.experts * 3 * s.width * s.hidden)

    def model(self) -> Model:
        s, embedding = self.s, self.dense(self.s.vocab, self.s.hidden)
        head = embedding if s.tied else self.dense(s.vocab, s.hidden)
        layers = tuple(map(self.layer, range(s.layers)))
        return Model(self.title, s.architecture, s.context, 1e-6, embedding, layers, self.reader(), head, s.streams)

    def dense(self, *shape: int) -> Tensor:
        return _tensor(self.dense_value_bytes, *shape)

    def layer(self, number: int) -> Layer:
        s, shared = self.s, None
        if s.shared_width:
            shared = SharedExpert(self.feed_forward(self.dense_value_bytes, s.shared_width), self.dense(1, s.hidden))
        experts = self.feed_forward(self.expert_value_bytes, s.width, s.experts)
        if s.biased:
            gate, up, down = (replace(m, bias=_tensor(4, s.experts, m.rows)) for m in experts.matrices)
            experts = FeedForward(gate, up, down)
        moe = Moe(number, self.dense(s.experts, s.hidden), experts, s.used, shared)
        mixer = (
            self.delta_net() if (number + 1) % s.attention_interval else self.attention(0 if number % 2 else s.window)
        )
        return Layer(self.reader(), mixer, self.reader(), moe)

    def feed_forward(self, value_bytes: float, width: int, *stack: int) -> FeedForward:
        shapes = (width, self.s.hidden), (width, self.s.hidden), (self.s.hidden, width)
        gate, up = (_tensor(value_bytes, *stack, *shape, like=self.gate_type) for shape in shapes[:2])
        return FeedForward(gate, up, _tensor(value_bytes, *stack, *shapes[2]))

    def reader(self) -> Reader:
        s, dense, wide = self.s, self.dense, self.s.streams * self.s.hidden
        if s.streams == 1:
            return RmsNorm(dense(wide))
        return HyperMixer(dense(wide), dense(s.rank, wide), dense(wide, s.rank), dense(s.streams, wide))

    def attention(self, window: int) -> Attention:
        s, dense, indexer = self.s, self.dense, None
        gated = s.attention_interval > 1
        if s.sparse:
            projections = dense(_INDEX_HEADS * _INDEX_SIZE, s.hidden), dense(_INDEX_SIZE, s.hidden)
            norms = dense(_INDEX_SIZE), dense(_INDEX_SIZE)
            indexer = Indexer(*projections, *norms, _INDEX_HEADS, _INDEX_SIZE, _INDEX_BLOCK, _INDEX_KEPT)
        return Attention(
            query=dense((1 + gated) * s.heads * s.head_size, s.hidden),
            key=dense(s.kv_heads * s.head_size, s.hidden),
            value=dense(s.kv_heads * s.head_size, s.hidden),
            output=dense(s.hidden, s.heads * s.head_size),
            heads=s.heads,
            kv_heads=s.kv_heads,
            head_size=s.head_size,
            scale=1,
            rope=Rope(s.head_size, 1, adjacent=False),
            gated=gated,
            indexer=indexer,
            window=window,
        )

    def delta_net(self) -> DeltaNet:
        s, dense = self.s, self.dense
        channels, inner = (2 * _KEY_HEADS + s.value_heads) * _DELTA_SIZE, s.value_heads * _DELTA_SIZE
        return DeltaNet(
            qkv=dense(channels, s.hidden),
            gate=dense(inner, s.hidden),
            alpha=dense(s.value_heads, s.hidden),
            beta=dense(s.value_heads, s.hidden),
            conv=dense(channels, _TAPS),
            decay_rate=dense(s.value_heads),
            time_bias=dense(s.value_heads),
            norm=dense(_DELTA_SIZE),
            output=dense(s.hidden, inner),
            key_heads=_KEY_HEADS,
            value_heads=s.value_heads,
            head_size=_DELTA_SIZE,
        )
