"""The forward pass as a list of native calls: recorded once for a batch's shape, then run for every step."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.backends.base import Floats, ModelInput
from greenroom.backends.cpu.dispatch import Choices
from greenroom.backends.cpu.fetch_thread import FetchThread
from greenroom.backends.cpu.state import SequenceState
from greenroom.backends.cpu.weights import NativeWeights
from greenroom.backends.cpu.workspace import Workspace
from greenroom.models.blocks import (
    Assistant,
    FeedForward,
    HyperMixer,
    LayerEmbeddings,
    LayerInput,
    Model,
    Moe,
    Mtp,
    Ngram,
    PreNorm,
    RmsNorm,
    SinkhornMixer,
    StreamWrite,
)
from greenroom.models.depth_blocks import DEPTH_EPSILON, DepthMix, DepthNorm
from greenroom.models.mixer_blocks import Attention, DeltaNet, Indexer, Relative, ShortConv
from greenroom.native import Pool
from greenroom.native.library import converted_call, library
from greenroom.native.structures import Projection
from greenroom.settings import MAX_STEP_ROWS
from greenroom.weights.types import Tensor

Calls = list[tuple[Callable[..., int | None], list[object]]]


@dataclass
class Part:
    """One sequence's rows of a pass. The calls hold its integers, so they see each pass's values."""

    state: SequenceState
    rows: int
    at_start: bool  # with an MTP layer, rows at position 0 need a list of calls of their own
    position: ctypes.c_int = field(default_factory=ctypes.c_int)
    mtp_position: ctypes.c_int = field(default_factory=ctypes.c_int)
    last_position: ctypes.c_int = field(default_factory=ctypes.c_int)  # in a draft: the last that the model has run
    accepted: ctypes.c_int = field(default_factory=ctypes.c_int)
    certain: ctypes.c_int = field(default_factory=ctypes.c_int)


class _Rows(NamedTuple):
    """Where a part stands in the model's pass, or in the MTP layer's."""

    part: Part
    position: ctypes.c_int
    length: int
    at: slice


def _laid_out(parts: Sequence[Part], in_mtp: bool) -> list[_Rows]:
    laid, row = [], 0
    for part in parts:
        count = part.rows - (in_mtp and part.at_start)
        laid.append(_Rows(part, part.mtp_position if in_mtp else part.position, count, slice(row, row := row + count)))
    return laid


class CpuOps:
    """Each operation adds calls to the list, and returns the buffer that they will fill.

    A buffer is overwritten by the next operation that asks the workspace for the same role. Without a `fetcher`,
    each expert runs from where `weights` finds it, and nothing is copied.
    """

    def __init__(
        self,
        model: Model,
        weights: NativeWeights,
        parts: Sequence[Part],
        pool: Pool,
        workspace: Workspace,
        fetcher: FetchThread | None,
    ) -> None:
        self._model, self._weights, self._pool, self._workspace, self._fetcher = (
            model,
            weights,
            pool,
            workspace,
            fetcher,
        )
        self._input_parts, self._mtp_parts = _laid_out(parts, False), _laid_out(parts, True)
        self._parts, self._rows = self._input_parts, self._input_parts[-1].at.stop
        self._library = library()
        self._calls: Calls = []
        self._embeddings: Floats | None = None
        self._inject: Floats | None = None
        self._stream_count = model.streams
        self._table_rows: Floats | None = None
        self._ahead = workspace.rows("ahead", self._rows, 1, np.int32) if model.is_bidirectional else None
        self.streams = self._streams = self._buffer("streams", model.streams * model.hidden)  # `join` leaves the first
        self.routing = np.empty((len(model.visits), self._rows, model.experts_used), np.int32)

    def load(self, number: int, inputs: ModelInput, accepted: int = 0, certain: int = 0) -> None:
        """This part follows `accepted` rows that might have been rejected, and its own first `certain` cannot be."""
        part, _, _, at = self._input_parts[number]
        part.position.value, part.mtp_position.value = inputs.position, max(inputs.position - 1, 0)
        part.accepted.value, part.certain.value = accepted, certain
        self.streams[at].reshape(inputs.rows, self._model.streams, -1)[:] = inputs.embeddings[:, None]
        if self._embeddings is not None:
            self._embeddings[self._mtp_parts[number].at] = inputs.embeddings[int(part.at_start) :]
        if self._table_rows is not None:
            self._table_rows[at] = inputs.table_rows
        if self._ahead is not None:
            self._ahead[at, 0] = 0 if inputs.ahead is None else inputs.ahead

    def load_draft(self, inputs: ModelInput, sequence_position: int) -> None:
        self.load(0, inputs)
        self._input_parts[0].part.last_position.value = sequence_position - 1

    @property
    def recorded(self) -> int:
        """How many calls there are so far."""
        return len(self._calls)

    def run(self, first: int = 0, end: int | None = None) -> None:
        self._run(self._calls[first:end])

    def pre_norm(self, block: PreNorm) -> Floats:
        if isinstance(block, RmsNorm):
            return self._norm("input", self._streams, block.weight)
        if isinstance(block, SinkhornMixer):
            return self.normalize(self._mix_by_sinkhorn(block), block.weight)
        if isinstance(block, DepthNorm):
            return self.normalize(self._depth_input(block), block.weight)
        normed = self._norm("normed", self._streams, block.norm)
        low, *inject = self._project("mixer down", normed, block.down, *([block.inject] if block.inject else []))
        self._inject = inject[0] if inject else None
        self._call(self._library.gr_silu_in_place, low, low.size, self._model.streams)
        (gates,) = self._project("mixer up", low, block.up)
        x = self._buffer("input", self._model.hidden)
        self._pooled(self._library.gr_read_streams, normed, gates, *self._shape, x)
        return x

    def add_residual(self, output: Floats) -> None:
        scale = self._model.residual_scale
        self._pooled(self._library.gr_write_streams, self._streams, output, self._inject, scale, *self._shape)

    def write_stream(self, block: StreamWrite, output: Floats) -> None:
        self._short_conv(block.conv, output, None, self._streams[:, block.stream * self._model.hidden :], block.adds)

    def scale_streams(self, factor: float) -> None:
        self._calls.append((_multiply, [self._streams, np.float32(factor)]))

    def normalize(self, x: Floats, weight: Tensor, added: Floats | None = None) -> Floats:
        sizes = self._rows, weight.rows, weight.columns
        self._pooled(self._library.gr_rms_norm, x, self._weights.floats(weight), *sizes, self._model.epsilon, x)
        if added is not None:
            self._pooled(self._library.gr_write_streams, x, added, None, 1.0, self._rows, 1, x.shape[1])
        return x

    def soft_cap(self, logits: Floats, cap: float) -> Floats:
        self._pooled(self._library.gr_cap_in_place, logits, logits.size, cap)
        return logits

    def feed_forward(self, block: FeedForward, x: Floats) -> Floats:
        out, first = self._buffer("dense", self._model.hidden), self._workspace.rows("zeros", self._rows, 1, np.int32)
        self._pooled(self._library.gr_run_experts, self._weights.experts[block], x, self._rows, first, 1, out)
        return out

    def project(self, x: Floats, *matrices: Tensor) -> Sequence[Floats]:
        return self._project("logits" if matrices[0] is self._model.head else _role_of(matrices[0]), x, *matrices)

    def project_heads(self, x: Floats, stack: Tensor) -> Floats:
        heads = stack.shape[0]
        out, starts = self._buffer(_role_of(stack), heads * stack.rows), range(0, stack.nbytes, stack.matrix_bytes)
        each = (Projection(stack.address + start, out.ctypes.data, stack.type.id, stack.rows) for start in starts)
        self._pooled(self._library.gr_project_heads, (Projection * heads)(*each), heads, x, self._rows, stack.columns)
        return out

    def as_input(self, x: Floats, width: int) -> Floats:
        return x

    def concatenate(self, *parts: tuple[Floats, Tensor]) -> Floats:
        out = self._buffer(("joined", _role_of(parts[0][1])), sum(matrix.rows for _, matrix in parts))
        self._calls.append((_concatenate, [[rows for rows, _ in parts], out]))
        return out

    def delta_net(self, block: DeltaNet, qkv: Floats, gate: Floats, alpha: Floats, beta: Floats) -> Floats:
        out = self._buffer("mixed", block.output.columns)
        projected = self._convolve(qkv, block.conv), gate, alpha, beta
        for part, position, rows, at in self._parts:
            arguments = position, rows, part.accepted, part.certain, *_own(at, *projected, out)
            self._pooled(self._library.gr_run_delta_net, part.state[block], *arguments)
        return out

    def attend(
        self, block: Attention, query: Floats, key: Floats | None, value: Floats | None, index: Sequence[Floats]
    ) -> Floats:
        kept = None
        if block.indexer:
            kept = self._workspace.rows("kept", self._rows, block.indexer.kept_blocks, np.int32)
            self._for_each_part(self._library.gr_select_blocks, block.indexer, *index, kept)
        out = self._buffer("mixed", block.heads * block.head_size)
        ahead = self._ahead if block.bidirectional else None
        self._for_each_part(self._library.gr_attend, block, query, key, value, kept, ahead, out)
        return out

    def short_conv(self, block: ShortConv, x: Floats, dynamic: Floats | None = None) -> Floats:
        self._short_conv(block, x, dynamic, out := self._buffer(block.role, x.shape[1]), adds=False)
        return out

    def relative_query(self, block: Attention, relative: Relative, projected: Sequence[Floats], key: Floats) -> Floats:
        out = self._buffer("relative query", block.query_width)
        for part, position, rows, at in self._parts:
            arguments = part.state[relative], *_own(at, *projected, key, out)
            self._pooled(self._library.gr_relative_query, part.state[block], position, rows, *arguments)
        return out

    def store_kv(self, block: Attention, key: Floats, value: Floats, index_key: Floats | None = None) -> None:
        if block.indexer:
            self._for_each_part(self._library.gr_select_blocks, block.indexer, None, index_key, None)
        self._for_each_part(self._library.gr_attend, block, None, key, value, None, None, None)

    def mix_experts(self, block: Moe, x: Floats) -> Floats:
        rows, used, hidden = self._rows, block.used, self._model.hidden
        gates = [block.shared.gate] if block.shared and block.shared.gate else []
        logits, *gate = self._router_logits("router", block, x, *gates)
        if block.choice_bias:
            bias = self._weights.floats(block.choice_bias)
            self._pooled(self._library.gr_choose_with_bias, logits, bias, rows, block.count, used)
        in_tier, weights = block.layer < len(self.routing), self._buffer("weights", used)
        chosen = self.routing[block.visit] if in_tier else self._workspace.rows("MTP routing", rows, used, np.int32)
        self._pooled(self._library.gr_route, logits, rows, block.count, used, block.sigmoid, chosen, weights)
        outputs = self._buffer("experts", used * hidden)
        if (
            (misses := self._weights.reads_ahead)
            and rows <= MAX_STEP_ROWS
            and block.layer + 1 < len(self._model.layers)
        ):
            predicted = self._route_next_layer(block, x)
            self._call(self._library.gr_misses_predict, misses.handle, block.layer + 1, predicted, rows, used)
        if self._fetcher:
            self._run_with_fetches(self._fetcher, block, x, outputs)
        else:
            self._pooled(
                self._library.gr_run_experts, self._weights.experts[block.experts], x, rows, chosen, used, outputs
            )
        shared = self.feed_forward(block.shared.expert, x) if block.shared else None
        out, shared_gate = self._buffer("mixed", hidden), gate[0] if gate else None
        terms = outputs, weights, shared, shared_gate, block.routed_scale
        self._pooled(self._library.gr_weigh_experts, *terms, rows, used, hidden, out)
        return out

    def add_ngram(self, block: Ngram) -> None:
        width = self._streams.shape[1]
        self._table_rows = self._buffer("table rows", block.key.columns)
        keys, value = self.project(self._table_rows, block.key, block.value)
        keys = self._norm("n-gram keys", keys, block.key_norm)
        queries = self._norm("normed", self._streams, block.query_norm)
        gated = self._buffer("n-gram", width)
        self._pooled(self._library.gr_gate_ngram, keys, queries, value, *self._shape, gated)
        for term in gated, self._convolve(self._norm("normed", gated, block.conv_norm), block.conv):
            self._pooled(self._library.gr_write_streams, self._streams, term, None, 1.0, self._rows, 1, width)

    def embed_layers(self, block: LayerEmbeddings) -> None:
        self._table_rows = self._buffer("table rows", block.table.columns)
        (projected,) = self._project("layer inputs", self._streams, block.projection)
        self._layer_inputs = self.normalize(projected, block.norm, self._table_rows)

    def gate_input(self, block: LayerInput) -> Floats:
        (gate,), width = self._project("input gate", self._streams, block.gate), block.gate.rows
        inputs = self._layer_inputs[:, block.number * width :]
        self._pooled(self._library.gr_geglu_in_place, gate, inputs, self._rows, width, self._layer_inputs.shape[1])
        return gate

    def states(self, block: PreNorm) -> Floats:
        return self._streams if isinstance(block, HyperMixer) else self.pre_norm(block)

    def keep(self, states: Floats) -> None:
        for part, _, _, at in self._input_parts:
            self._calls.append((_keep_states, [part, states[at]]))

    def join(self, mtp: Mtp, states: Floats | None) -> None:
        self._parts, self._rows = self._mtp_parts, self._mtp_parts[-1].at.stop
        self._stream_count, self._inject = mtp.streams, None
        rows, streams, hidden = self._shape
        earlier = self._buffer("earlier states", streams * hidden)
        for given, own in zip(self._input_parts, self._mtp_parts, strict=True):
            self._calls.append((_recall_states, [own.part, *_own(given.at, states), earlier[own.at]]))
        self._embeddings = self._buffer("embeddings", hidden)
        if isinstance(mtp, Assistant):
            self._model = mtp.model
            self._parts = [own._replace(position=own.part.last_position) for own in self._parts]
        else:
            self.normalize(self._embeddings, mtp.embedding_norm)
            self.normalize(earlier, mtp.state_norm)
        joined = self._buffer("joined", streams * 2 * hidden).reshape(rows, streams, 2, hidden)
        self._calls.append((np.copyto, [joined[:, :, 0], self._embeddings[:, None]]))
        self._calls.append((np.copyto, [joined[:, :, 1], earlier.reshape(rows, streams, hidden)]))
        self._streams = self._buffer("MTP streams", streams * mtp.join.rows)
        self._project_into([self._streams], joined.reshape(rows * streams, 2 * hidden), [mtp.join])

    def _mix_by_sinkhorn(self, block: SinkhornMixer) -> Floats:
        (rows, streams, hidden), floats = self._shape, self._weights.floats
        x, gating = self._buffer("input", hidden), list[object]((None, None, None, 0, 0.0))
        if gates := block.gates:
            wide = streams * hidden
            normed, ones = self._buffer("normed", wide), self._weights.ones(wide)
            self._pooled(self._library.gr_rms_norm, self._streams, ones, rows, 1, wide, self._model.epsilon, normed)
            (logits,), self._inject = self._project("mixer down", normed, gates.matrix), self._buffer("inject", streams)
            gating = [logits, floats(gates.scales), floats(gates.base), gates.iterations, gates.epsilon]
        self._pooled(self._library.gr_sinkhorn_mix, self._streams, *gating, rows, hidden, self._inject, x)
        return x

    def _depth_input(self, block: DepthNorm) -> Floats:
        hidden = self._model.hidden

        def mix(what: DepthMix, out: Floats) -> None:
            query = what.mask, self._weights.floats(what.query), DEPTH_EPSILON
            self._pooled(self._library.gr_mix_depth, self._streams, *query, *self._shape, out, _stride(out))

        x = self._buffer("input", hidden)
        if not (message := block.message):
            mix(block.mix, x)
            return x
        pairs, normed = (self._buffer(role, 2 * hidden) for role in ("pairs", "normed pairs"))
        mix(block.mix, pairs)
        mix(message.mix, pairs[:, hidden:])
        sizes = self._rows * 2, 1, hidden, self._model.epsilon
        self._pooled(self._library.gr_rms_norm, pairs, self._weights.ones(hidden), *sizes, normed)
        (low,) = self._project("message down", normed, message.down)
        gates = self._project("message up", low, message.gain, message.forget)
        self._pooled(self._library.gr_add_message, pairs, *gates, self._rows, hidden, x)
        return x

    def _short_conv(self, block: ShortConv, x: Floats, dynamic: Floats | None, out: Floats, adds: bool) -> None:
        for part, position, rows, at in self._parts:
            arguments = *_own(at, x, dynamic), block.heads, block.scale, out[at], _stride(out), adds
            self._pooled(self._library.gr_short_conv, part.state[block], position, rows, *arguments)

    def _router_logits(self, role: str, block: Moe, x: Floats, *beside: Tensor) -> list[Floats]:
        """A dense block's are zeros, which choose its one expert at a weight of 1."""
        if block.router_norm:
            x = self._norm("router input", self._streams, block.router_norm)
        return self._project(role, x, block.router, *beside) if block.router else [self._buffer("no router", 1)]

    def _route_next_layer(self, block: Moe, x: Floats) -> Choices:
        rows, used = self._rows, block.used
        (logits,) = self._router_logits("next router", self._model.layers[block.layer + 1].moe, x)
        predicted: Choices = self._workspace.rows("predicted", rows, used, np.int32)
        weights = self._buffer("predicted weights", used)
        self._pooled(self._library.gr_route, logits, rows, block.count, used, block.sigmoid, predicted, weights)
        return predicted

    def _run_with_fetches(self, fetcher: FetchThread, block: Moe, x: Floats, outputs: Floats) -> None:
        """Leaves it to the fetcher when each of a layer's experts runs, and whether the next layer's router does."""
        rows, used = self._rows, block.used
        some, predicted = (self._workspace.rows(role, rows, used, np.int32) for role in ("some pairs", "predicted"))
        with self._apart() as experts:
            self._pooled(
                self._library.gr_run_experts, self._weights.experts[block.experts], x, rows, some, used, outputs
            )
        with self._apart() as next_router:
            if block.layer + 1 < len(self._model.layers) and not self._weights.reads_ahead:  # or it has run
                self._route_next_layer(block, x)

        def predict() -> Choices:
            self._run(next_router)
            return predicted

        def compute(pairs: Choices) -> None:
            some[:] = pairs
            self._run(experts)

        self._calls.append((fetcher.serve, [block, self.routing[block.visit], predict, compute]))

    @contextmanager
    def _apart(self) -> Iterator[Calls]:
        """Records calls in a list of their own."""
        calls, self._calls = self._calls, []
        yield self._calls
        self._calls = calls

    def _run(self, calls: Calls) -> None:
        for function, arguments in calls:
            if status := function(*arguments):
                self._pool.check(status, self)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self._rows, self._stream_count, self._model.hidden

    def _buffer(self, role: object, width: int) -> Floats:
        return self._workspace.rows(role, self._rows, width)

    def _norm(self, role: str, x: Floats, weight: Tensor) -> Floats:
        out = self._buffer(role, x.shape[1])
        self._pooled(self._library.gr_rms_norm, x, self._weights.floats(weight), *self._shape, self._model.epsilon, out)
        return out

    def _convolve(self, x: Floats, taps: Tensor) -> Floats:
        out = self._buffer("convolved", x.shape[1])
        self._for_each_part(self._library.gr_convolve, taps, x, out)
        return out

    def _for_each_part(
        self, function: Callable[..., int], block: Attention | Indexer | Tensor, *arrays: NDArray[Any] | None
    ) -> None:
        """An operation on a block's state. Each array has a row for each of the pass's."""
        for part, position, rows, at in self._parts:
            if rows:
                self._pooled(function, part.state[block], position, rows, *_own(at, *arrays))

    def _project(self, role: str, x: Floats, *matrices: Tensor) -> list[Floats]:
        outs = [self._buffer((role, number), matrix.rows) for number, matrix in enumerate(matrices)]
        self._project_into(outs, x, matrices)
        return outs

    def _project_into(self, outs: Sequence[Floats], x: Floats, matrices: Sequence[Tensor]) -> None:
        projections = (Projection * len(matrices))()
        for number, (matrix, out) in enumerate(zip(matrices, outs, strict=True)):
            bias, scale = (part and self._weights.floats(part) for part in (matrix.bias, matrix.scale))
            projections[number] = Projection(matrix.address, out.ctypes.data, matrix.type.id, matrix.rows, bias, scale)
        self._pooled(self._library.gr_project, projections, len(matrices), x, *x.shape)

    def _pooled(self, function: Callable[..., int], *arguments: object) -> None:
        self._call(function, self._pool.handle, *arguments)

    def _call(self, function: Callable[..., int], *arguments: object) -> None:
        if self._rows:  # a sequence's first token alone gives the MTP layer nothing to do
            self._calls.append(converted_call(function, map(_by_address, arguments)))


def _multiply(values: Floats, factor: np.float32) -> None:
    values *= factor


def _concatenate(parts: list[Floats], out: Floats) -> None:
    np.concatenate(parts, 1, out=out)


def _role_of(matrix: Tensor) -> str:
    """The same in every layer."""
    return matrix.name.split(".", 2)[-1]


def _stride(rows: Floats) -> int:
    return rows.strides[0] // rows.itemsize


def _own(at: slice, *arrays: NDArray[Any] | None) -> list[Any]:
    return [None if array is None else array[at] for array in arrays]


def _keep_states(part: Part, states: Floats) -> None:
    ring, last = part.state.kept_states, np.arange(len(states))[-MAX_STEP_ROWS:]
    ring[(part.position.value + last) % len(ring)] = states[last]


def _recall_states(part: Part, states: Floats | None, earlier: Floats) -> None:
    """The state before each of the MTP layer's rows."""
    ring, kept = part.state.kept_states, int(not part.at_start)
    earlier[:kept] = ring[part.mtp_position.value % len(ring)]
    if states is not None:
        earlier[kept:] = states[:-1]


def _by_address(argument: Any) -> object:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    return ctypes.byref(argument) if isinstance(argument, ctypes.Structure) else argument
