"""A prompt batch's operations: cuBLAS for dense matrices, and tensor-core kernels for the experts."""

from collections.abc import Sequence

import torch

from greenroom.backends.base import Step
from greenroom.backends.cuda.footprint import record_bytes
from greenroom.backends.cuda.launch import Launch, ceil_div, template
from greenroom.backends.cuda.ops import Activation, CudaOps, Loaded
from greenroom.backends.cuda.state import KvCache
from greenroom.backends.cuda.streaming import ExpertStream
from greenroom.backends.cuda.transfer import copy_now
from greenroom.experts.layout import ExpertLayout
from greenroom.models.blocks import GROUP, Attention, DeltaNet, FeedForward, HyperMixer, Moe
from greenroom.weights.types import Tensor

_THREADS = 256
_EXPAND_OUTPUTS, _CONTRACT_OUTPUTS, _HEAD_WARPS, _RECUR_COLUMNS = 64, 128, 8, 32  # of a block
_TOKEN_SPLITS = 4  # the blocks that share a popular expert's tokens


class BatchOps(CudaOps):
    """Launches at once. Buffers come from torch's allocator, which reuses them in the stream's order."""

    attention_splits = 1
    score_splits = 4

    def __init__(self, loaded: Loaded, step: Step, stream: ExpertStream) -> None:
        model, device = loaded.model, loaded.gpu.device
        ngram_rows = None if step.ngram_rows is None else torch.from_numpy(step.ngram_rows).to(device)
        super().__init__(loaded, step.rows, torch.from_numpy(step.embeddings).to(device), ngram_rows)
        self._position, self._stream = step.position, stream
        self._expert_numbers = torch.arange(model.experts_per_layer + 1, dtype=torch.int32, device=device)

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
        sizes, weights, state = self.delta_net_parts(block)
        (conv, *_, norm), (*_, history), threads = weights, state, 32 * _HEAD_WARPS
        mixed, out = self.buffer("convolved", block.qkv.rows), self.activation("mixed", block.output.columns)
        name, grid = (
            template("convolve_batch", sizes),
            (ceil_div(block.qkv.rows, block.head_size * _HEAD_WARPS), self.rows),
        )
        self.run("delta_net", name, grid, threads, qkv.values, conv, history, self.place, mixed)
        name, grid = template("recur_batch", sizes), (block.head_size // _RECUR_COLUMNS, block.value_heads)
        inputs = (qkv.values, gate.values, alpha.values, beta.values)
        self.run("delta_net", name, grid, block.head_size, inputs, weights, state, self.place, self.rows, mixed)
        name, grid = template("finish_batch", sizes), (ceil_div(block.value_heads, _HEAD_WARPS), self.rows)
        self.run("delta_net", name, grid, threads, mixed, gate.values, norm, self.model.epsilon, out)
        return out

    def attend_in(self, cache: KvCache, block: Attention, inputs: tuple[torch.Tensor | None, ...]) -> Activation:
        """A batch's queries read all of a streamed layer many times over, so they get a whole copy of it in VRAM."""
        if not cache.home:
            return super().attend_in(cache, block, inputs)
        position = self._position if self.place is self.state.place else max(self._position - 1, 0)
        copy, size = self.state.whole_layer, record_bytes(block, self.loaded.settings)
        copy_now(self.loaded.gpu, [(copy, cache.home, position * size)])
        out = super().attend_in(cache._replace(records=copy, home=0), block, inputs)
        copy_now(self.loaded.gpu, [(cache.home + position * size, copy + position * size, self.rows * size)])
        return out

    def mix_experts(self, block: Moe, x: Activation) -> Activation:
        logits, *shared_logit = self.project(x, block.router, *([block.shared.gate] if block.shared else []))
        routing = (self._stream.routed, self.buffer("weights", block.used), None)
        self.route(block, logits, routing)
        shared = (self._shared(block.shared.expert, x), shared_logit[0].values) if block.shared else (None, None)
        return self.combine_experts(routing, self._routed(block, x), shared)

    def _multiply(self, x: Activation, matrix: Tensor) -> Activation:
        assert x.halves is not None
        product = self.loaded.gpu.multiply(x.halves, self._as_halves(matrix))
        if matrix.bias:
            bias, count = self.weights.floats(matrix.bias), product.numel()
            self.run_elementwise("elementwise", "add_bias", count, product, bias, matrix.rows, count)
        return Activation(product)

    def _shared(self, expert: FeedForward, x: Activation) -> torch.Tensor | None:
        gate, up = self.project(x, expert.gate, expert.up)
        return self.project(self._activate(gate, 1.0, up, expert.width), expert.down)[0].values

    def _routed(self, block: Moe, x: Activation) -> torch.Tensor:
        """Every (row, choice) pair's output."""
        hidden, width = self.model.hidden, block.experts.width
        gate, up, down = (matrix.type.id for matrix in block.experts.matrices)
        _, up_offset, down_offset = ExpertLayout.of(block.experts).offsets
        experts, pairs = self._stream.routed[: self.rows].flatten().sort()
        starts = torch.searchsorted(experts, self._expert_numbers)
        expanded = self.buffer("expanded", block.used * width, torch.float16)
        outputs = self.buffer("expert outputs", block.used * hidden)
        biases, biased = self.weights.biases(block.experts), bool(block.experts.gate.bias)
        expand = template("expand_batch", gate, up, hidden, width, block.used, biased, block.experts.clamped)
        contract = template("contract_batch", down, hidden, width, biased)
        for wave in self._stream.waves(block.layer):
            work, jobs = (self._stream.slots, starts, pairs, wave.start), (len(wave), _TOKEN_SPLITS)
            grid = (ceil_div(width, _EXPAND_OUTPUTS), *jobs)
            self.run("experts_batch", expand, grid, _THREADS, work, up_offset, x.halves, expanded, biases)
            grid = (ceil_div(hidden, _CONTRACT_OUTPUTS), *jobs)
            self.run("experts_batch", contract, grid, _THREADS, work, down_offset, expanded, outputs, biases)
        return outputs

    def _activate(self, gate: Activation, scale: float, up: Activation, width: int) -> Activation:
        out, count = self.activation("activated", width), self.rows * width
        self.run_elementwise("elementwise", "activate", count, gate.values, scale, up.values, count, out)
        return out

    def _as_halves(self, matrix: Tensor) -> torch.Tensor:
        halves = torch.empty(matrix.rows, matrix.columns, dtype=torch.float16, device=self.loaded.gpu.device)
        name, groups = template("dequantize", matrix.type.id), halves.numel() // GROUP
        self.run_elementwise("elementwise", name, groups, self.weights.packed(matrix), groups, halves)
        return halves
