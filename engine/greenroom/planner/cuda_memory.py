"""The CUDA backend's memory apart from the expert cache. The planner and the backend both size it from here."""

from dataclasses import replace
from math import lcm
from typing import NamedTuple

from greenroom.experts.layout import ExpertLayout, cache_bytes, layers_by_size
from greenroom.models.blocks import GROUP, FeedForward, Layer, Model, MtpLayer
from greenroom.models.mixer_blocks import Attention, DeltaNet
from greenroom.models.per_model import per_model
from greenroom.planner.tower_memory import most_encoding_bytes
from greenroom.settings import MAX_STEP_ROWS, RING_ROWS, Settings
from greenroom.weights.types import TYPES

RUNTIME_BYTES = 640 * 2**20
"""The CUDA context, cuBLAS and its workspace, the kernels, the CUDA graphs and the decode buffers. An H200 takes 620
MiB, or 680 with Foresight, and a GPU with fewer multiprocessors has a smaller context."""

PINNED_STAGING_BYTES = 128 * 2**20
"""The pinned RAM through which experts in pageable RAM reach the GPU."""

HANDOVER_BYTES = 32 * 2**20
"""The pinned RAM through which a prefill's activations pass from one stage to the next."""

KV_GROWTH_TOKENS = 1024
"""A sequence's KV cache gets its VRAM for this many tokens at a time."""

_MAPPING_BYTES = 2 * 2**20  # the least that CUDA maps

STAGING_EXPERTS = 16
"""The fewest slots that a prefill streams uncached experts through."""

SCORE_BYTES = 64 * 2**20
"""The most that a prefill chunk's indexer scores take at once."""

WARP_HEAD_SIZE = 256
"""Of a head's dimensions, those whose sums one warp holds, as `WIDEST` in attention.cuh."""

EXACT_ROWS = 8
"""An expert with at most this many of a chunk's rows is computed as in a decode step, so the CPU may take it."""

SHORT_CHUNK_PAIRS = 48
"""A one-chunk prefill with up to this many (row, choice) pairs for each expert waits for its routing, and shares the
routed experts between PCIe and the CPU. A longer one routes to nearly all experts, so they are copied ahead."""

MTP_EXPERT_BYTES = 900 * 2**20
"""Larger MTP experts are requantised to Q2_0. Draft tokens are verified, so this changes no reply."""

MTP_VOCAB = 98_304
"""While a reply uses only low token ids, the MTP layer's head scores only this many of the vocabulary."""


class PrefillMemory(NamedTuple):
    span: int  # the most tokens that go through a layer together: whole chunks
    expert_slots: int  # that uncached experts stream through
    nbytes: int


def fixed_vram_bytes(model: Model, settings: Settings) -> dict[str, int]:
    """With a full context and no expert cached. A cache lends some of it: see `kv_loan_bytes`."""
    parts = {
        "dense_weights": _dense_weight_bytes(model),
        "kv_cache": sum(_kv_bytes(block, settings) for block in model.attentions) + rope_shift_bytes(model, settings),
        "recurrent_state": _recurrent_bytes(model),
        "prompt_buffers": least_prefill_bytes(model, settings),
        "runtime": RUNTIME_BYTES + MAX_STEP_ROWS * model.vocab * 4,
    }
    if mtp := model.mtp:
        experts = ExpertLayout.of(mtp_experts(mtp)).nbytes * mtp.layer.moe.count if isinstance(mtp, MtpLayer) else 0
        parts["draft_layer"] = experts + sum(tensor.nbytes + 512 for tensor in mtp.dense_tensors())
    return parts


@per_model
def _dense_weight_bytes(model: Model) -> int:
    return sum(tensor.nbytes + 512 for tensor in model.dense_tensors())


def mtp_experts(mtp: MtpLayer) -> FeedForward:
    """As they are in VRAM. Only their types and shapes are valid."""
    experts, small = mtp.layer.moe.experts, TYPES["Q2_0"]
    if sum(matrix.nbytes for matrix in experts.matrices) <= MTP_EXPERT_BYTES:
        return experts
    gate, up, down = (
        replace(matrix, type=small)
        if matrix.columns % small.block_values == 0 and small.bytes_for(matrix.columns) < matrix.row_bytes
        else matrix
        for matrix in experts.matrices
    )
    return replace(experts, gate=gate, up=up, down=down)


def is_short(model: Model, settings: Settings, tokens: int) -> bool:
    """A dense model has no routing to wait for."""
    is_sparse = tokens * model.experts_used <= SHORT_CHUNK_PAIRS * model.experts_per_layer and not model.is_dense
    return tokens <= settings.prefill and is_sparse


def prefill_memory(model: Model, settings: Settings, tokens: int, room: int) -> PrefillMemory:
    """What a prefill of `tokens` takes of `room` bytes of VRAM. With too little room, the minimum that works."""
    chunk, layer = min(settings.prefill, settings.max_context, tokens), model.experts_per_layer
    size, used = max(layers_by_size(model)), _chunk_bytes(model, settings, chunk)
    fewest = 1 if model.is_dense else STAGING_EXPERTS
    if is_short(model, settings, tokens) or room - used < layer * size:
        wanted = layer // 2 if is_short(model, settings, 2 * chunk) else layer  # half is filled while the mixers run
        slots = max(fewest, min((room - used) // size, wanted))
        return PrefillMemory(chunk, slots, used + slots * size)
    waiting = chunk * _waiting_bytes_per_token(model)  # for each chunk of the span but the running one
    more = min(-(-tokens // chunk), max(settings.prefill_span // chunk, 1)) - 1
    more = min(more, (room - used - layer * size) // waiting)
    used += more * waiting
    # The next layer's experts are copied meanwhile, unless those that this evicts would have to be read from disk.
    layers = 2 if settings.prefill_span > settings.prefill and settings.ram_mode != "disk" else 1
    slots = max(fewest, min((room - used) // size, layers * layer))
    return PrefillMemory((1 + more) * chunk, slots, used + slots * size)


def least_prefill_bytes(model: Model, settings: Settings) -> int:
    """With which any prompt can be run. An image is encoded before its tokens' prefill, in the same VRAM."""
    return max(prefill_memory(model, settings, settings.max_context, 0).nbytes, most_encoding_bytes(model, settings))


def growing_kv_bytes(model: Model, settings: Settings) -> int:
    """What a full context's KV cache takes beyond what a conversation starts with."""
    total = 0
    for block, count in attention_shapes(model):
        if not (block.window or offloaded_kv_bytes(block, settings)):
            size = record_bytes(block, settings)
            total += count * max(settings.max_context * size - max(KV_GROWTH_TOKENS * size, _MAPPING_BYTES), 0)
    return total


@per_model
def attention_shapes(model: Model) -> list[tuple[Attention, int]]:
    """One block for each shape of KV cache, and how many blocks have that shape."""
    alike: dict[object, list[Attention]] = {}
    for block in model.attentions:
        index = block.indexer and (block.indexer.block_tokens, block.indexer.head_size)
        alike.setdefault((block.key.rows, block.value.rows, block.window, index), []).append(block)
    return [(blocks[0], len(blocks)) for blocks in alike.values()]


def unlent_prefill_bytes(model: Model, settings: Settings) -> int:
    """What a prefill needs beside the cache, which lends it the rest."""
    return max(0, least_prefill_bytes(model, settings) - _lendable_bytes(model, settings))


def kv_loan_bytes(model: Model, settings: Settings) -> int:
    """What the cache lends a conversation that fills the context. The smallest prefill must still find its room."""
    left = _lendable_bytes(model, settings) - least_prefill_bytes(model, settings)
    return max(0, min(left, growing_kv_bytes(model, settings)))


def at_full_context(model: Model, settings: Settings) -> Settings:
    """With the slots that such a conversation leaves."""
    if not (loan := kv_loan_bytes(model, settings)):
        return settings
    slots = settings.expert_cache
    return replace(settings, expert_cache=slots - slots * loan // cache_bytes(model, slots))


def prefill_room(model: Model, settings: Settings, tokens: int) -> int:
    """What the cache can lend the prefill of a prompt this long, while other programs leave it its full size."""
    return _lendable_bytes(model, settings) - kv_loan_bytes(model, settings) * tokens // settings.max_context


def longest_prefill(model: Model, settings: Settings) -> PrefillMemory:
    """That of a prompt that fills the context."""
    return prefill_memory(model, settings, settings.max_context, prefill_room(model, settings, settings.max_context))


def lent_bytes(model: Model, settings: Settings) -> int:
    """The most that one conversation and its prefill or vision tower take from the cache."""
    if settings.device != "cuda":
        return 0
    buffers = max(longest_prefill(model, settings).nbytes, most_encoding_bytes(model, settings))
    return buffers - unlent_prefill_bytes(model, settings) + kv_loan_bytes(model, settings)


def _lendable_bytes(model: Model, settings: Settings) -> int:
    """A cache of every expert has no host copies, and lends nothing."""
    is_partial = settings.device == "cuda" and settings.expert_cache < model.expert_count
    return cache_bytes(model, settings.expert_cache) if is_partial else 0


def pinned_ram_bytes(model: Model, settings: Settings) -> int:
    """Each sequence's offloaded KV cache (`--kv-resident`), and the staging buffer for a checkpoint."""
    offloaded = sum(count * offloaded_kv_bytes(block, settings) for block, count in attention_shapes(model))
    return settings.parallel * offloaded + checkpoint_bytes(model, settings)


def checkpoint_bytes(model: Model, settings: Settings) -> int:
    """The recurrent state, and the KV cache of sliding-window layers. The CPU backend's is about the same."""
    rings = sum(count * _kv_bytes(block, settings) for block, count in attention_shapes(model) if block.window)
    return rings + _recurrent_bytes(model)


def record_bytes(block: Attention, settings: Settings) -> int:
    """One token in the KV cache, as in kv_cache.cuh. The CPU keeps a latent twice, as a key and as a value."""
    values = block.key.rows + (0 if block.latent and settings.gpus else block.value.rows)
    return -(-(values + values // GROUP * 2) // 16) * 16 if settings.kv == "int8" else 2 * values


def resident_tokens(block: Attention, settings: Settings) -> int:
    """How many tokens of the KV cache are in VRAM."""
    if block.indexer and settings.kv_resident and settings.kv_resident < settings.max_context:
        return settings.kv_resident
    return block.cached_tokens(settings.max_context, settings.prefill)


def kv_resident_multiple(model: Model) -> int:
    """`--kv-resident` counts whole blocks."""
    return lcm(*(block.indexer.block_tokens for block in model.attentions if block.indexer))


def offloaded_kv_bytes(block: Attention, settings: Settings) -> int:
    """A layer's whole KV cache if it is offloaded to RAM, else 0. A prefill copies one such layer to VRAM."""
    if not block.indexer or resident_tokens(block, settings) >= settings.max_context:
        return 0
    return (settings.max_context + block.indexer.block_tokens) * record_bytes(block, settings)


def block_key_bytes(block: Attention, settings: Settings) -> int:
    return -(-settings.max_context // block.indexer.block_tokens) * block.indexer.head_size * 2 if block.indexer else 0


def rope_shift_bytes(model: Model, settings: Settings) -> int:
    """A sequence's table for M-RoPE."""
    return 12 * settings.max_context * model.has_mrope


def recurrent_state_sizes(model: Model) -> dict[object, tuple[int, ...]]:
    """The bytes of each block's fixed-size state buffers, as its kernel lays them out."""
    floats: dict[object, tuple[int, ...]] = {}
    for block in model.mixers:
        if isinstance(block, DeltaNet):
            heads, size = block.value_heads, block.head_size
            history = (block.conv.columns - 1 + MAX_STEP_ROWS) * block.conv.rows
            floats[block] = block.state_values, heads * MAX_STEP_ROWS * ((3 if block.kda else 2) * size + 4), history
        elif block.indexer:
            floats[block] = ((block.indexer.block_tokens + RING_ROWS) * block.indexer.key_width,)
    if ngram := model.ngram:
        floats[ngram] = (((ngram.conv.columns - 1) * ngram.dilation + MAX_STEP_ROWS) * ngram.conv.rows,)
    for conv in model.short_convs:
        floats[conv] = ((conv.taps.columns - 1 + MAX_STEP_ROWS) * conv.taps.rows,)
    if model.mtp:
        floats[model.mtp] = (RING_ROWS * model.mtp.streams * model.hidden,)
    return {block: tuple(4 * count for count in counts) for block, counts in floats.items()}


@per_model
def _recurrent_bytes(model: Model) -> int:
    return sum(map(sum, recurrent_state_sizes(model).values()))


def _kv_bytes(block: Attention, settings: Settings) -> int:
    tags = 8 * resident_tokens(block, settings) if offloaded_kv_bytes(block, settings) else 0
    return resident_tokens(block, settings) * record_bytes(block, settings) + block_key_bytes(block, settings) + tags


def _chunk_bytes(model: Model, settings: Settings, tokens: int) -> int:
    """The peak of one chunk, with a quarter on top for the gaps that torch's allocator leaves."""
    each_token, fixed = _chunk_sizes(model)
    offloaded = max((offloaded_kv_bytes(block, settings) for block, _ in attention_shapes(model)), default=0)
    return (tokens * each_token + fixed + SCORE_BYTES) * 5 // 4 + offloaded


@per_model
def _chunk_sizes(model: Model) -> tuple[int, int]:
    """A chunk's bytes for each token, and those that it takes at any length."""
    wide = model.streams * model.hidden
    held = (wide + 3 * model.hidden + model.experts_used + 2 * _layer_inputs(model)) * 4
    layers = [_layer_bytes_per_token(model, layer) for layer in model.all_layers]
    if model.mtp_layer:  # its streams, beside the model's
        layers.append(4 * wide + _mixer_bytes_per_token(model.mtp_layer.attention))
    matrices = model.body_tensors() + [layer.moe.experts.down for layer in model.layers if model.is_dense]
    dequantised = max(tensor.rows * tensor.columns for tensor in matrices) * 2
    exact = model.experts_per_layer * EXACT_ROWS * max(layer.moe.experts.width for layer in model.layers) * 7
    return held + max(layers), dequantised + exact


@per_model
def _waiting_bytes_per_token(model: Model) -> int:
    """Between two blocks: the streams, the output that is yet to be added to them, and the layers' inputs."""
    return ((model.streams + 1) * model.hidden + model.streams + _layer_inputs(model)) * 4 * 9 // 8


def _layer_inputs(model: Model) -> int:
    return model.table_width if model.layer_embeddings else 0


def _layer_bytes_per_token(model: Model, layer: Layer) -> int:
    moe = layer.moe
    experts = (moe.used + 1) * (model.hidden * 4 + moe.experts.width * 2) + moe.count * 4
    if not moe.router:
        experts = moe.experts.width * 10 + model.hidden * 4
    if layer.parallel:
        experts = max(experts + model.hidden * 2, layer.parallel.block.width * 10) + model.hidden * 4
    return max(_mixer_bytes_per_token(layer.mixer), experts, model.streams * model.hidden * 8 + model.hidden * 8)


def _mixer_bytes_per_token(block: Attention | DeltaNet) -> int:
    if isinstance(block, DeltaNet):
        return (2 * block.conv.rows + block.output.columns * (2 if block.kda else 1)) * 4 + block.output.columns * 2
    selection = block.indexer.query.rows + block.indexer.kept_blocks if block.indexer else 0
    if block.latent:  # the absorbed queries as floats and halves, their sums and their results, and the indexer's
        return block.query_width * 14 + (sum(matrix.rows for matrix in block.projections) + 2 * selection) * 4
    if block.relative:  # the gate, the joined query, and the convolved keys and values
        selection = block.query.rows + block.query_width + 2 * block.key.rows
    return (sum(matrix.rows for matrix in block.projections) + selection) * 4 + block.output.columns * 8
