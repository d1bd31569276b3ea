"""The blocks of a model description. They hold weights and sizes; the backends supply the arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from greenroom.models.depth_blocks import DepthNorm
from greenroom.models.mixer_blocks import Attention, DeltaNet, ShortConv
from greenroom.models.tower_blocks import Tower
from greenroom.native import dequantize_rows
from greenroom.weights.dequantize import scales_of
from greenroom.weights.gguf import GgufFile
from greenroom.weights.types import Tensor

GROUP = 32
"""Activations are quantised this many at a time, so every matrix's input width is a multiple of it."""


@dataclass(frozen=True, eq=False)
class RmsNorm:
    """A block's input norm where there is one residual stream R: `rms(R) * weight`."""

    weight: Tensor


@dataclass(frozen=True, eq=False)
class HyperMixer:
    """Hyper-connections: mixes several residual streams into a block's input, and weighs its output for each."""

    norm: Tensor  # (streams * hidden,)
    down: Tensor  # (rank, streams * hidden)
    up: Tensor  # (streams * hidden, rank)
    inject: Tensor | None  # (streams, streams * hidden); the head's mixer writes nothing back


SINKHORN_STREAMS = 4


@dataclass(frozen=True, eq=False)
class SinkhornGates:
    """From `(matrix @ rms(all streams)) * scale + base`: a gate to read each stream, one to write each, and a square
    that is made doubly stochastic."""

    matrix: Tensor  # ((2 + streams) * streams, streams * hidden)
    scales: Tensor  # (3,): one for each of the three
    base: Tensor
    iterations: int
    epsilon: float


@dataclass(frozen=True, eq=False)
class SinkhornMixer:
    """Manifold-constrained hyper-connections (mHC): a block's input is `rms(the gated streams' sum) * weight`.
    Reading it also mixes the streams among themselves by the square, and so is done once."""

    weight: Tensor
    gates: SinkhornGates | None  # the head takes the streams' mean, and leaves them as they are


PreNorm = RmsNorm | HyperMixer | SinkhornMixer | DepthNorm
"""What turns the residual streams into a block's input."""


@dataclass(frozen=True, eq=False)
class StreamWrite:
    """How a block's output reaches one of the streams that a `DepthNorm` reads."""

    conv: ShortConv
    stream: int
    adds: bool = True  # or it starts the stream afresh


class Gating(IntEnum):
    """How a feed-forward block joins g and u, the outputs of its gate and up matrices."""

    SWIGLU = 0  # silu(g) * u
    CLAMPED_SWIGLU = 1  # g * sigmoid(1.702 * g) * (u + 1), with g at most 7 and u within -7 and 7
    GEGLU = 2  # gelu(g) * u, by the approximation with tanh
    CAPPED_SWIGLU = 3  # 4 * tanh(g / 4) * sigmoid(g) * 25 * tanh(u / 25)
    LIMITED_SWIGLU = 4  # silu(g) * u, with g at most 10 and u within -10 and 10


@dataclass(frozen=True, eq=False)
class FeedForward:
    """`down @ gating(gate @ x, up @ x)`: one expert, or a layer's experts stacked on a first axis."""

    gate: Tensor
    up: Tensor
    down: Tensor
    gating: Gating = Gating.SWIGLU

    @property
    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate, self.up, self.down

    @property
    def width(self) -> int:
        return self.gate.rows

    @property
    def is_scaled(self) -> bool:
        return any(matrix.scale for matrix in self.matrices)

    def scales(self) -> NDArray[np.float32]:
        """(experts, 3), read from the file."""
        return np.stack([scales_of(matrix) for matrix in self.matrices], -1)


@dataclass(frozen=True, eq=False)
class SharedExpert:
    expert: FeedForward
    gate: Tensor | None = None  # one row; its sigmoid weighs the expert


@dataclass(frozen=True, eq=False)
class Moe:
    """The `used` experts with the highest router logits (of equals, the lower number), weighed by their softmax.

    A dense model's feed-forward block is a single expert with no router, so the expert tier can leave it to the CPU.
    """

    layer: int  # in `Model.layers`, or -1 in a leading layer
    router: Tensor | None
    experts: FeedForward
    used: int
    shared: SharedExpert | None = None
    sigmoid: bool = False  # their sigmoids, as shares of the sum of those, weigh them instead
    router_norm: Tensor | None = None  # the router then reads the residual stream through it, not the block's input
    choice_bias: Tensor | None = None  # (experts,): the highest `sigmoid(logit) + bias` are used instead
    routed_scale: float = 1.0  # multiplies the routed experts' weights
    repeat: int = 0  # in `Model.repeats`, its `visit`

    @property
    def visit(self) -> int:
        """Its row in a record of routing: `Model.layers` come first, and then `Model.repeats`."""
        return self.repeat or self.layer

    @property
    def count(self) -> int:
        return self.router.rows if self.router else 1


@dataclass(frozen=True)
class NgramHash:
    multipliers: tuple[int, ...]  # one for the token and for each predecessor
    head_sizes: tuple[int, ...]  # the heads of bigrams first, then of trigrams, and so on
    head_offsets: tuple[int, ...]
    reset_token: int

    @cached_property
    def packed(self) -> bytes:
        """As greenroom.h's gr_ngram_hash."""
        counts = len(self.multipliers), len(self.head_sizes), self.reset_token
        return np.array([*counts, *self.multipliers, *self.head_sizes, *self.head_offsets], np.int64).tobytes()


@dataclass(frozen=True, eq=False)
class Ngram:
    """Adds hashed n-gram embeddings to every stream. The table is only ever read a row at a time."""

    table: Tensor
    hash: NgramHash
    key: Tensor
    value: Tensor
    key_norm: Tensor
    query_norm: Tensor
    conv_norm: Tensor
    conv: Tensor  # (streams * hidden, taps)
    dilation: int


@dataclass(frozen=True, eq=False)
class ParallelBlock:
    """A dense block that runs beside a layer's experts. Each of the two has its output normalised before the sum."""

    norm: RmsNorm
    block: FeedForward
    post_norm: Tensor
    experts_post_norm: Tensor


@dataclass(frozen=True, eq=False)
class LayerEmbeddings:
    """A token's input for each layer: `rms(projection @ embedding) * norm`, plus its row of the table times the
    square root of an input's width. The table is only ever read a row at a time."""

    table: Tensor  # (vocab, layers * width)
    projection: Tensor  # (layers * width, hidden)
    norm: Tensor  # (layers, width)


@dataclass(frozen=True, eq=False)
class LayerInput:
    """A layer's last block, which reads the stream R without a norm: `output @ (gelu(gate @ R) * input)`."""

    embeddings: LayerEmbeddings
    number: int  # of the input
    gate: Tensor
    output: Tensor
    post_norm: Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    mixer_norm: PreNorm
    mixer: Attention | DeltaNet
    moe_norm: PreNorm
    moe: Moe
    ngram: Ngram | None = None
    parallel: ParallelBlock | None = None
    mixer_post_norm: Tensor | None = None  # this and the next normalise a half's output, before it joins the stream
    moe_post_norm: Tensor | None = None
    kv_norms: tuple[PreNorm, PreNorm] | None = None  # if keys and values have other inputs than `Relative` queries
    mixer_write: StreamWrite | None = None
    moe_write: StreamWrite | None = None
    input: LayerInput | None = None
    output_scale: Tensor | None = None  # (1,): multiplies the stream after the layer


@dataclass(frozen=True, eq=False)
class MtpLayer:
    """Multi-token prediction: from the model's state at position p and the token at p + 1, the token at p + 2.

    Each stream starts as `join @ [rms(embedding) * embedding_norm ; (rms(state) * state_norm)[stream]]`, with one rms
    over all streams of the state. The layer then runs at position p, and `head_norm` feeds the model's own head.
    """

    embedding_norm: Tensor  # (hidden,)
    state_norm: Tensor  # (streams * hidden,). Without hyper-connections of its own it has one stream
    join: Tensor  # (hidden, 2 * hidden)
    layer: Layer  # always attention. Its experts are outside the expert tier: on a GPU, all are in VRAM
    head_norm: PreNorm
    path: Path  # of the file that holds it

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (self.layer,)

    @property
    def streams(self) -> int:
        return self.state_norm.columns // self.join.rows

    @property
    def attention(self) -> Attention:
        assert isinstance(self.layer.mixer, Attention)
        return self.layer.mixer

    def dense_tensors(self) -> list[Tensor]:
        """All but the routed experts' matrices."""
        return [tensor for tensor in dict.fromkeys(_tensors_in(self)) if tensor not in self.layer.moe.experts.matrices]


@dataclass(frozen=True, eq=False)
class Assistant:
    """Gemma 4's kind of MTP: a small dense model, whose stream starts as `join @ [embedding ; state]`.

    It has no KV cache, but reads the model's, as far as that has come: all drafts of a step stand at one position.
    """

    join: Tensor  # (its own width, 2 * hidden)
    model: "Model"  # its layers are outside the expert tier
    next_state: Tensor  # (hidden, its own width): from its head's input to the state for the next draft
    path: Path

    streams = 1

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.model.layers

    @property
    def sources(self) -> set[Attention]:
        """The model's blocks whose KV caches it reads."""
        blocks = (layer.mixer for layer in self.layers)
        return {block.kv_from for block in blocks if isinstance(block, Attention) and block.kv_from}

    def dense_tensors(self) -> list[Tensor]:
        shared = set(_tensors_in(tuple(self.sources)))
        found = _tensors_in((self.join, self.layers, self.model.head_norm, self.model.head, self.next_state))
        return [tensor for tensor in dict.fromkeys(found) if tensor not in shared]


Mtp = MtpLayer | Assistant


@dataclass(frozen=True, eq=False)
class Model:
    """The model description, made from the GGUF header alone. The forward pass and the planner both follow it."""

    name: str
    architecture: str
    context: int
    epsilon: float
    embedding: Tensor
    layers: tuple[Layer, ...]
    head_norm: PreNorm
    head: Tensor
    leading: tuple[Layer, ...] = ()  # dense layers before the `layers` of an MoE model. They are outside the tier
    repeats: tuple[Layer, ...] = ()  # a loop's later passes over some of `layers`: the same weights, with own states
    embedding_norm: Tensor | None = None
    streams: int = 1
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies a block's output where there is no HyperMixer to weigh it
    logit_scale: float = 1.0  # multiplies the head's output
    logit_cap: float = 0.0  # if not 0, the head's output x becomes `cap * tanh(x / cap)`
    mtp: Mtp | None = None  # only if it is to be used. It is no part of `layers` or of `dense_tensors`
    tower: Tower | None = None  # only if it is to be used. None of it stays on the device
    read_rows: Callable[[Tensor, ArrayLike, int], NDArray[np.float32]] = dequantize_rows  # of the tables, as floats
    file: GgufFile | None = None  # None for an outline
    whole_layers: tuple[Layer, ...] = ()  # of the model that this is a stage of: see stages.py
    first_layer: int = 0  # among those

    @property
    def has_head(self) -> bool:
        """All but a model's last stage end in the residual streams."""
        return self.first_layer + len(self.layers) >= len(self.whole_layers)

    @property
    def hidden(self) -> int:
        return self.embedding.columns

    @property
    def vocab(self) -> int:
        return self.head.rows

    @property
    def mtp_layer(self) -> MtpLayer | None:
        """`mtp`, if it is of the kind with a KV cache and experts of its own."""
        return self.mtp if isinstance(self.mtp, MtpLayer) else None

    @property
    def draft_head(self) -> Tensor:
        return self.mtp.model.head if isinstance(self.mtp, Assistant) else self.head

    @property
    def block_count(self) -> int:
        """The layers in its file, before any MTP layer."""
        return len(self.leading) + len(self.layers)

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        """In the order in which they run."""
        return self.leading + self.routed_layers

    @property
    def routed_layers(self) -> tuple[Layer, ...]:
        """Those of `all_layers` whose experts are in the tier."""
        end = self.repeats[-1].moe.layer + 1 if self.repeats else 0
        return self.layers[:end] + self.repeats + self.layers[end:]

    @property
    def visits(self) -> list[int]:
        """The layer of each `Moe.visit`."""
        return [layer.moe.layer for layer in self.layers + self.repeats]

    @property
    def short_convs(self) -> list[ShortConv]:
        writes = [write.conv for layer in self.all_layers for write in (layer.mixer_write, layer.moe_write) if write]
        relatives = [block.relative for block in self.attentions if block.relative]
        return writes + [conv for relative in relatives for conv in (relative.key_conv, relative.value_conv)]

    @property
    def is_dense(self) -> bool:
        return self.layers[0].moe.router is None

    @property
    def experts_per_layer(self) -> int:
        return self.layers[0].moe.count

    @property
    def experts_used(self) -> int:
        return self.layers[0].moe.used

    @property
    def expert_count(self) -> int:
        return len(self.layers) * self.experts_per_layer

    @property
    def mixers(self) -> list[Attention | DeltaNet]:
        """The blocks with a KV cache or a recurrent state, the MTP layer's included."""
        blocks = [layer.mixer for layer in self.all_layers] + ([self.mtp_layer.attention] if self.mtp_layer else [])
        return [block for block in blocks if isinstance(block, DeltaNet) or not block.kv_from]

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        """The blocks with a KV cache, the MTP layer's included."""
        return tuple(block for block in self.mixers if isinstance(block, Attention))

    @cached_property
    def has_mrope(self) -> bool:
        return any(block.rope.sections for block in self.attentions)

    @cached_property
    def is_bidirectional(self) -> bool:
        return any(block.bidirectional for block in self.attentions)

    @cached_property
    def ngram(self) -> Ngram | None:
        return next((layer.ngram for layer in self.layers if layer.ngram), None)

    @cached_property
    def layer_embeddings(self) -> LayerEmbeddings | None:
        return first.embeddings if (first := self.layers[0].input) else None

    @property
    def table_width(self) -> int:
        """The values that a token reads from the n-gram table, or from that of the layers' embeddings."""
        if self.layer_embeddings:
            return self.layer_embeddings.table.columns
        return self.ngram.key.columns if self.ngram else 0

    @cached_property
    def expert_bias_bytes(self) -> int:
        """They count as dense, so that slots and host copies hold only matrices."""
        return sum(matrix.bias.nbytes for layer in self.layers for matrix in layer.moe.experts.matrices if matrix.bias)

    def dense_tensors(self) -> list[Tensor]:
        """What stays on the device: all but the routed experts' matrices and the tables that are read by the row."""
        return list(self._dense_tensors)

    def body_tensors(self) -> list[Tensor]:
        """The dense tensors but the head, which a prefill runs for its last token only."""
        return [tensor for tensor in self._dense_tensors if tensor is not self.head]

    @cached_property
    def _dense_tensors(self) -> tuple[Tensor, ...]:
        apart = {matrix for layer in self.layers for matrix in layer.moe.experts.matrices}
        apart |= {block.table for block in (self.ngram, self.layer_embeddings) if block}
        found = _tensors_in((self.all_layers, self.head_norm, self.head) if self.has_head else self.all_layers)
        return tuple(dict.fromkeys(tensor for tensor in found if tensor not in apart))


def _tensors_in(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
        yield from _tensors_in(part.bias)
    elif isinstance(part, tuple):
        for item in part:
            yield from _tensors_in(item)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors_in(getattr(part, field.name))
