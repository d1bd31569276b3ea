"""Measures how fast this CPU computes a model's experts, beside its RAM bandwidth."""

import ctypes
from dataclasses import replace
from statistics import median
from time import perf_counter

import numpy as np

from greenroom.experts.cpu_experts import describe_experts
from greenroom.experts.layout import ExpertLayout, addresses_in_file
from greenroom.hardware.description import Hardware
from greenroom.hardware.host import measure_ram_gb_s
from greenroom.models.blocks import FeedForward, Model
from greenroom.native import Pool
from greenroom.native.library import library
from greenroom.settings import Settings
from greenroom.weights.types import Tensor

SAMPLE_BYTES = 512 << 20
"""How much of the experts is timed: well beyond a desktop CPU's cache."""

TURNS = 3


def measure_experts_gb_s(hardware: Hardware, model: Model, settings: Settings) -> tuple[float, float]:
    """The experts' GB/s, and the RAM bandwidth of as many threads. They are timed in turns, as a PC's speed drifts.

    The experts run for one token at a time, from the mapped file or from a copy in RAM, as `settings` would have it.
    """
    used, rng = model.experts_used, np.random.default_rng(0)
    sample = _sample(model, copied=settings.ram_mode != "mmap")
    addresses = [addresses_in_file(experts) for experts in sample]
    described = [describe_experts(*each) for each in zip(sample, addresses, strict=True)]
    x, out = rng.standard_normal((1, model.hidden), np.float32), np.empty((used, model.hidden), np.float32)
    calls, size = [], 0
    for experts, layer in zip(sample, described, strict=True):
        order = rng.permutation(layer.count).astype(np.int32)
        calls += [(ctypes.byref(layer), chosen, chosen.ctypes.data) for chosen in order.reshape(-1, used)]
        size += len(order) * sum(ExpertLayout.of(experts).sizes)

    run, source, target = library().gr_run_experts, x.ctypes.data, out.ctypes.data
    with Pool(settings.pool_workers, settings.cpu_isa) as pool:
        pool.keep(sample, addresses, described, calls, x, out)

        def turn() -> tuple[float, float]:
            began = perf_counter()
            for layer, _, chosen in calls:
                pool.check(run(pool.handle, layer, source, 1, chosen, used, target))
            experts_gb_s = size / (perf_counter() - began) / 1e9
            return experts_gb_s, measure_ram_gb_s(settings.pool_workers, hardware.ram_free_bytes)

        turn()  # brings the pages in
        turns = [turn() for _ in range(TURNS)]
    return median(rate for rate, _ in turns), median(rate for _, rate in turns)


def _sample(model: Model, copied: bool) -> list[FeedForward]:
    """The first experts of every layer, since layers may differ in type: a whole number of tokens' worth."""
    sizes = sum(ExpertLayout.of(layer.moe.experts).nbytes for layer in model.layers)
    used = model.experts_used
    count = used * min(model.experts_per_layer // used, -(-SAMPLE_BYTES // (sizes * used)))

    def first(matrix: Tensor) -> Tensor:
        """Without its scales, which are for all the experts and take no time."""
        data = matrix.stack[:count].copy() if copied else matrix.stack[:count]
        return replace(matrix, shape=(count, matrix.rows, matrix.columns), data=data, scale=None)

    stacks = (layer.moe.experts for layer in model.layers)
    return [replace(each, gate=first(each.gate), up=first(each.up), down=first(each.down)) for each in stacks]
