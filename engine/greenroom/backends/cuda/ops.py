"""The operations that decode steps and prefill share: they launch the same kernels for these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.launch import Argument, Kernel, Launch, ceil_div, template
from greenroom.backends.cuda.state import Places
from greenroom.backends.cuda.state_layout import KvCache, StateLayout
from greenroom.backends.cuda.weights import Weights
from greenroom.experts.layout import ExpertLayout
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
from greenroom.models.depth_blocks import DEPTH_EPSILON, DepthNorm
from greenroom.models.loader import MAX_HEADS_PER_KV_HEAD
from greenroom.models.mixer_blocks import Attention, DeltaNet, Indexer, Relative, ShortConv
from greenroom.planner.cuda_memory import SCORE_BYTES, WARP_HEAD_SIZE
from greenroom.settings import MAX_STEP_ROWS, Settings
from greenroom.weights.types import Tensor

ELEMENTWISE_THREADS = 256
EXPAND_THREADS, CONTRACT_THREADS = 512, 256  # of a block in experts_decode.cuh
_SCORE_THREADS, _SELECT_THREADS, _STAGE_THREADS, _COMBINE_THREADS = 128, 1024, 256, 128
_SCORE_ROWS, _ROUTED_ROWS = 8, 8  # of a block

Units = tuple[torch.Tensor | None, torch.Tensor | None]

Input = Callable[[], torch.Tensor]
"""Gives a pass's input rows on the GPU. A prefill sends them each time, so that they take no VRAM in between."""


class Activation(NamedTuple):
    """As in common.cuh. What a matrix produces has only `values`."""

    values: torch.Tensor | None = None
    halves: torch.Tensor | None = None
    runs: Units = (None, None)
    codes: Units = (None, None)
    woven: Units = (None, None)
    scales: torch.Tensor | None = None


@dataclass(frozen=True)
class Loaded:
    """A model on the GPU."""

    model: Model
    settings: Settings
    gpu: Gpu
    weights: Weights


class Residual(NamedTuple):
    """As residual.cuh's Write: the streams, and what the next kernel to read them adds first."""

    streams: torch.Tensor | None
    pending: torch.Tensor | None = None
    inject: torch.Tensor | None = None
    scale: float = 1.0
    kept: float = 1.0

    def last_row(self) -> "Residual":
        """A copy."""
        streams, pending, inject = (None if rows is None else rows[-1:].clone() for rows in self[:3])
        return Residual(streams, pending, inject, self.scale, self.kept)


class Attending(NamedTuple):
    """What attention.cuh's kernels take."""

    queries: torch.Tensor
    cache: KvCache
    selected: torch.Tensor | None
    scoring: Argument
    spans: Argument


class CudaOps(ABC):
    """Implements `models.forward.Ops`."""

    attention_splits: int  # the warps that share one query's keys
    score_splits: int  # the blocks that share the indexer's scores for 8 queries

    def __init__(
        self,
        loaded: Loaded,
        state: StateLayout,
        rows: int,
        places: tuple[Places, Places],
        embeddings: Input,
        table_rows: Input,
    ) -> None:
        """`places` are the model's and the MTP layer's."""
        self.loaded, self.model, self.weights, self.state = loaded, loaded.model, loaded.weights, state
        self.rows, self._embeddings, self._table_rows = rows, embeddings, table_rows
        self.residual = Residual(None, None if loaded.model.first_layer else embeddings())
        self._input_place, self._mtp_place = places
        self.place, self.streams = self._input_place, loaded.model.streams  # until `join`
        self.most_sequences = min(rows, loaded.settings.parallel) if self.place.by_row else 1

    @abstractmethod
    def submit(self, launch: Launch) -> None: ...

    @abstractmethod
    def buffer(self, role: str, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Uninitialised (rows, width), good until the next buffer of the same role."""

    @abstractmethod
    def activation(self, role: str, width: int) -> Activation:
        """Buffers for the forms that `project` reads."""

    @abstractmethod
    def project(self, x: Activation, *matrices: Tensor) -> Sequence[Activation]: ...

    @abstractmethod
    def project_streams(self, x: Activation, matrix: Tensor) -> torch.Tensor:
        """`project` for an input with a row for each stream of each token."""

    @abstractmethod
    def project_heads(self, x: Activation, stack: Tensor) -> Activation: ...

    @abstractmethod
    def mix_streams(self, mixer: HyperMixer) -> Activation: ...

    @abstractmethod
    def delta_net(
        self, block: DeltaNet, qkv: Activation, gate: Activation, alpha: Activation, beta: Activation
    ) -> Activation: ...

    @abstractmethod
    def feed_forward(self, block: FeedForward, x: Activation) -> Activation: ...

    @abstractmethod
    def mix_experts(self, block: Moe, x: Activation) -> Activation: ...

    def run(self, file: str, name: str, grid: tuple[int, ...], threads: int, *arguments: Argument) -> None:
        self.submit(Launch(Kernel(file, name), grid, threads, *arguments))

    def run_elementwise(self, file: str, name: str, count: int, *arguments: Argument) -> None:
        self.run(file, name, (ceil_div(count, ELEMENTWISE_THREADS),), ELEMENTWISE_THREADS, *arguments)

    def receive_streams(self, streams: torch.Tensor) -> None:
        """Begins a later stage's pass. The layers' inputs follow from the embeddings, so they need not cross."""
        if block := self.model.layer_embeddings:
            self.residual = Residual(None, self._embeddings())
            self.embed_layers(block)
        self.residual = Residual(streams)

    def written_streams(self) -> torch.Tensor:
        """For the next stage: with the last block's output added, just as the next kernel would have."""
        self.write_and_normalize(None, Activation())
        assert self.residual.streams is not None
        return self.residual.streams

    def pre_norm(self, block: PreNorm) -> Activation:
        if isinstance(block, HyperMixer):
            return self.mix_streams(block)
        if isinstance(block, DepthNorm):
            return self._depth_input(block)
        return self._read(block, self.activation("normalized", self.model.hidden))

    def add_residual(self, output: Activation) -> None:
        self.residual = self.residual._replace(pending=output.values, scale=float(self.model.residual_scale))

    def write_stream(self, block: StreamWrite, output: Activation) -> None:
        assert self.residual.streams is not None
        stream = self.residual.streams[:, block.stream * self.model.hidden :]
        self._short_conv(block.conv, output, None, stream, block.adds)

    def scale_streams(self, factor: float) -> None:
        self.residual = self.residual._replace(scale=self.residual.scale * factor, kept=factor)

    def normalize(self, x: Activation, weight: Tensor, added: Activation | None = None) -> Activation:
        threads = _threads_for(weight.columns)
        arguments = (x.values, self.weights.floats(weight), self.model.epsilon, added.values if added else None)
        name = template("normalize_parts", weight.columns, threads)
        self.run("residual", name, (weight.rows, self.rows), threads, *arguments)
        return x

    def soft_cap(self, logits: Activation, cap: float) -> Activation:
        count = self.rows * self.model.vocab
        self.run_elementwise("elementwise", "soft_cap", count, logits.values, count, cap)
        return logits

    def as_input(self, x: Activation, width: int) -> Activation:
        out, count = self.activation("staged", width), self.rows * width
        self.run_elementwise("elementwise", "stage_rows", count, x.values, count, out)
        return out

    def concatenate(self, *parts: tuple[Activation, Tensor]) -> Activation:
        widths, sources = [matrix.rows for _, matrix in parts], [*(x.values for x, _ in parts), None][:3]
        out, count = self.buffer(f"joined {parts[0][1].name.split('.', 2)[-1]}", sum(widths)), self.rows * sum(widths)
        self.run_elementwise("elementwise", template("concatenate", *widths), count, count, out, *sources)
        return Activation(out)

    def router_input(self, block: Moe, x: Activation) -> Activation:
        if block.router_norm:
            self.write_and_normalize(block.router_norm, x := self.activation("router input", self.model.hidden))
        return x

    def choose_with_bias(self, block: Moe, logits: torch.Tensor | None) -> None:
        if block.choice_bias:
            name = template("choose_with_bias", block.count, block.used)
            self.run("routing", name, (self.rows,), 32, logits, self.weights.floats(block.choice_bias))

    def short_conv(self, block: ShortConv, x: Activation, dynamic: Activation | None = None) -> Activation:
        self._short_conv(block, x, dynamic, out := self.buffer(block.role, block.taps.rows), adds=False)
        return Activation(out)

    def relative_query(
        self, block: Attention, relative: Relative, projected: Sequence[Activation], key: Activation
    ) -> Activation:
        out = self.buffer("relative query", block.query_width)
        name = template("relative_query", block.heads, block.kv_heads, block.head_size)
        inputs, scales = (x.values for x in (*projected, key)), (relative.query_scale, relative.state_scale)
        arguments = (*inputs, *map(self.weights.floats, scales), *relative.limits, self.place, out)
        self.run("relative", name, (block.heads + block.kv_heads, self.rows), 32, *arguments)
        return Activation(out)

    def attend(
        self,
        block: Attention,
        query: Activation,
        key: Activation | None,
        value: Activation | None,
        index: Sequence[Activation],
    ) -> Activation:
        inputs = tuple(part.values if part else None for part in (query, key, value, *(index or (None, None))))
        return self.attend_in(self.state.kv[block.kv_from or block], block, inputs)

    def attend_in(self, cache: KvCache, block: Attention, inputs: tuple[torch.Tensor | None, ...]) -> Activation:
        """`inputs` is as heads.cuh's HeadInputs."""
        settings, indexer, splits = self.loaded.settings, block.indexer, self._splits(block)
        heads, width = _heads(block, settings.kv == "int8", bool(cache.host_copy)), block.heads * block.head_size

        queries = self.buffer("queries", width, torch.float16)
        index_queries = self.buffer("index queries", indexer.query.rows, torch.float16) if indexer else None
        self._prepare_heads(cache, block, inputs, queries, index_queries)
        selected = (
            self._select_blocks(indexer, heads, (index_queries, inputs[3]), cache.block_keys) if indexer else None
        )
        if indexer and cache.host_copy:
            grid = (indexer.kept_blocks + 1, self.rows)
            self.run("attention", template("stage_blocks", heads), grid, _STAGE_THREADS, cache, selected, self.place)

        spans = (self.buffer("partials", splits * width), self.buffer("totals", splits * block.heads * 2))
        scoring = (inputs[0], self.weights.floats(block.relative.bias if block.relative else None), float(block.scale))
        self.attend_to_keys(block, heads, Attending(queries, cache, selected, scoring, spans))
        out = Activation(self.buffer("latents", width)) if block.latent else self.activation("mixed", width)
        name = template("join_spans", heads, splits)
        joining = (*spans, inputs[0], self.place, out, self.weights.floats(block.sinks))
        threads = block.head_size if self.rows > MAX_STEP_ROWS else 64  # a step's few heads need many multiprocessors
        self.run("attention", name, (block.heads, self.rows, block.head_size // threads), threads, *joining)
        return out

    def attend_to_keys(self, block: Attention, heads: str, given: Attending) -> None:
        splits, warps = self._splits(block), block.kv_heads * _teams(block) * ceil_div(block.head_size, WARP_HEAD_SIZE)
        arguments = (given.queries, given.cache, given.selected, self.place, given.scoring, given.spans)
        self.run("attention", template("attend_spans", heads, splits), (splits, warps, self.rows), 32, *arguments)

    def store_kv(
        self, block: Attention, key: Activation, value: Activation, index_key: Activation | None = None
    ) -> None:
        inputs = (None, key.values, value.values, None, index_key.values if index_key else None)
        self._prepare_heads(self.state.kv[block], block, inputs, None, None)

    def add_ngram(self, block: Ngram) -> None:
        hidden, streams, floats = self.model.hidden, self.model.streams, self.weights.floats
        embedded, count = self.activation("ngram", block.key.columns), self.rows * block.key.columns
        self.run_elementwise("elementwise", "stage_rows", count, self._table_rows(), count, embedded)
        key, value = (part.values for part in self.project(embedded, block.key, block.value))
        query, gates = self.buffer("ngram query", streams * hidden), self.buffer("ngram gates", streams)
        self.write_and_normalize(block.query_norm, Activation(query))
        threads = _threads_for(hidden)
        arguments = (key, value, query, floats(block.key_norm), floats(block.conv_norm), self.model.epsilon, gates)
        self.run("ngram", template("gate_ngram", hidden, streams, threads), (streams, self.rows), threads, *arguments)
        name = template("add_ngram", hidden, streams, block.conv.columns, block.dilation)
        adding = (floats(block.conv), *self.state.recurrent[block], self.place, self.rows, self.residual.streams)
        grid = (ceil_div(streams * hidden, ELEMENTWISE_THREADS), self.most_sequences)
        self.run("ngram", name, grid, ELEMENTWISE_THREADS, key, value, gates, *adding)

    def embed_layers(self, block: LayerEmbeddings) -> None:
        projected = self._project_stream(block.projection)
        self._layer_inputs = self.normalize(projected, block.norm, Activation(self._table_rows())).values

    def gate_input(self, block: LayerInput) -> Activation:
        gate, width = self._project_stream(block.gate), block.gate.rows
        out, count = self.activation("gated input", width), self.rows * width
        name = template("gate_input", block.embeddings.norm.rows, width)
        self.run_elementwise("elementwise", name, count, gate.values, self._layer_inputs, block.number, count, out)
        return out

    def states(self, block: PreNorm) -> Activation:
        if isinstance(block, HyperMixer):
            self.write_and_normalize(block.norm, Activation())
            return Activation(self.residual.streams)
        return self._read(block, Activation(self.buffer("states", self.model.hidden)))

    def keep(self, states: Activation) -> None:
        model = self.loaded.model
        assert model.mtp
        width, first = model.mtp.streams * model.hidden, max(self.rows - MAX_STEP_ROWS, 0)
        grid = (ceil_div(width, ELEMENTWISE_THREADS), self.rows - first)
        arguments = (states.values, self._input_place, first, *self.state.recurrent[model.mtp])
        self.run("mtp", template("keep_states", width), grid, ELEMENTWISE_THREADS, *arguments)

    def join(self, mtp: Mtp, states: Activation | None) -> None:
        hidden, streams, threads = self.model.hidden, mtp.streams, _threads_for(self.model.hidden)
        self.streams = streams
        joined = self.activation("joined", streams * 2 * hidden)
        inputs = (self._embeddings(), states.values if states else None, *self.state.recurrent[mtp], self._input_place)
        weights = (None, None) if isinstance(mtp, Assistant) else (mtp.embedding_norm, mtp.state_norm)
        norms = (*map(self.weights.floats, weights), self.model.epsilon)
        name = template("join_states", hidden, streams, threads)
        self.run("mtp", name, (streams, self.rows), threads, *inputs, *norms, joined)
        self.residual, self.place = Residual(self.project_streams(joined, mtp.join)), self._mtp_place
        if isinstance(mtp, Assistant):
            self.model = mtp.model

    def route(self, block: Moe, logits: Activation, routing: Argument, first_slot: int = 0) -> None:
        name, grid = (
            template("route_rows", block.count, block.used, block.sigmoid),
            (ceil_div(self.rows, _ROUTED_ROWS),),
        )
        slots = (first_slot, ExpertLayout.of(block.experts).nbytes)
        self.run("routing", name, grid, 32 * _ROUTED_ROWS, logits.values, self.rows, routing, *slots)

    def combine_experts(
        self,
        block: Moe,
        routing: Argument,
        outputs: torch.Tensor,
        shared: tuple[Argument, Argument],
        pool: tuple[Argument, Argument] = (None, None),
    ) -> Activation:
        """`shared` is the shared expert's output and logit, and `pool` the doorbell and the mailbox."""
        hidden = self.model.hidden
        out = self.buffer("experts' sum", hidden)
        name = template("combine_experts", self.model.experts_used, hidden)
        grid = (ceil_div(hidden // 4, _COMBINE_THREADS), self.rows)
        self.run(
            "routing", name, grid, _COMBINE_THREADS, routing, outputs, *shared, *pool, out, float(block.routed_scale)
        )
        return Activation(out)

    def begin_delta_net(self, block: DeltaNet, alpha: Activation) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
        """Turns KDA's `alpha` into decays. Gives delta_net.cuh's DeltaNet, DeltaNetWeights and DeltaNetState."""
        sizes = (
            block.key_heads,
            block.value_heads,
            block.head_size,
            block.conv.columns,
            block.silu_gate,
            block.grouped,
            bool(block.kda),
        )
        weights = tuple(map(self.weights.floats, (block.conv, block.decay_rate, block.time_bias, block.norm)))
        if block.kda:
            name, count = template("channel_decays", template("DeltaNet", *sizes)), self.rows * block.kda.alpha_up.rows
            self.run_elementwise("delta_net", name, count, alpha.values, weights, block.kda.floor, count)
        return template("DeltaNet", *sizes), weights, self.state.recurrent[block]

    def write_and_normalize(self, norm: Tensor | None, out: Activation) -> None:
        model, streams, threads = self.model, self.residual.streams, _threads_for(self.model.hidden)
        if streams is None:
            streams = self.buffer("streams", self.streams * model.hidden)
        name = template("write_and_normalize", model.hidden, self.streams, threads)
        arguments = (self.residual, streams, self.weights.floats(norm), model.epsilon, out)
        self.run("residual", name, (self.streams, self.rows), threads, *arguments)
        self.residual = Residual(streams)

    def _splits(self, block: Attention) -> int:
        return ceil_div(self.attention_splits, _teams(block))

    def _read(self, block: RmsNorm | SinkhornMixer | DepthNorm, out: Activation) -> Activation:
        if not isinstance(block, SinkhornMixer):
            self.write_and_normalize(block.weight, out)
            return out
        hidden, epsilon, floats, gates = self.model.hidden, self.model.epsilon, self.weights.floats, block.gates
        wide, threads, streams = self.streams * hidden, _threads_for(hidden), self.residual.streams
        streams = self.buffer("streams", wide) if streams is None else streams
        flat, name = (
            self.activation("flat", wide) if gates else Activation(),
            template("write_and_flatten", hidden, threads),
        )
        self.run("sinkhorn", name, (self.rows,), threads, self.residual, streams, epsilon, flat)
        gating: Argument = (None,) * 5
        inject = self.buffer("inject", self.streams) if gates else None
        if gates:
            (logits,) = self.project(flat, gates.matrix)
            gating = (logits.values, floats(gates.scales), floats(gates.base), gates.iterations, gates.epsilon)
        name, norm = template("sinkhorn_mix", hidden, threads), (floats(block.weight), epsilon, out)
        self.run("sinkhorn", name, (self.rows,), threads, streams, gating, inject, *norm)
        self.residual = Residual(streams, inject=inject)
        return out

    def _depth_input(self, block: DepthNorm) -> Activation:
        model, message, floats, threads = (
            self.model,
            block.message,
            self.weights.floats,
            _threads_for(self.model.hidden),
        )
        if self.residual.streams is None:
            self.write_and_normalize(None, Activation())
        name, out = (
            template("mix_depth", model.hidden, model.streams, threads),
            self.activation("normalized", model.hidden),
        )
        mixes = ((floats(mix.query), mix.mask) for mix in (block.mix, (message or block).mix))
        mixing, norm = (self.residual.streams, *mixes, DEPTH_EPSILON), (floats(block.weight), model.epsilon, out)
        if not message:
            self.run("depth", name, (1, self.rows), threads, *mixing, None, *norm)
            return out
        pairs, normed = self.buffer("pairs", 2 * model.hidden), self.activation("normed pairs", 2 * model.hidden)
        self.run("depth", name, (2, self.rows), threads, *mixing, pairs, None, model.epsilon, normed)
        low, count = self.activation("message", message.down.rows), self.rows * message.down.rows
        self.run_elementwise(
            "elementwise", "stage_rows", count, self.project(normed, message.down)[0].values, count, low
        )
        gates = (gate.values for gate in self.project(low, message.gain, message.forget))
        self.run("depth", template("add_message", model.hidden, threads), (self.rows,), threads, pairs, *gates, *norm)
        return out

    def _short_conv(
        self, block: ShortConv, x: Activation, dynamic: Activation | None, out: torch.Tensor, adds: bool
    ) -> None:
        name = template("short_conv", *block.taps.shape, block.heads, out.stride(0))
        taps = (self.weights.floats(block.taps), dynamic.values if dynamic else None, block.scale)
        arguments = (x.values, *taps, *self.state.recurrent[block], self.place, out.data_ptr(), int(adds))
        self.run(
            "relative",
            name,
            (ceil_div(block.taps.rows, ELEMENTWISE_THREADS), self.rows),
            ELEMENTWISE_THREADS,
            *arguments,
        )

    def _project_stream(self, matrix: Tensor) -> Activation:
        self.write_and_normalize(None, stream := self.activation("normalized", self.model.hidden))
        return self.project(stream, matrix)[0]

    def _prepare_heads(
        self, cache: KvCache, block: Attention, inputs: Argument, queries: Argument, index_queries: Argument
    ) -> None:
        settings, indexer = self.loaded.settings, block.indexer
        if block.window and cache.tokens < min(settings.max_context, block.window + self.rows):
            raise ValueError(f"A pass of {self.rows} rows is more than was planned for")
        norms = (block.query_norm, block.key_norm, *((indexer.query_norm, indexer.key_norm) if indexer else [None] * 2))
        sections = block.rope.sections[1:] or (0, 0)
        pooling, floats = indexer.pooling if indexer else None, self.weights.floats
        pooled = (floats(pooling.key_bias), floats(pooling.positions)) if pooling else (0, 0)
        weights: Argument = (
            *map(floats, norms),
            self.weights.frequencies(block.rope),
            sections,
            pooled,
            block.rope_lead,
        )
        query_heads = 0 if queries is None else block.heads + (indexer.heads if indexer else 0)
        name = template("prepare_heads", _heads(block, settings.kv == "int8", bool(cache.host_copy)))
        arguments = (inputs, weights, cache, self.place, self.model.epsilon, queries, index_queries)
        kv_heads = 0 if block.kv_from else block.kv_heads
        self.run("heads", name, (query_heads + kv_heads + bool(indexer), self.rows), 32, *arguments)

    def _select_blocks(
        self, indexer: Indexer, heads: str, queries: tuple[Argument, Argument], block_keys: int
    ) -> torch.Tensor:
        """`queries` are the prepared halves, and the floats that they came from."""
        stride = ceil_div(self.loaded.settings.max_context, 4 * indexer.block_tokens) * 4
        at_once = min(self.rows, max(MAX_STEP_ROWS, SCORE_BYTES // (4 * stride)))
        scores = self.buffer("scores", ceil_div(at_once * stride, self.rows), torch.int32)
        selected = self.buffer("selected", indexer.kept_blocks, torch.int32)
        for first in range(0, self.rows, at_once):
            count = min(at_once, self.rows - first)
            groups = self.most_sequences if self.place.by_row else ceil_div(count, _SCORE_ROWS)
            grid = (min(self.score_splits, ceil_div(stride, _SCORE_THREADS // 2)), groups)
            scoring = (queries[0], block_keys, self.place, first, first + count, scores, stride, queries[1])
            self.run("indexer", template("score_blocks", heads), grid, _SCORE_THREADS, *scoring)
            selecting = (scores, stride, self.place, first, selected)
            self.run("indexer", template("select_blocks", heads), (count,), _SELECT_THREADS, *selecting)
        return selected


def expert_template(expert: FeedForward | None) -> str:
    """As experts_decode.cuh's Expert."""
    if not expert:
        return template("Expert", 0, 0, 0, 0)
    types = (matrix.type.id for matrix in expert.matrices)
    return template("Expert", *types, expert.width, bool(expert.gate.bias), expert.gating, expert.is_scaled)


def contract_blocks(experts: FeedForward) -> int:
    """For one expert's down matrix, in experts_decode.cuh."""
    return ceil_div(experts.down.rows, 32 if experts.width > 1536 else 64)


def _heads(block: Attention, int8: bool, offloaded: bool) -> str:
    index = block.indexer
    indexing = (index.heads, index.head_size, index.block_tokens, index.kept_blocks) if index else (0, 0, 1, 0)
    sizes, rope = (block.heads, block.kv_heads, block.head_size), (block.rope.dims, block.rope.adjacent)
    seen, distances = (
        (block.window, bool(block.sinks or block.relative)),
        block.relative.bias.rows if block.relative else 0,
    )
    return template(
        "Heads", *sizes, block.gated, *rope, *indexing, *seen, int8, offloaded, distances, bool(block.latent)
    )


def _teams(block: Attention) -> int:
    """The warps that share a KV head's query heads."""
    return ceil_div(block.heads // block.kv_heads, MAX_HEADS_PER_KV_HEAD)


def _threads_for(width: int) -> int:
    """The most whole warps that share a row evenly."""
    return next(threads for threads in range(768, 0, -32) if width % threads == 0)
