"""Estimates a prefill, which is bound by arithmetic, by PCIe or by the disk."""

from dataclasses import replace
from math import ceil

from greenroom.models.blocks import Model
from greenroom.models.mixer_blocks import Attention, DeltaNet
from greenroom.models.per_model import per_model
from greenroom.planner import cuda_memory, rates, token_work
from greenroom.planner.cuda_memory import PrefillMemory
from greenroom.planner.memory import dense_bytes, device_budget, device_bytes, expert_bytes
from greenroom.planner.placement import Part, Placement
from greenroom.planner.stages import embedded_tokens

TENSOR_EFFICIENCY = 0.8  # of the tensor cores' rated peak
# What one multiprocessor does in a second, from traces of the stand-ins on an H200.
EXPERT_FLOPS = 1.185e12  # it unpacks the weights as it goes
TILE_FLOPS = 1.4e12  # of attention
INDEXED_KEY_COST, BIAS_COST = 2.4, 5  # a key that an indexer chose, and a key's relative bias, in plain keys
STATE_VALUES = 16e9  # of DeltaNet's recurrence
RECURRENCE_SECONDS = 0.3e-6  # at least, for a token and a layer, since each token waits for the one before
ACTIVATION_BYTES = 16  # that a kernel reads and writes, for each of a token's hidden values
HOST_TOKEN_SECONDS = 4e-6  # its embedding, and as much for its rows of a table, before the GPU and PCIe start
LAUNCH_SECONDS = 35e-6  # of Python for one chunk, for each kernel that a decode step would have
ROUTING_SECONDS = 0.85e-3  # that the GPU idles in a layer, while Python gets its routing and adapts the cache
COPY_EFFICIENCY = 0.87  # the share of PCIe's speed that a span's copies reach
HOST_EXPERT_SECONDS = 50e-6  # to queue an expert of a short prefill from Python, or to hand it to the CPU
STAGING_GB_S = 18  # three threads that copy pageable experts to pinned RAM
WORKER_GFLOPS = 135, 255  # of one thread of the CPU backend: with AVX2, and AVX-512
Q8_0_WORKER_GFLOPS = 110, 255  # its codes are signed, and AVX2 must pass their signs to each row of activations


def pieces(tokens: int, most: int) -> list[tuple[int, int]]:
    """Of `most` tokens, and a shorter one: their sizes, and how many there are of each."""
    return [(size, count) for size, count in ((most, tokens // most), (tokens % most, 1)) if size and count]


def prefill_s(placed: Placement, disk_bytes: int, tokens: int, attends: bool = True) -> float:
    """`disk_bytes` of the weights have no room in RAM. Several GPUs work as a pipeline, each on another span."""
    paging_s = placed.paged_bytes(disk_bytes) / (rates.paging_gb_s(placed.disk) * 1e9)
    if placed.parts[0].settings.device == "cpu":
        disk_s = paging_s + placed.unheld_bytes / (placed.disk.read_gb_s * 1e9)
        return _on_cpu_s(placed.parts[0], disk_s, tokens, attends)
    taken, streamed = zip(*(_streaming(part, tokens) for part in placed.parts), strict=True)
    direct = [size * (part.settings.ram_mode == "disk") for part, size in zip(placed.parts, streamed, strict=True)]
    absent = max(0, sum(direct) - max(0, placed.ram_cache_bytes - placed.overhead_bytes))
    direct_s, pinned = absent / (placed.disk.read_gb_s * 1e9), placed.pinned_share(placed.host_copy_bytes)
    span = max(placed.settings.prefill_span, placed.settings.prefill)
    spans, in_flight = -(-tokens // span), embedded_tokens(placed.settings) // span
    ram_gb_s = placed.hardware.ram_gb_s / min(spans, len(streamed))  # GPUs that stream at once share it
    parts = [part._replace(hardware=replace(part.hardware, ram_gb_s=ram_gb_s)) for part in placed.parts]
    each_direct_s, each_paging_s = direct_s / max(sum(direct), 1), paging_s / len(parts)
    times = [
        _on_gpu_s(part, tokens, attends, memory, size, pinned, each_direct_s * read, each_paging_s)
        for part, memory, size, read in zip(parts, taken, streamed, direct, strict=True)
    ]
    pipelined_s = max(times) + (sum(times) - max(times)) / max(min(spans, in_flight), 1)
    return max(pipelined_s, spans * (direct_s + paging_s)) if spans > 1 else pipelined_s


def _attention_flops(model: Model, tokens: int) -> tuple[float, float]:
    """For the average token of such a prompt. Also the plain ones that would keep a GPU's multiprocessors as busy."""

    def mean_keys(most: int) -> float:
        return most * (1 - most / tokens / 2)

    flops = as_plain = 0.0
    for layer in model.all_layers:
        if isinstance(block := layer.mixer, Attention):
            most, each = block.attended_tokens(tokens), 4 * block.heads * block.head_size
            biased = mean_keys(min(most, block.relative.bias.rows)) if block.relative else 0
            warps = ceil(block.head_size / cuda_memory.WARP_HEAD_SIZE)  # each computes all of a head's scores
            key_cost = INDEXED_KEY_COST if block.indexer else (1 + warps) / 2
            flops += each * mean_keys(most)
            as_plain += each * (mean_keys(most) * key_cost + biased * BIAS_COST)
    return flops, as_plain


def _on_cpu_s(part: Part, disk_s: float, tokens: int, attends: bool) -> float:
    hardware, model, settings = part
    attention = _attention_flops(model, tokens)[0] if attends else 0
    gflops = Q8_0_WORKER_GFLOPS if model.layers[-1].moe.experts.up.type.name == "Q8_0" else WORKER_GFLOPS
    token_s = 2 * sum(token_work.weights(model)) / rates.pool_flops(part, gflops)
    token_s += attention / rates.pool_flops(part, rates.ATTENTION_GFLOPS)
    gb_s = rates.REFERENCE_GB_S if settings.backend == "reference" else hardware.ram_gb_s
    dense, experts, seconds = dense_bytes(model), expert_bytes(model), 0.0
    for chunk, count in pieces(tokens, settings.prefill):
        asked = _share_over(model, chunk, 0)
        read_s = (dense + asked * experts) / (gb_s * 1e9) + asked * disk_s
        seconds += count * (read_s + chunk * token_s)
    return seconds


def _streaming(part: Part, tokens: int) -> tuple[PrefillMemory, int]:
    """The prefill's VRAM, and the bytes of the experts outside VRAM. The cache lends what the GPU cannot spare."""
    _, model, settings = part
    if not part.uncached_bytes:
        return cuda_memory.prefill_memory(model, settings, tokens, 0), 0
    spare = max(0, device_budget(*part) - sum(device_bytes(model, settings).values()))
    room = spare + cuda_memory.prefill_room(model, settings, tokens)
    taken = cuda_memory.prefill_memory(model, settings, tokens, room)
    return taken, max(part.uncached_bytes, expert_bytes(model) - max(0, room - taken.nbytes))


def _on_gpu_s(
    part: Part,
    tokens: int,
    attends: bool,
    taken: PrefillMemory,
    uncached: int,
    pinned: float,
    direct_s: float,
    paging_s: float,
) -> float:
    """The disk's times are those for all of its experts that are not in RAM."""
    hardware, model, settings = part
    experts, staged = expert_bytes(model), 1 - pinned * (settings.ram_mode != "mmap")
    pcie = 1 / max(1 / part.pcie_gb_s, staged / STAGING_GB_S, (1 + 2 * staged) / hardware.ram_gb_s)
    attended, slowdown = tokens * attends, rates.host_slowdown(hardware)
    seconds = slowdown * tokens * HOST_TOKEN_SECONDS * (1 + bool(model.table_width))
    if cuda_memory.is_short(model, settings, tokens):
        # The CPU takes experts with few rows, so that it finishes with the copies. It waits for each layer's routing.
        mixers_s, experts_s = _kernels_s(part, tokens, attended)
        asked, many = _share_over(model, tokens, 0), _share_over(model, tokens, cuda_memory.EXACT_ROWS)
        rows = sum(_share_over(model, tokens, few) - many for few in range(cuda_memory.EXACT_ROWS)) / (asked - many)
        both = min(hardware.ram_gb_s / (1 + 2 * staged), pcie + rates.pool_gb_s(part, rows))
        ring = taken.expert_slots * experts / model.experts_per_layer
        left = uncached - min(mixers_s * pcie * 1e9, ring / 2, uncached * (1 - staged))  # the rest is prefetched
        host_s = slowdown * HOST_EXPERT_SECONDS * model.expert_count * asked * uncached / experts
        copies_s = left * max(asked / both, many / pcie) / 1e9
        return seconds + mixers_s + max(experts_s, host_s, copies_s, asked * direct_s) + asked * paging_s

    layers_held = taken.expert_slots / max(1, model.experts_per_layer * uncached / experts)
    # Each pass of a loop copies its experts again, and drops those that were copied ahead for the layers after it.
    again = len(model.repeats) / max(1, len({layer.moe.layer for layer in model.repeats}))
    copied = uncached * (token_work.passes(model) + again * min(layers_held / len(model.layers), 1))
    copies_s = max(copied / (min(pcie, COPY_EFFICIENCY * part.pcie_gb_s) * 1e9), direct_s) + paging_s
    adapted_layers = len(model.routed_layers) * (uncached > 0 and not model.is_dense)
    routing_s = adapted_layers * slowdown * ROUTING_SECONDS
    for span, count in pieces(tokens, taken.span):
        mixers_s, experts_s = _kernels_s(part, span, attended)
        mixers_s += routing_s * span / tokens
        if layers_held < 1:  # the copies wait for the experts before them to be computed
            seconds += count * (mixers_s + max(copies_s, experts_s))
        else:  # they overlap the mixers, and the experts as far as a second layer has slots
            seconds += count * max(mixers_s + experts_s, copies_s + experts_s * max(0, 2 - layers_held))
    return seconds


def _kernels_s(part: Part, tokens: int, prompt: int) -> tuple[float, float]:
    """The GPU's time for all but the routed experts, and for those. Each chunk unpacks the dense weights to f16.

    The tokens attend as the average one of a `prompt` does, and not at all if that is 0.
    """
    gpu, model, settings = part.gpu, part.model, part.settings
    gb_s, cores, (dense, routed) = rates.vram_gb_s(gpu), rates.multiprocessors(gpu), token_work.weights(model)
    flops = TENSOR_EFFICIENCY * (gpu.tensor_tflops or gb_s / 10) * 1e12  # the fallback is typical of GeForce cards
    attention, as_plain = _attention_flops(model, prompt) if prompt else (0, 0)
    token_s = 2 * dense / flops
    token_s += max(attention / flops, as_plain / (TILE_FLOPS * cores))
    token_s += sum(max(RECURRENCE_SECONDS, values / (STATE_VALUES * cores)) for values in _states(model))
    rate, chunks = rates.VRAM_EFFICIENCY * gb_s * 1e9, pieces(tokens, settings.prefill)
    token_s += token_work.kernels(model) * model.hidden * ACTIVATION_BYTES / rate
    launches_s = token_work.kernels(model) * LAUNCH_SECONDS * rates.host_slowdown(part.hardware)
    chunk_s = (dense_bytes(model) + 2 * dense) / rate + launches_s
    asked = sum(count * _share_over(model, size, 0) for size, count in chunks)
    read, chunk_count = token_work.passes(model) * expert_bytes(model) * asked, sum(count for _, count in chunks)
    if model.is_dense:
        read += 2 * routed * chunk_count
    else:
        flops = min(flops, EXPERT_FLOPS * cores)
    return tokens * token_s + chunk_s * chunk_count, tokens * 2 * routed / flops + read / rate


@per_model
def _states(model: Model) -> list[int]:
    return [layer.mixer.state_values for layer in model.all_layers if isinstance(layer.mixer, DeltaNet)]


def _share_over(model: Model, tokens: int, rows: int) -> float:
    """The share of the experts that get more than `rows` of so many tokens. Their counts are taken to be geometric."""
    if model.is_dense:
        return float(tokens > rows)
    mean = tokens * model.experts_used / model.experts_per_layer
    return (mean / (1 + mean)) ** (1 + rows)
