"""How much memory there is to plan with, and what a model needs of it."""

from greenroom.experts.layout import cache_bytes
from greenroom.hardware.description import Gpu, Hardware
from greenroom.hardware.vram_reserve import ELASTIC_RESERVE_BYTES, large_reserve
from greenroom.models.blocks import Model
from greenroom.models.mixer_blocks import Attention, DeltaNet
from greenroom.models.per_model import per_model
from greenroom.planner.cuda_memory import (
    HANDOVER_BYTES,
    PINNED_STAGING_BYTES,
    checkpoint_bytes,
    fixed_vram_bytes,
    growing_kv_bytes,
    kv_loan_bytes,
    mtp_experts,
    pinned_ram_bytes,
    record_bytes,
    unlent_prefill_bytes,
)
from greenroom.planner.stages import embedded_tokens
from greenroom.planner.tower_memory import ENCODED_BYTES, most_encoding_bytes
from greenroom.settings import Settings

MIB = 1 << 20
GIB = 1 << 30

PREFILL_PINNED_BYTES = 45_000_000 + PINNED_STAGING_BYTES
"""The pinned buffers through which a prefill's rows and pageable experts pass between the GPU and the CPU."""

FURTHER_GPU_BYTES = 300 * MIB + PREFILL_PINNED_BYTES + HANDOVER_BYTES
"""The RAM for each GPU after the first: an estimate for its CUDA context, those buffers again, and the hand-over."""


def amount(size: float) -> str:
    """Bytes, for a message."""
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{-(-size // MIB):.0f} MiB"


def percentage(part: int, whole: int) -> str:
    """For a message, in which 100% must mean all."""
    return f"{min(round(100 * part / whole), 99) if part < whole else 100}%"


def vram_reserve(gpu: Gpu) -> int:
    """The VRAM left free for other programs."""
    return ELASTIC_RESERVE_BYTES if gpu.has_vram_budget else large_reserve(gpu.vram_total_bytes, gpu.drives_display)


def vram_budget(gpu: Gpu, limit_gib: float | None) -> int:
    budget = max(0, gpu.vram_free_bytes - vram_reserve(gpu))
    return budget if limit_gib is None else min(budget, int(limit_gib * GIB))


def ram_budget(hardware: Hardware) -> int:
    return hardware.ram_free_bytes - min(2 * GIB, hardware.ram_free_bytes // 8)


def allocatable_bytes(hardware: Hardware, vram_bytes: int = 0) -> int:
    """The RAM for all but the mapped file, beside `vram_bytes` of VRAM."""
    commit = commit_budget(hardware)
    return ram_budget(hardware) if commit is None else max(0, min(ram_budget(hardware), commit - vram_bytes))


def commit_budget(hardware: Hardware) -> int | None:
    """Windows' commit limit is RAM plus the page file. VRAM counts against it, and a mapped file does not."""
    free = hardware.commit_free_bytes
    return None if free is None else free - min(2 * GIB, free // 8)


def pinnable_bytes(hardware: Hardware, model: Model, settings: Settings) -> int:
    """The RAM that can be pinned for experts. Negative if the offloaded KV cache alone takes too much.

    Windows refuses at about 44% of the RAM, and VRAM allocations then fail too. Elsewhere an eighth stays movable.
    """
    total = hardware.ram_total_bytes
    most = total * 2 // 5 if hardware.os == "windows" else total - max(4 * GIB, total // 8)
    return most - pinned_ram_bytes(model, settings) - PREFILL_PINNED_BYTES


def device_budget(hardware: Hardware, model: Model, settings: Settings) -> int:
    """For all of `device_bytes`."""
    if settings.device == "cpu":
        return allocatable_bytes(hardware)
    budget, commit = vram_budget(hardware.gpus[0], settings.vram_limit), commit_budget(hardware)
    return budget if commit is None else max(0, min(budget, commit - sum(fixed_ram_bytes(model, settings).values())))


def fixed_device_bytes(model: Model, settings: Settings) -> dict[str, int]:
    """What the device needs with no expert cached, by purpose."""
    if settings.device == "cuda":
        return dict(fixed_vram_bytes(model, settings))
    return fixed_ram_bytes(model, settings)


def device_bytes(model: Model, settings: Settings) -> dict[str, int]:
    """The same with the cache, which on a GPU lends a prefill its buffers, and a conversation most of its KV cache."""
    parts = fixed_device_bytes(model, settings) | {"expert_cache": cache_bytes(model, settings.expert_cache)}
    if settings.device == "cuda":
        parts["prompt_buffers"] = unlent_prefill_bytes(model, settings)
        parts["kv_cache"] -= kv_loan_bytes(model, settings)
    return parts


def most_slots(model: Model, settings: Settings, budget: int) -> int:
    """The largest cache that fits in `budget` beside the rest. One of every expert lends nothing."""
    fixed = fixed_device_bytes(model, settings)
    room = budget - sum(fixed.values())
    if settings.device == "cuda" and 0 <= room < expert_bytes(model):
        lent = fixed["prompt_buffers"] + growing_kv_bytes(model, settings)
        return min(model.expert_count - 1, slots_within(model, room + lent))
    return slots_within(model, room)


def slots_within(model: Model, room: int) -> int:
    """Experts differ in size, so the count at their mean size can be a few off."""
    count = model.expert_count
    slots = max(0, min(count, room * count // expert_bytes(model)))
    while slots < count and cache_bytes(model, slots + 1) <= room:
        slots += 1
    while slots and cache_bytes(model, slots) > room:
        slots -= 1
    return slots


@per_model
def expert_bytes(model: Model) -> int:
    return cache_bytes(model, model.expert_count)


@per_model
def dense_bytes(model: Model) -> int:
    return sum(tensor.nbytes for tensor in model.dense_tensors())


def mtp_bytes(model: Model, device: str) -> int:
    """The MTP layer's weights, with its experts, which may be requantised on a GPU."""
    if not model.mtp:
        return 0
    tensors = model.mtp.dense_tensors()
    if mtp := model.mtp_layer:
        tensors += (mtp_experts(mtp) if device == "cuda" else mtp.layer.moe.experts).matrices
    return sum(tensor.nbytes for tensor in tensors)


def fixed_ram_bytes(model: Model, settings: Settings) -> dict[str, int]:
    """An estimate of the RAM that cannot be paged out to the model's file, by purpose, apart from experts."""
    cache = {"prompt_cache": int(settings.prompt_cache * GIB)}
    if model.tower:
        cache["images"] = ENCODED_BYTES + (most_encoding_bytes(model, settings) if settings.device == "cpu" else 0)
    if settings.gpus:
        # A span's embeddings and table rows, and a chunk of them on its way.
        tokens = min(embedded_tokens(settings), settings.max_context) + settings.prefill
        further = (len(settings.gpus) - 1) * FURTHER_GPU_BYTES
        floats = tokens * (model.hidden + model.table_width)
        return cache | {
            "runtime": 2 * GIB + further + model.expert_bias_bytes,  # torch and the CUDA libraries
            "kv_and_state": pinned_ram_bytes(model, settings),
            "prompt_buffers": 4 * floats + PREFILL_PINNED_BYTES,
        }
    return cache | {
        "runtime": GIB if settings.backend == "reference" else 400 * MIB + model.expert_bias_bytes,
        "kv_and_state": settings.parallel * sequence_bytes(model, settings),
        "prompt_buffers": 6 * settings.prefill * _widest(model) * 4,
    }


@per_model
def _widest(model: Model) -> int:
    """The arrays that are alive at once are a few of the widest: the streams, a projection or the routed experts'."""
    rows = (tensor.rows for tensor in model.body_tensors())
    queries = (block.query_width * (2 if block.latent else 1) for block in model.attentions)
    return max(model.streams * model.hidden, model.experts_used * model.hidden, *queries, *rows)


def sequence_bytes(model: Model, settings: Settings) -> int:
    """On the CPU: a full context's KV cache, the recurrent state, and the buffer that checkpoints pass through."""
    return kv_bytes(model, settings) + 2 * checkpoint_bytes(model, settings)


def kv_bytes(model: Model, settings: Settings) -> int:
    """A full context's KV cache in RAM, with the indexer's keys."""
    context, blocks = settings.max_context, model.attentions
    return sum(_kv_bytes(block, settings, block.cached_tokens(context, settings.prefill), context) for block in blocks)


def attended_bytes(model: Model, settings: Settings, tokens: int) -> int:
    """The KV cache and recurrent state that a decode step reads, at this context length."""
    total = 0
    for mixer in (layer.mixer for layer in model.all_layers):
        if isinstance(mixer, DeltaNet):
            total += 4 * mixer.state_values
        else:
            total += _kv_bytes(mixer, settings, mixer.attended_tokens(tokens), indexed=tokens)
    return total


def _kv_bytes(block: Attention, settings: Settings, tokens: int, indexed: int) -> int:
    index = indexed // block.indexer.block_tokens * block.indexer.head_size * 4 if block.indexer else 0
    return index + tokens * record_bytes(block, settings)
