"""A decode step's launches, recorded once for each number of rows and then replayed as a CUDA graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from greenroom.backends.cuda.dispatch import DeviceDispatch
from greenroom.backends.cuda.gpu import QUAD
from greenroom.backends.cuda.launch import Argument, Branch, Launch, ceil_div, template
from greenroom.backends.cuda.ops import (
    CONTRACT_THREADS,
    EXPAND_THREADS,
    Activation,
    CudaOps,
    Loaded,
    Residual,
    Units,
    contract_blocks,
    expert_template,
)
from greenroom.backends.cuda.state import PLACE_WORDS, Places, StatePool
from greenroom.experts.dispatch import Timestamp
from greenroom.experts.layout import ExpertLayout
from greenroom.models.blocks import GROUP, FeedForward, HyperMixer, Moe
from greenroom.models.mixer_blocks import DeltaNet
from greenroom.settings import MAX_STEP_ROWS
from greenroom.weights.types import Tensor

_PROJECT_THREADS, _DISPATCH_THREADS = 256, 512
_MOST_FETCH_BLOCKS, _FETCH_THREADS = 12, 512  # 384 KiB in flight fill PCIe 5
_UNITS_A_LANE = 6
_COMPILED_ROWS = (1, 2, 3, 4, 6, 8)  # that dense kernels are compiled for. A step in between computes idle rows
_LOWER_OUTPUTS = 10  # of a block
_DENSE_THREADS, _DENSE_OUTPUTS = 128, 8  # of a block of contract_dense


class Scratch:
    """The buffers that all the CUDA graphs share, one for each role. They never move."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, int, torch.dtype], torch.Tensor] = {}
        self._activations: dict[tuple[str, int], Activation] = {}

    def buffer(self, role: str, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if (role, width, dtype) not in self._buffers:
            self._buffers[role, width, dtype] = torch.zeros(MAX_STEP_ROWS, width, dtype=dtype, device=self._device)
        return self._buffers[role, width, dtype]

    def activation(self, role: str, width: int) -> Activation:
        def units(form: str, dtype: torch.dtype) -> Units:
            low, high = (self.buffer(f"{role} {half} {form}", width // 2, dtype) for half in ("low", "high"))
            return low, high

        if (role, width) not in self._activations:
            forms = units("runs", torch.float32), units("codes", torch.int8), units("woven", torch.int8)
            scales = self.buffer(role, width // GROUP, torch.int64)
            self._activations[role, width] = Activation(None, None, *forms, scales)
        return self._activations[role, width]


class DecodeOps(CudaOps):
    attention_splits = 72  # 32 keys a warp, at Flash-Next's 2,051
    score_splits = 512

    def __init__(
        self,
        loaded: Loaded,
        states: StatePool,
        rows: int,
        scratch: Scratch,
        dispatch: DeviceDispatch,
        prefetches: bool = False,
    ) -> None:
        model = loaded.model
        self.embeddings = scratch.buffer("embeddings", model.hidden)
        self.table_rows = scratch.buffer("table rows", model.table_width)
        self.places = scratch.buffer("places", 2 * PLACE_WORDS, torch.int32).view(2, MAX_STEP_ROWS, PLACE_WORDS)
        places = Places(self.places[0], 1, *states.strides), Places(self.places[1], 1, *states.strides)
        super().__init__(
            loaded, states.states[0].layout, rows, places, lambda: self.embeddings, lambda: self.table_rows
        )
        self.launches: list[Launch] = []
        self._branch: Branch | None = None
        self._joins: Branch | None = None  # this and the next are for the next launch alone
        self._may_start_early = True
        self._scratch, self.dispatch, self._prefetches = scratch, dispatch, prefetches
        compiled = (1, MAX_STEP_ROWS) if loaded.settings.spec == 1 else _COMPILED_ROWS
        self._computed_rows = next(count for count in compiled if count >= rows)

    def submit(self, launch: Launch) -> None:
        launch.branch, launch.joins, launch.may_start_early = self._branch, self._joins, self._may_start_early
        self._joins, self._may_start_early = None, True
        self.launches.append(launch)

    def take_launches(self) -> list[Launch]:
        taken, self.launches = self.launches, []
        return taken

    def buffer(self, role: str, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self._scratch.buffer(role, width, dtype)

    def activation(self, role: str, width: int) -> Activation:
        return self._scratch.activation(role, width)

    def project(self, x: Activation, *matrices: Tensor) -> Sequence[Activation]:
        roles = (f"{place} {matrix.name.split('.', 2)[-1]}" for place, matrix in enumerate(matrices))
        outputs = {matrix: self.buffer(role, matrix.rows) for role, matrix in zip(roles, matrices, strict=True)}
        self._project(x, outputs, sets=1)
        return [Activation(output) for output in outputs.values()]

    def project_streams(self, x: Activation, matrix: Tensor) -> torch.Tensor:
        out = self.buffer("projected streams", self.streams * matrix.rows)
        self._project(x, {matrix: out}, sets=self.streams)
        return out

    def project_heads(self, x: Activation, stack: Tensor) -> Activation:
        heads, role, lanes = stack.shape[0], stack.name.split(".", 2)[-1], _lanes(stack)
        sizes, count = (heads, stack.columns, self._computed_rows), self.rows * heads * stack.columns
        staged, out = self.activation(role, heads * stack.columns), self.buffer(role, heads * stack.rows)
        self.run_elementwise("elementwise", template("stage_heads", *sizes), count, x.values, count, staged)
        name = template("project_heads", *sizes, template("Part", stack.type.id, stack.rows, lanes))
        grid = (ceil_div(stack.rows * lanes, _PROJECT_THREADS), 1, heads)
        self.run("project", name, grid, _PROJECT_THREADS, staged, self.weights.packed(stack), out)
        return Activation(out)

    def mix_streams(self, mixer: HyperMixer) -> Activation:
        hidden, streams, rank, weights = self.model.hidden, self.model.streams, mixer.down.rows, self.weights
        types = (mixer.down.type.id, mixer.inject.type.id if mixer.inject else -1, mixer.up.type.id)
        sizes, norm = template("Hyper", hidden, streams, rank, *types), weights.floats(mixer.norm)
        written = self.buffer("streams", streams * hidden)
        if written is self.residual.streams:
            written = self.buffer("other streams", streams * hidden)
        shares, inject = self.buffer("shares", streams * (rank + streams + 1)), self.buffer("inject", streams)
        lowering = (norm, weights.packed(mixer.down), weights.packed(mixer.inject) if mixer.inject else None)
        grid = (ceil_div(rank, _LOWER_OUTPUTS) + ceil_div(streams, _LOWER_OUTPUTS) * bool(mixer.inject), streams)
        name, threads = template("lower_streams", sizes, self._computed_rows), ceil_div(hidden // 8, 32) * 32
        self.run("hyper", name, grid, threads, self.residual, written, *lowering, self.model.epsilon, shares)
        self.residual = Residual(written, inject=inject if mixer.inject else None)

        lanes, out = min(_lanes(mixer.up), 32), self.activation("input", hidden)
        name = template("mix_streams", sizes, lanes, self._computed_rows)
        arguments = (shares, written, norm, weights.packed(mixer.up), inject, out)
        self.run("hyper", name, (hidden // GROUP + bool(mixer.inject),), GROUP * lanes, *arguments)
        return out

    def delta_net(
        self, block: DeltaNet, qkv: Activation, gate: Activation, alpha: Activation, beta: Activation
    ) -> Activation:
        sizes, weights, state = self.begin_delta_net(block, alpha)
        inputs, out = (
            (qkv.values, gate.values, alpha.values, beta.values),
            self.activation("mixed", block.output.columns),
        )
        arguments = (inputs, weights, state, self.place, self.rows, self.model.epsilon, out)
        grid = (block.value_heads, self.most_sequences)
        self.run("delta_net", template("delta_net", sizes), grid, block.head_size**2 // 32, *arguments)
        return out

    def feed_forward(self, block: FeedForward, x: Activation) -> Activation:
        return Activation(self._run_dense(block, x, None, [self.weights.packed(matrix) for matrix in block.matrices]))

    def mix_experts(self, block: Moe, x: Activation) -> Activation:
        hidden, used, dispatch, layer = self.model.hidden, block.used, self.dispatch, block.layer
        if layer == len(self.model.layers):
            return self._mix_mtp_experts(block, x)
        next_moe = self.model.layers[layer + 1].moe if self._prefetches and layer + 1 < len(self.model.layers) else None
        routers = (block.router, block.shared.gate if block.shared else None, self.prefetch_router(next_moe))
        logits, shared_logit, next_logits = self._router_logits(self.router_input(block, x), *routers)
        self.choose_with_bias(block, logits)
        if next_moe and not block.router:
            next_logits = logits

        slots, cached, fetched = (
            self.buffer(f"{role}slots", used, torch.int64) for role in ("", "cached ", "fetched ")
        )
        experts, splits = dispatch.routed[block.visit], self.splits_experts(block)
        routing, pool = (experts, self.buffer("weights", used), slots), (dispatch.doorbell, dispatch.mailbox)
        lists = (dispatch.copy_lists[layer, 0], dispatch.copy_lists[layer + 1, 1] if next_moe else None)
        name = template("dispatch_experts", block.count, used, hidden, block.sigmoid)
        choosing = (logits, next_logits, self.rows, layer, routing, dispatch.buffers(layer, block.repeat), *lists)
        split = (cached, fetched) if splits else (None, None)
        self.run("dispatch", name, (1,), _DISPATCH_THREADS, *choosing, _forms_read(x, block.experts), *pool, split)

        if splits:
            with self._on(Branch.CACHED_EXPERTS):
                _, shared_output = self.run_experts(block, x, experts, cached)
        self._joins = Branch.PREFETCH if self._prefetches and layer > 0 else None
        # A step's copies take turns: this layer's prefetches, its fetches, and then the next layer's prefetches.
        if dispatch.fetches:
            self._fetch(block, lists[0], Timestamp.FETCH_BEGAN)
        if next_moe:
            with self._on(Branch.PREFETCH):
                self._fetch(next_moe, lists[1], Timestamp.PREFETCH_BEGAN)
        if splits:
            self._may_start_early = False  # its waiting blocks would keep the branch's out
            outputs, _ = self.run_experts(block, x, experts, fetched, are_fetched=True)
            self._joins = Branch.CACHED_EXPERTS
        else:
            outputs, shared_output = self.run_experts(block, x, experts, slots)
        return self.combine_experts(block, routing, outputs, (shared_output, shared_logit), pool)

    def splits_experts(self, block: Moe) -> bool:
        """Whether the cached experts run while others are being prefetched and fetched, and those in a second pass."""
        return self.dispatch.fetches and bool(block.router)

    def prefetch_router(self, block: Moe | None) -> Tensor | None:
        """What predicts a block's routing from the input of the layer before. A benchmark swaps in a poor one."""
        return block.router if block else None

    @contextmanager
    def _on(self, branch: Branch) -> Iterator[None]:
        self._branch = branch
        yield
        self._branch = None

    def _project(self, x: Activation, outputs: dict[Tensor, torch.Tensor], sets: int) -> None:
        # Small matrices go first, so that they run beside the large ones and not after them.
        ordered, rows, weights = sorted(outputs, key=lambda matrix: matrix.nbytes), self._computed_rows, self.weights
        shapes = [(m.type.id, m.rows, _lanes(m), self._outputs_each(m), bool(m.bias)) for m in ordered]
        parts = (template("Part", *shape) for shape in shapes)
        name = template("project", ordered[0].columns, rows, *parts)
        blocks = sum(ceil_div(count * lanes, _PROJECT_THREADS * each) for _, count, lanes, each, _ in shapes)
        targets = tuple((weights.packed(m), outputs[m], weights.floats(m.bias), weights.scale(m)) for m in ordered)
        self.run("project", name, (blocks, sets), _PROJECT_THREADS, x, targets)

    def _outputs_each(self, matrix: Tensor) -> int:
        """Two outputs that share their loads of activations are faster, if that leaves enough threads to fill the
        GPU. It changes no sum."""
        enough = self.loaded.gpu.multiprocessors * (400 if self._computed_rows > 1 else 6000)
        return 2 if matrix.rows % 2 == 0 and matrix.rows * _lanes(matrix) >= enough else 1

    def _router_logits(self, x: Activation, *routers: Tensor | None) -> list[torch.Tensor | None]:
        """A block's own router comes first. A dense block's logits are zeros, which choose its one expert."""
        if not routers[0]:
            return [self.buffer("no router", 1), *(None for _ in routers[1:])]
        present = [router for router in routers if router]
        projected = dict(zip(present, self.project(x, *present), strict=True))
        return [projected[router].values if router else None for router in routers]

    def _run_dense(self, block: FeedForward, x: Activation, slot: Argument, places: Sequence[int]) -> torch.Tensor:
        """`slot` and `places` are as feed_forward.cuh's Matrices."""
        hidden, matrices = self.model.hidden, (slot, *places, self.weights.scales(block))
        sizes = (hidden, expert_template(block), self._computed_rows)
        expanded, out = self.activation("expanded", block.width), self.buffer("dense output", hidden)
        name, grid = template("expand_dense", *sizes), (block.width // GROUP,)
        self.run("feed_forward", name, grid, EXPAND_THREADS, matrices, x, expanded)
        name, grid = template("contract_dense", *sizes), (hidden // _DENSE_OUTPUTS,)
        self.run("feed_forward", name, grid, _DENSE_THREADS, matrices, expanded, out)
        return out

    def _mix_mtp_experts(self, block: Moe, x: Activation) -> Activation:
        logits, shared_logit = self._router_logits(x, block.router, block.shared.gate if block.shared else None)
        experts, slots = self.buffer("experts", block.used, torch.int32), self.buffer("slots", block.used, torch.int64)
        routing = (experts, self.buffer("weights", block.used), slots)
        block = replace(block, experts=self.weights.mtp_experts)
        self.choose_with_bias(block, logits)
        self.route(block, Activation(logits), routing, self.weights.first_mtp_slot)
        outputs, shared_output = self.run_experts(block, x, experts, slots)
        return self.combine_experts(block, routing, outputs, (shared_output, shared_logit))

    def _fetch(self, block: Moe, copy_list: Argument, stamp: Timestamp) -> None:
        layout = ExpertLayout.of(block.experts)
        arguments = (
            copy_list,
            layout.nbytes // QUAD,
            self.loaded.gpu.link,
            self.dispatch.timeline[block.layer, stamp:],
        )
        # Each block takes a multiprocessor from the kernels beside it.
        blocks = min(_MOST_FETCH_BLOCKS, ceil_div(self.loaded.gpu.multiprocessors, 4))
        self.run("fetch", "fetch_experts", (blocks,), _FETCH_THREADS, *arguments)

    def run_experts(
        self, block: Moe, x: Activation, experts: torch.Tensor, slots: torch.Tensor, are_fetched: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The outputs of the pairs that have a slot, and the shared expert's, unless this is the second pass."""
        if not block.router:
            return self._run_dense(block.experts, x, slots, ExpertLayout.of(block.experts).offsets), None
        hidden, used = self.model.hidden, block.used
        shared = block.shared.expert if block.shared else None
        gate, up, down = map(self.weights.packed, shared.matrices) if shared else (0, 0, 0)
        _, up_offset, down_offset = ExpertLayout.of(block.experts).offsets
        jobs, width = used + bool(shared and not are_fetched), max(block.experts.width, shared.width if shared else 0)
        sizes = (hidden, used, expert_template(block.experts), expert_template(shared))
        expanded = self.activation("fetched expanded" if are_fetched else "expanded", jobs * width)
        biases = (experts, self.weights.biases(block.experts, shared))
        name, grid = template("expand_experts", *sizes), (width // GROUP, jobs, self.rows)
        self.run("experts_decode", name, grid, EXPAND_THREADS, slots, up_offset, gate, up, x, expanded, *biases)
        outputs = self.buffer("expert outputs", used * hidden)
        shared_output = self.buffer("shared output", hidden) if shared else None
        name, grid = template("contract_experts", *sizes), (contract_blocks(block.experts), jobs, self.rows)
        arguments = (slots, down_offset, down, expanded, outputs, shared_output, *biases)
        self.run("experts_decode", name, grid, CONTRACT_THREADS, *arguments)
        return outputs, shared_output


def _lanes(matrix: Tensor) -> int:
    """How many threads share a row. The order of the row's sum follows from it, so only the shape may decide."""
    units = matrix.columns // (8 if matrix.type.is_float else GROUP)
    return next((lanes for lanes in (4, 8, 16, 32, 64, 128) if units <= lanes * _UNITS_A_LANE), _PROJECT_THREADS)


def _forms_read(x: Activation, experts: FeedForward) -> Activation:
    """Only what the CPU will read has to cross PCIe."""
    floats = {experts.gate.type.is_float, experts.up.type.is_float}
    return x._replace(runs=x.runs if True in floats else (None, None), scales=x.scales if False in floats else None)
