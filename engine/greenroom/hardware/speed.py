"""A rough cost model of decoding: each token reads its weights once, from wherever they are."""

import numpy as np

from greenroom.experts.layout import cache_bytes
from greenroom.hardware.description import Gpu, Hardware
from greenroom.hardware.link import link_gb_s, swap_seconds
from greenroom.hardware.memory import GIB, attended_bytes, dense_bytes
from greenroom.models.blocks import Model
from greenroom.settings import WINDOW_ROWS, Settings

# The share of experts cached and the hit rate, as published for Qwen3.8-Flash-Next. The adaptive ones below an eighth
# are from replays of the stand-in's routing.
ADAPTIVE_HITS = (0, 0.01, 0.02, 0.04, 0.0625, 0.085, 0.125, 0.25, 0.5, 1), (
    0, 0.15, 0.24, 0.38, 0.49, 0.56, 0.67, 0.81, 0.92, 1,
)  # fmt: skip
STATIC_HITS = (0, 0.06, 0.13, 0.29, 1), (0, 0.17, 0.30, 0.52, 1)
# Swaps for each lookup, and the share of those hit rates that is left. From the same replays.
FEW_SWAPS = (0, 0.025, 0.05, 0.11, 0.2), (0.5, 0.8, 0.9, 0.96, 1)

# These are fitted to the Flash-Next stand-in on an H200, whose VRAM is rated at 4,800 GB/s.
VRAM_EFFICIENCY = 0.7  # of the rated peak
GPU_LAYER_SECONDS = 43e-6  # a layer's chain of small kernels
EARLY_LAYER_SECONDS = 30e-6  # the same from compute capability 9 on, where each kernel starts before the last has ended
ROW_LAYER_SECONDS = 10e-6  # what each further row adds to it
GPU_WINDOW_SECONDS = 0.15e-3  # the host's work between two graphs
TIER_SECONDS = 0.6e-3  # and the tier's, if every layer has misses
MISS_SECONDS = 8e-6  # what a layer with misses waits beyond their bytes: the doorbell, and the pool's start
WORKER_GB_S = 6.7  # packed weights that one thread multiplies

CODEBOOK_WORKER_GB_S = 4.3  # the same for IQ1, IQ2 and IQ3, as measured with AVX2 on Zen 3
WINDOWS_LAUNCH_SECONDS = 0.35e-3  # what others report for the launch of a graph there
CPU_LAYER_SECONDS = 100e-6  # a layer's calls from Python
REFERENCE_GB_S = 0.1  # the reference backend unpacks every matrix to floats
DISK_GB_S = 1.0  # an SSD, read through page faults

# As published for Qwen3.8-Flash-Next: with three drafts a window makes 2.4 to 3.2 tokens, and windows of 1 to 4 rows
# need these multiples of one row's experts.
ACCEPTANCE = 0.75
EXPERTS_BY_ROWS = 1, 1.75, 2.4, 3.05


def hit_rate(model: Model, slots: int, adaptive: bool = True) -> float:
    curve = ADAPTIVE_HITS if adaptive else STATIC_HITS
    return min(float(np.interp(slots / model.expert_count, *curve)), slots / _lookups(model))


def expected_hit_rate(model: Model, settings: Settings) -> float:
    hits = hit_rate(model, settings.expert_cache, settings.adapt_swaps > 0)
    if not settings.adapt_swaps or hits == 1:
        return hits
    kept = float(np.interp(settings.adapt_swaps / settings.adapt_every / _lookups(model), *FEW_SWAPS))
    return max(hits * kept, hit_rate(model, settings.expert_cache, adaptive=False))


def expected_decode_tok_s(
    hardware: Hardware, model: Model, settings: Settings, disk_bytes: int, drafts: int = 0
) -> float:
    """`disk_bytes` of the weights that the CPU computes with have no room in RAM. `drafts` are the draft layer's."""
    all_experts = cache_bytes(model, model.expert_count)
    # VRAM and RAM keep the experts most in demand, and the dense weights before any expert.
    in_memory = int(model.expert_count * max(0, 1 - disk_bytes / all_experts))
    from_disk = _routed_bytes(model) * (1 - hit_rate(model, in_memory)) + max(0, disk_bytes - all_experts)
    hits = expected_hit_rate(model, settings)
    window_s = _window_s(hardware, model, settings, hits, drafts)
    window_s += from_disk * EXPERTS_BY_ROWS[drafts] / (DISK_GB_S * 1e9)
    tokens = sum(ACCEPTANCE**row for row in range(1 + drafts))
    return tokens / (window_s + _swap_wait_s(hardware, model, settings, hits, window_s))


def drafted_tok_s(hardware: Hardware, model: Model, settings: Settings, disk_bytes: int) -> float:
    """With the best number of the draft layer's guesses in a window, which may be none."""
    rows = min(len(EXPERTS_BY_ROWS), settings.spec or WINDOW_ROWS)
    return max(expected_decode_tok_s(hardware, model, settings, disk_bytes, drafts) for drafts in range(rows))


def quick_window_s(hardware: Hardware, model: Model, settings: Settings) -> float:
    """An optimistic time for a window: half the expected misses, and nothing from disk."""
    return _window_s(hardware, model, settings, (1 + hit_rate(model, settings.expert_cache)) / 2)


def window_limit_s(hardware: Hardware, model: Model, settings: Settings, hits: float, tokens: int) -> dict[str, float]:
    """The least time for one row's bytes after `tokens` of context, by part, with every memory at its full speed."""
    ram_rate, routed = hardware.ram_gb_s * 1e9, _routed_bytes(model)
    if settings.device == "cpu":
        rate, experts = ram_rate, routed / ram_rate
    else:
        rate = _vram_gb_s(hardware.gpus[0]) * 1e9
        experts = max(routed * hits / rate, routed * (1 - hits) / ram_rate)  # side by side
    dense = dense_bytes(model) - model.expert_bias_bytes
    return {"dense": dense / rate, "context": attended_bytes(model, settings, tokens) / rate, "experts": experts}


def _vram_gb_s(gpu: Gpu) -> float:
    return gpu.vram_gb_s or min(1000, 50 * gpu.vram_total_bytes / GIB)  # typical of GeForce cards


def _lookups(model: Model) -> int:
    return len(model.layers) * model.experts_used


def _swap_wait_s(hardware: Hardware, model: Model, settings: Settings, hits: float, window_s: float) -> float:
    """A window's part of the time by which a round's copies are late. At a lag of 1 that is all of their time."""
    if settings.adapt_lag == "nowait":
        return 0
    swaps = min(settings.adapt_swaps, min(hits, 1 - hits) * _lookups(model) * settings.adapt_every)
    hidden_s = min(settings.adapt_lag - 1, settings.adapt_every) * window_s
    return max(0, swaps * swap_seconds(hardware, model, settings) - hidden_s) / settings.adapt_every


def _routed_bytes(model: Model) -> float:
    return cache_bytes(model, model.expert_count) * model.experts_used / model.experts_per_layer


def _worker_gb_s(model: Model) -> float:
    matrices = [matrix for layer in model.layers for matrix in layer.moe.experts.matrices]
    seconds = sum(m.matrix_bytes / (CODEBOOK_WORKER_GB_S if m.type.has_codebook else WORKER_GB_S) for m in matrices)
    return sum(matrix.matrix_bytes for matrix in matrices) / seconds


def _window_s(hardware: Hardware, model: Model, settings: Settings, hits: float, drafts: int = 0) -> float:
    dense, layers = dense_bytes(model) - model.expert_bias_bytes, len(model.layers)
    routed, lookups = (size * EXPERTS_BY_ROWS[drafts] for size in (_routed_bytes(model), model.experts_used))
    if drafts:  # each is a pass of its own, through one layer and the head
        dense += drafts * ((dense - model.head.nbytes) // layers + model.head.nbytes)
    pool_gb_s = min(hardware.ram_gb_s, _worker_gb_s(model) * min(settings.pool_workers, hardware.physical_cores))
    if settings.device == "cpu":
        cpu_gb_s = REFERENCE_GB_S if settings.backend == "reference" else pool_gb_s
        return (dense + routed) / (cpu_gb_s * 1e9) + (layers + drafts) * CPU_LAYER_SECONDS

    gpu_rate = VRAM_EFFICIENCY * _vram_gb_s(hardware.gpus[0]) * 1e9
    layers_with_misses = layers * (1 - hits**lookups)
    # The rows of a window come too soon after each other for the cache to learn from one what the next needs.
    missed_s = _routed_bytes(model) * (1 + drafts) * (1 - hits) / (_miss_gb_s(hardware, settings, pool_gb_s) * 1e9)
    experts = max(routed * hits / gpu_rate, missed_s + layers_with_misses * MISS_SECONDS)  # side by side
    host_s = GPU_WINDOW_SECONDS + (WINDOWS_LAUNCH_SECONDS if hardware.os == "windows" else 0)
    tier_s = TIER_SECONDS * layers_with_misses / layers
    generation = (hardware.gpus[0].compute_capability or "").partition(".")[0]
    layer_s = EARLY_LAYER_SECONDS if generation.isdecimal() and float(generation) >= 9 else GPU_LAYER_SECONDS
    kernels_s = (layers + drafts) * layer_s + layers * drafts * ROW_LAYER_SECONDS
    return dense / gpu_rate + experts + kernels_s + (1 + drafts) * host_s + tier_s


def _miss_gb_s(hardware: Hardware, settings: Settings, pool_gb_s: float) -> float:
    """The link and the pool work side by side on their shares of the misses, and both read the same RAM."""
    if settings.ram_mode == "mmap":
        return pool_gb_s
    link = link_gb_s(hardware, settings)
    share = link / (link + pool_gb_s) if settings.pcie_frac is None else settings.pcie_frac
    return min(hardware.ram_gb_s, 1 / max(share / link, (1 - share) / pool_gb_s))
