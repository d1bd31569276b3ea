"""A prefill chunk's operations: cuBLAS for dense matrices, and tensor-core kernels for the experts."""

from collections.abc import Sequence

import torch

from greenroom.backends.base import Floats, ModelInput
from greenroom.backends.cuda.expert_streaming import ExpertStream, Wave
from greenroom.backends.cuda.launch import Argument, Launch, ceil_div, template
from greenroom.backends.cuda.ops import (
    CONTRACT_THREADS,
    EXPAND_THREADS,
    Activation,
    Attending,
    CudaOps,
    Input,
    Loaded,
    Units,
    contract_blocks,
    expert_template,
)
from greenroom.backends.cuda.state import Places
from greenroom.backends.cuda.state_layout import KvCache, StateLayout
from greenroom.backends.cuda.transfer import copy_now
from greenroom.experts.layout import ExpertLayout
from greenroom.models.blocks import GROUP, FeedForward, Gating, HyperMixer, Moe
from greenroom.models.mixer_blocks import Attention, DeltaNet
from greenroom.planner.cuda_memory import EXACT_ROWS, WARP_HEAD_SIZE, offloaded_kv_bytes, record_bytes
from greenroom.weights.types import Tensor

_THREADS = 256
_EXPAND_OUTPUTS, _CONTRACT_OUTPUTS, _HEAD_WARPS, _RECUR_COLUMNS = 64, 128, 8, 32  # of a block
_TOKEN_SPLITS = 4  # the blocks that share a popular expert's tokens
_ATTEND_LINES = 64  # as in attention.cuh

_PAIRS_A_LAUNCH, _LEAST_ROWS_A_LAUNCH = 2**27, 1024
"""Of rows and keys. Windows may reset a GPU after a kernel of 2 s, and fewer rows would leave much of it idle."""


class PrefillOps(CudaOps):
    """Launches at once. Buffers come from torch's allocator, which reuses them in the stream's order."""

    attention_splits = 1
    score_splits = 4

    def __init__(
        self, loaded: Loaded, state: StateLayout, chunk: ModelInput, places: torch.Tensor, stream: ExpertStream
    ) -> None:
        def sent(rows: Floats | None) -> Input:
            return lambda: torch.from_numpy(rows).to(loaded.gpu.device)

        pair = Places(places[0]), Places(places[1])
        super().__init__(loaded, state, chunk.rows, pair, sent(chunk.embeddings), sent(chunk.table_rows))
        self._position, self._stream = chunk.position, stream
        self._ahead = None if chunk.ahead is None else torch.from_numpy(chunk.ahead).to(loaded.gpu.device)

    def submit(self, launch: Launch) -> None:
        self.loaded.gpu.launch(launch)

    def buffer(self, role: str, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(self.rows, width, dtype=dtype, device=self.loaded.gpu.device)

    def activation(self, role: str, width: int) -> Activation:
        return Activation(halves=self.buffer(role, width, torch.float16))

    def project(self, x: Activation, *matrices: Tensor) -> Sequence[Activation]:
        return [self._multiply(x, matrix) for matrix in matrices]

    def project_streams(self, x: Activation, matrix: Tensor) -> torch.Tensor:
        assert x.halves is not None
        product = self.loaded.gpu.multiply(x.halves.view(-1, matrix.columns), self._as_halves(matrix))
        return product.view(self.rows, -1)

    def project_heads(self, x: Activation, stack: Tensor) -> Activation:
        heads, halves = stack.shape[0], self.as_input(x, stack.shape[0] * stack.columns).halves
        assert halves is not None
        product = self.loaded.gpu.multiply(halves.view(self.rows, heads, -1).transpose(0, 1), self._as_halves(stack))
        return Activation(product.transpose(0, 1).contiguous().view(self.rows, -1))

    def mix_streams(self, mixer: HyperMixer) -> Activation:
        hidden, streams = self.model.hidden, self.model.streams
        normalized = self.activation("normalized", streams * hidden)
        self.write_and_normalize(mixer.norm, normalized)
        low_rank, *inject = self.project(normalized, mixer.down, *([mixer.inject] if mixer.inject else []))
        self.residual = self.residual._replace(inject=inject[0].values if inject else None)
        (logits,) = self.project(self._activate(low_rank, 1 / streams, Activation(), mixer.up.columns), mixer.up)
        out, count = self.activation("input", hidden), self.rows * hidden
        name = template("average_streams", hidden, streams)
        self.run_elementwise("residual", name, count, logits.values, normalized.halves, count, out)
        return out

    def delta_net(
        self, block: DeltaNet, qkv: Activation, gate: Activation, alpha: Activation, beta: Activation
    ) -> Activation:
        sizes, weights, state = self.begin_delta_net(block, alpha)
        (conv, *_, norm), (*_, history), threads = weights, state, 32 * _HEAD_WARPS
        mixed, out = self.buffer("convolved", block.conv.rows), self.activation("mixed", block.output.columns)
        name, grid = (
            template("convolve_prefill", sizes),
            (ceil_div(block.conv.rows, block.head_size * _HEAD_WARPS), self.rows),
        )
        self.run("delta_net", name, grid, threads, qkv.values, conv, history, self.place.at, mixed)
        name, grid = template("recur_prefill", sizes), (block.head_size // _RECUR_COLUMNS, block.value_heads)
        inputs = (qkv.values, gate.values, alpha.values, beta.values)
        self.run("delta_net", name, grid, block.head_size, inputs, weights, state, self.place.at, self.rows, mixed)
        name, grid = template("finish_prefill", sizes), (ceil_div(block.value_heads, _HEAD_WARPS), self.rows)
        self.run("delta_net", name, grid, threads, mixed, gate.values, norm, self.model.epsilon, out)
        return out

    def attend_in(self, cache: KvCache, block: Attention, inputs: tuple[torch.Tensor | None, ...]) -> Activation:
        """A chunk's queries read all of an offloaded KV cache many times, so they get a whole copy of it in VRAM."""
        if not cache.host_copy:
            return super().attend_in(cache, block, inputs)
        position, size = self._position, record_bytes(block, self.loaded.settings)
        whole = torch.empty(
            offloaded_kv_bytes(block, self.loaded.settings), dtype=torch.uint8, device=self.loaded.gpu.device
        )
        copy = whole.data_ptr()
        copy_now(self.loaded.gpu, [(copy, cache.host_copy, position * size)])
        out = super().attend_in(cache._replace(records=copy, host_copy=0), block, inputs)
        copy_now(self.loaded.gpu, [(cache.host_copy + position * size, copy + position * size, self.rows * size)])
        return out

    def attend_to_keys(self, block: Attention, heads: str, given: Attending) -> None:
        if block.indexer:
            return super().attend_to_keys(block, heads, given)
        at_once = max(_PAIRS_A_LAUNCH // (block.window or self.loaded.settings.max_context), _LEAST_ROWS_A_LAUNCH)
        name, ahead = template("attend_tiles", heads), self._ahead if block.bidirectional else None
        for first in range(0, self.rows, at_once):
            end = min(first + at_once, self.rows)
            lines = (end - first) * block.heads // block.kv_heads
            grid = (ceil_div(lines, _ATTEND_LINES), block.kv_heads * ceil_div(block.head_size, WARP_HEAD_SIZE))
            arguments = (given.queries, given.cache, self.place.at, first, end, given.scoring, given.spans, ahead)
            self.run("attention", name, grid, 2 * _ATTEND_LINES, *arguments)

    def feed_forward(self, block: FeedForward, x: Activation) -> Activation:
        gate, up = self.project(x, block.gate, block.up)
        return self.project(self._activate(gate, 1.0, up, block.width, block.gating), block.down)[0]

    def mix_experts(self, block: Moe, x: Activation) -> Activation:
        if not block.router:
            return self._dense(block, x)
        (logits,) = self.project(self.router_input(block, x), block.router)
        shared_logit = self.project(x, block.shared.gate)[0].values if block.shared and block.shared.gate else None
        routed = self.buffer("routed", block.used, torch.int32)
        routing = (routed, self.buffer("weights", block.used), None)
        self.choose_with_bias(block, logits.values)
        self.route(block, logits, routing)
        self._stream.report(routed)
        shared = self.feed_forward(block.shared.expert, x).values if block.shared else None
        return self.combine_experts(block, routing, self._routed(block, x, routed), (shared, shared_logit))

    def _multiply(self, x: Activation, matrix: Tensor) -> Activation:
        assert x.halves is not None
        product = self.loaded.gpu.multiply(x.halves, self._as_halves(matrix))
        if matrix.bias:
            bias, count = self.weights.floats(matrix.bias), product.numel()
            self.run_elementwise("elementwise", "add_bias", count, product, bias, matrix.rows, count)
        return Activation(product)

    def _dense(self, block: Moe, x: Activation) -> Activation:
        """From its slot or from the ring, with the same kernels either way."""

        def multiply(rows: Activation, number: int) -> Activation:
            assert rows.halves is not None
            place = self._stream.first_address(block.layer) + ExpertLayout.of(block.experts).offsets[number]
            halves = self._as_halves(block.experts.matrices[number], place)
            return Activation(self.loaded.gpu.multiply(rows.halves, halves))

        self._stream.report(self.buffer("routed", 1, torch.int32).zero_())
        (out,) = (
            multiply(self._activate(multiply(x, 0), 1.0, multiply(x, 1), block.experts.width, block.experts.gating), 2)
            for _ in self._stream.waves(block.layer)
        )
        return out

    def _routed(self, block: Moe, x: Activation, routed: torch.Tensor) -> torch.Tensor:
        """Every (row, choice) pair's output."""
        hidden, experts, count = self.model.hidden, block.experts, self.rows * self.model.hidden
        exact = self._exact_forms(count, experts.gate, experts.up)
        if share := self._stream.cpu_share:
            share.rows_arrive_with(lambda at: self._stage(x, count, (at, *exact[1:])))
        else:
            self._stage(x, count, exact)
        in_order, pairs = routed.flatten().sort()
        numbers = torch.arange(block.count + 1, dtype=torch.int32, device=routed.device)
        starts = torch.searchsorted(in_order, numbers)
        expanded = self.buffer("expanded", block.used * experts.width, torch.float16)
        exactly_expanded = self._exact_forms(block.count * EXACT_ROWS * experts.width, experts.down)
        outputs = self.buffer("expert outputs", block.used * hidden)
        for wave in self._stream.waves(block.layer):
            work = (wave.jobs, starts, pairs)
            if wave.tensor_core_pairs or self.rows == 1:  # the warm-up's single row is to compile them
                self.run_on_tensor_cores(block, wave, work, x.halves, expanded, outputs)
            self._run_exactly(block, wave, work, exact, exactly_expanded, outputs)
        if share:
            share.scatter(outputs)
        return outputs

    def run_on_tensor_cores(
        self, block: Moe, wave: Wave, work: Argument, x: Argument, expanded: Argument, outputs: Argument
    ) -> None:
        hidden, experts, jobs = self.model.hidden, block.experts, (wave.experts, _TOKEN_SPLITS)
        gate, up, down = (matrix.type.id for matrix in experts.matrices)
        _, up_offset, down_offset = ExpertLayout.of(experts).offsets
        biases, biased = self.weights.biases(experts), bool(experts.gate.bias)
        form = (biased, experts.gating, experts.is_scaled)
        name = template("expand_prefill", gate, up, hidden, experts.width, block.used, *form)
        grid = (ceil_div(experts.width, _EXPAND_OUTPUTS), *jobs)
        self.run("experts_prefill", name, grid, _THREADS, work, up_offset, x, expanded, biases)
        name = template("contract_prefill", down, hidden, experts.width, biased, experts.is_scaled)
        grid = (ceil_div(hidden, _CONTRACT_OUTPUTS), *jobs)
        self.run("experts_prefill", name, grid, _THREADS, work, down_offset, expanded, outputs, biases)

    def _run_exactly(
        self, block: Moe, wave: Wave, work: Argument, x: Activation, expanded: Activation, outputs: Argument
    ) -> None:
        hidden, expert, biases = self.model.hidden, expert_template(block.experts), self.weights.biases(block.experts)
        _, up_offset, down_offset = ExpertLayout.of(block.experts).offsets
        name, grid = template("expand_exact", expert, hidden, block.used), (block.experts.width // GROUP, wave.experts)
        self.run("experts_prefill", name, grid, EXPAND_THREADS, work, up_offset, x, expanded, biases)
        name, grid = template("contract_exact", expert, hidden), (contract_blocks(block.experts), wave.experts)
        self.run("experts_prefill", name, grid, CONTRACT_THREADS, work, down_offset, expanded, outputs, biases)

    def _exact_forms(self, count: int, *readers: Tensor) -> Activation:
        """Buffers for `count` values, in the forms that these matrices read in a decode step."""
        device, floats = self.loaded.gpu.device, {matrix.type.is_float for matrix in readers}

        def units(dtype: torch.dtype) -> Units:
            low, high = torch.empty(2, count // 2, dtype=dtype, device=device)
            return low, high

        forms = Activation(runs=units(torch.float32)) if True in floats else Activation()
        if False in floats:
            scales = torch.empty(count // GROUP, dtype=torch.int64, device=device)
            forms = forms._replace(codes=units(torch.int8), woven=units(torch.int8), scales=scales)
        return forms

    def _stage(self, x: Activation, count: int, out: Argument) -> None:
        self.run_elementwise("elementwise", "stage_halves", count, x.halves, count, out)

    def _activate(
        self, gate: Activation, scale: float, up: Activation, width: int, gating: Gating = Gating.SWIGLU
    ) -> Activation:
        out, count = self.activation("activated", width), self.rows * width
        self.run_elementwise("elementwise", "activate", count, gate.values, scale, up.values, gating, count, out)
        return out

    def _as_halves(self, matrix: Tensor, address: int = 0) -> torch.Tensor:
        """`address` is for a matrix that is not among the dense weights."""
        halves = torch.empty(
            *matrix.shape[:-2], matrix.rows, matrix.columns, dtype=torch.float16, device=self.loaded.gpu.device
        )
        name, groups = template("dequantize", matrix.type.id), halves.numel() // GROUP
        source = (address or self.weights.packed(matrix), self.weights.scale(matrix))
        self.run_elementwise("elementwise", name, groups, *source, groups, halves)
        return halves
