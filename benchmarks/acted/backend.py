"""The CUDA backend, held to a PC's VRAM bandwidth, tensor cores and RAM bandwidth."""

import time
from math import prod

import numpy as np
import torch

from benchmarks.limit import index_bytes, state_bytes
from greenroom.backends.cuda.backend import CudaBackend
from greenroom.backends.cuda.cpu_prefill import CpuShare
from greenroom.backends.cuda.decode_ops import DecodeOps
from greenroom.backends.cuda.launch import Kernel, Launch
from greenroom.backends.cuda.prefill_ops import PrefillOps
from greenroom.backends.cuda.stage import Operations
from greenroom.backends.cuda.tower import CudaTowerOps
from greenroom.experts.layout import ExpertLayout
from greenroom.generation.engine import Engine
from greenroom.planner.cuda_memory import record_bytes

from .gpu import DELAYS

VRAM_REACHED, TENSOR_CORES_REACHED = 0.9, 0.85  # of a GPU's rated figures
HOST_LINK_GB_S = 51  # at which the host's kernels read pinned RAM


class Pace:
    def __init__(self, pc, read_gb_s, gpu, other):
        self.pc = pc
        self.links = gpu.link, gpu.link_back, *((other.link, other.link_back) if other else [(None, 0)] * 2)
        self.extra_ns_a_byte = max(1 / (VRAM_REACHED * pc.vram_gb_s) - 1 / read_gb_s, 0)
        self.marks = torch.zeros(6, dtype=torch.int64, device=gpu.device)
        self.slows_prefill = True
        """Without it, a prefill has the host's own tensor cores and VRAM."""


class Owing:
    """Adds up the bytes that kernels move in VRAM, and now and then spends what the PC would need more for them."""

    owed_bytes = 0

    @property
    def pace(self):
        return self.loaded.gpu.pace

    def take_owed_ns(self):
        ns, self.owed_bytes = round(self.owed_bytes * self.pace.extra_ns_a_byte), 0
        return ns

    def spend(self):
        self.run(DELAYS, "spend", (1,), 32, self.take_owed_ns(), self.pace.links, self.pace.marks)


class ActedDecodeOps(Owing, DecodeOps):
    """What a sequence's state and KV cache take depends on its position, so the GPU adds that up."""

    owed_state, owed_keys = 0, (0, 0, 0)  # as in delays.cuh's ContextReads

    def submit(self, launch):
        if launch.kernel.name.startswith(("dispatch_experts", "route_rows", "prepare_heads")):
            self.spend()
        if launch.kernel.name.startswith("stage_blocks"):
            self.run(DELAYS, "spend", (1,), 32, 0, self.pace.links, self.pace.marks)
        super().submit(launch)

    def attend_to_keys(self, block, heads, given):
        """Staging an offloaded KV cache, and attending to it, are taken to wait for PCIe all the time."""
        super().attend_to_keys(block, heads, given)
        if given.cache.host_copy:
            self.run(DELAYS, "prolong", (1,), 32, HOST_LINK_GB_S / self.pace.pc.link_gb_s, self.pace.marks)

    def spend(self):
        reads, pace = (self.owed_state, *self.owed_keys, round(self.pace.extra_ns_a_byte * 1e6)), self.pace
        self.owed_state, self.owed_keys = 0, (0, 0, 0)
        owed = self.take_owed_ns(), reads, self.place, self.rows
        self.run(DELAYS, "spend_in_step", (1,), 32, *owed, pace.links, pace.marks)

    def delta_net(self, block, *inputs):
        self.owed_state += state_bytes(block)
        return super().delta_net(block, *inputs)

    def attend(self, block, *inputs):
        settings = self.loaded.settings
        self.owed_keys = record_bytes(block, settings), block.attended_tokens(settings.max_context), index_bytes(block)
        return super().attend(block, *inputs)

    def feed_forward(self, block, x):
        self.owed_bytes += sum(matrix.nbytes for matrix in block.matrices)
        return super().feed_forward(block, x)

    def project_heads(self, x, stack):
        self.owed_bytes += stack.nbytes
        return super().project_heads(x, stack)

    def project(self, x, *matrices):
        outputs = super().project(x, *matrices)
        self.owed_bytes += sum(matrix.nbytes for matrix in matrices)
        if matrices[0].name == self.model.head.name:
            self.spend()
        return outputs

    def project_streams(self, x, matrix):
        self.owed_bytes += matrix.nbytes
        return super().project_streams(x, matrix)

    def mix_streams(self, mixer):
        self.owed_bytes += sum(part.nbytes for part in (mixer.norm, mixer.down, mixer.up, mixer.inject) if part)
        return super().mix_streams(mixer)

    def run_experts(self, block, x, experts, slots, are_fetched=False):
        outputs, pace = super().run_experts(block, x, experts, slots, are_fetched), self.pace
        if block.shared and not are_fetched:
            self.owed_bytes += sum(matrix.nbytes for matrix in block.shared.expert.matrices)
        is_last = are_fetched or not self.splits_experts(block)
        pairs = (experts, slots, self.buffer("slots", block.used, torch.int64) if is_last else None)
        sizes = (self.rows * block.used, ExpertLayout.of(block.experts).nbytes, self.take_owed_ns())
        rates = round(pace.extra_ns_a_byte * 1e6), round(1e6 / pace.pc.ram_gb_s)
        shared = pace.links, pace.marks, self.dispatch.doorbell, self.dispatch.mailbox
        self.run(DELAYS, "pace_experts", (1,), 128, *pairs, *sizes, 4 * self.model.hidden, rates, *shared)
        return outputs


class ActedPrefillOps(Owing, PrefillOps):
    """Each buffer counts as written once and read once. A product on tensor cores takes at least the PC's time."""

    def buffer(self, role, width, dtype=torch.float32):
        buffer = super().buffer(role, width, dtype)
        self.owed_bytes += 2 * buffer.nbytes * (role != "scores")
        return buffer

    def project(self, x, *matrices):
        return self.on_tensor_cores(self.owe_for(matrices, self.rows), super().project, x, *matrices)

    def project_streams(self, x, matrix):
        return self.on_tensor_cores(
            self.owe_for([matrix], self.rows * self.streams), super().project_streams, x, matrix
        )

    def project_heads(self, x, stack):
        return self.on_tensor_cores(self.owe_for([stack], self.rows), super().project_heads, x, stack)

    def mix_experts(self, block, x):
        if block.router:
            return super().mix_experts(block, x)
        return self.on_tensor_cores(self.owe_for(block.experts.matrices, self.rows), super().mix_experts, block, x)

    def attend_in(self, cache, block, inputs):
        if cache.host_copy:
            crossing = (self._position + self.rows) * record_bytes(block, self.loaded.settings)
            ns = round(crossing / self.pace.pc.link_gb_s - crossing / HOST_LINK_GB_S)
            self.run(DELAYS, "spend", (1,), 32, ns, self.pace.links, self.pace.marks)
        return super().attend_in(cache, block, inputs)

    def attend_to_keys(self, block, *inputs):
        contexts = self._position + 1 + np.arange(self.rows)
        keys = np.minimum(contexts, block.attended_tokens(contexts[-1])).sum()
        self.on_tensor_cores(2 * block.heads * block.head_size * int(keys), super().attend_to_keys, block, *inputs)

    def owe_for(self, matrices, rows):
        """The weights are read, and written as halves. The product reads those and writes floats while it computes.
        Gives its multiplications."""
        self.owed_bytes += sum(m.nbytes + 2 * prod(m.shape) + 4 * rows * prod(m.shape[:-1]) for m in matrices)
        return rows * sum(prod(matrix.shape) for matrix in matrices)

    def run_on_tensor_cores(self, block, wave, *rest):
        products = wave.tensor_core_pairs * sum(matrix.rows * matrix.columns for matrix in block.experts.matrices)
        self.on_tensor_cores(products, super().run_on_tensor_cores, block, wave, *rest)

    def _run_exactly(self, block, wave, *rest):
        """It ends a wave, which takes at least as long as reading its experts."""
        if self.pace.slows_prefill and not wave.tensor_core_pairs:
            self.spend()
        super()._run_exactly(block, wave, *rest)
        if self.pace.slows_prefill:
            ns = wave.experts * ExpertLayout.of(block.experts).nbytes / (VRAM_REACHED * self.pace.pc.vram_gb_s)
            self.run(DELAYS, "last_at_least", (1,), 32, round(ns), self.pace.marks)

    def on_tensor_cores(self, products, work, *arguments):
        if not self.pace.slows_prefill:
            return work(*arguments)
        self.spend()
        result = work(*arguments)
        ns = round(2 * products / (TENSOR_CORES_REACHED * self.pace.pc.tensor_tflops * 1e3))
        self.run(DELAYS, "last_at_least", (1,), 32, ns, self.pace.marks)
        return result


class ActedTowerOps(Owing, CudaTowerOps):
    """Charged as a prefill is. Between two products, each float is taken to be written and read twice."""

    @property
    def pace(self):
        return self.gpu.pace

    def run_kernel(self, name, *arguments):
        self.gpu.launch(Launch(Kernel(DELAYS, name), (1,), 32, *arguments, self.pace.marks))

    def multiply(self, x, matrix):
        self.owed_bytes += 3 * matrix.nbytes + 16 * len(x) * matrix.rows + 6 * x.numel()
        self.gpu.await_copies(self._on_the_way[0][2])  # or the product's time would hide the wait
        return self.on_tensor_cores(len(x) * matrix.rows * matrix.columns, super().multiply, x, matrix)

    def attend(self, query, key, value):
        return self.on_tensor_cores(2 * len(key) * query.numel(), super().attend, query, key, value)

    def on_tensor_cores(self, products, work, *arguments):
        self.run_kernel("spend", self.take_owed_ns(), self.pace.links)
        result = work(*arguments)
        self.run_kernel(
            "last_at_least", round(2 * products / (TENSOR_CORES_REACHED * self.pace.pc.tensor_tflops * 1e3))
        )
        return result


class ActedCpuShare(CpuShare):
    """PCIe is busy all the while, so the CPU has only what that leaves of the RAM's bandwidth. Staging a pageable
    expert reads it and writes it once more."""

    def __init__(self, model, settings, pool, gpu):
        super().__init__(model, settings, pool, gpu)
        self.gpu, self.gb_s = gpu, gpu.pace.pc.ram_gb_s - gpu.pace.pc.link_gb_s
        self.sizes = [ExpertLayout.of(layer.moe.experts).nbytes for layer in model.layers]

    def compute(self, layer, pairs, experts):
        began, staged = time.perf_counter(), self.gpu.staging.staged_bytes
        size = (1 + np.count_nonzero(np.diff(experts))) * self.sizes[layer]
        super().compute(layer, pairs, experts)
        while time.perf_counter() < began + (size + 2 * (self.gpu.staging.staged_bytes - staged)) / (self.gb_s * 1e9):
            time.sleep(0)  # which lets the copy thread have the GIL, as the pool's own work does


class ActedBackend(CudaBackend):
    operations = Operations(ActedDecodeOps, ActedPrefillOps, ActedTowerOps, ActedCpuShare)


class ActedEngine(Engine):
    def __init__(self, file, settings, partition):
        self.pc, self.cards = partition.pc, partition.open_cards(len(settings.gpus))
        for card, read_gb_s in zip(self.cards, partition.read_gb_s, strict=False):
            with card.working():
                card.pace = Pace(partition.pc, read_gb_s, card, next((c for c in self.cards if c is not card), None))
        super().__init__(file, settings)

    def open_backend(self, progress):
        self.backend = ActedBackend(self.model, self.settings, *self.cards, progress=progress)
        return self.backend
