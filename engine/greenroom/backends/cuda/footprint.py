"""How much memory the CUDA backend takes apart from its expert cache. Imports no torch: the planner reads it."""

from math import lcm

from greenroom.experts.layout import ExpertLayout, layouts
from greenroom.models.blocks import GROUP, Attention, DeltaNet, Layer, Model
from greenroom.settings import RING_ROWS, WINDOW_ROWS, Settings

RUNTIME_BYTES = 1184 * 2**20
"""The CUDA context, cuBLAS and its workspace, the kernels, the graphs and the windows' buffers. On an H200 this leaves
0.3 GiB to spare."""

STAGING_EXPERTS = 16
"""A prompt read streams experts through a buffer of this many, where the cache is too small to lend them."""

SCORE_BYTES = 64 * 2**20
"""The most that a batch's indexer scores take at once."""


def fixed_vram_bytes(model: Model, settings: Settings) -> dict[str, int]:
    attention = [block for block in model.mixers if isinstance(block, Attention)]
    parts = {
        "dense_weights": sum(tensor.nbytes + 512 for tensor in model.dense_tensors()),
        "kv_cache": sum(_kv_bytes(block, settings) for block in attention),
        "recurrent_state": sum(map(sum, running_parts(model).values())),
        "prompt_buffers": _prompt_bytes(model, min(settings.prefill, settings.max_context))
        + max((home_bytes(block, settings) for block in attention), default=0),
        "runtime": RUNTIME_BYTES + WINDOW_ROWS * model.vocab * 4,
    }
    if draft := model.draft:
        experts = ExpertLayout.of(draft.layer.moe.experts).nbytes * draft.layer.moe.router.rows
        parts["draft_layer"] = experts + sum(tensor.nbytes + 512 for tensor in draft.dense_tensors())
    return parts


def locked_ram_bytes(model: Model, settings: Settings) -> int:
    """Streamed keys and values, and the buffer that a checkpoint passes through."""
    streamed = sum(home_bytes(block, settings) for block in model.mixers if isinstance(block, Attention))
    return streamed + checkpoint_bytes(model, settings)


def checkpoint_bytes(model: Model, settings: Settings) -> int:
    """The running state, and the keys and values of sliding windows. The CPU backend's is about the same."""
    rings = sum(_kv_bytes(block, settings) for block in model.mixers if isinstance(block, Attention) and block.window)
    return rings + sum(map(sum, running_parts(model).values()))


def record_bytes(block: Attention, settings: Settings) -> int:
    """One token's keys and values, as in kv_cache.cuh."""
    values = 2 * block.kv_heads * block.head_size
    return -(-(values + values // GROUP * 2) // 16) * 16 if settings.kv == "int8" else 2 * values


def resident_tokens(block: Attention, settings: Settings) -> int:
    """How many records are in VRAM."""
    if block.indexer and settings.kv_resident and settings.kv_resident < settings.max_context:
        return settings.kv_resident
    return block.cached_tokens(settings.max_context, settings.prefill)


def kv_resident_multiple(model: Model) -> int:
    """`--kv-resident` counts whole blocks."""
    return lcm(*(b.indexer.block_tokens for b in model.mixers if isinstance(b, Attention) and b.indexer))


def home_bytes(block: Attention, settings: Settings) -> int:
    """The RAM for every record of a streamed layer, else 0. A batch works on a copy of one such layer in VRAM."""
    if not block.indexer or resident_tokens(block, settings) >= settings.max_context:
        return 0
    return (settings.max_context + block.indexer.block_tokens) * record_bytes(block, settings)


def block_key_bytes(block: Attention, settings: Settings) -> int:
    return -(-settings.max_context // block.indexer.block_tokens) * block.indexer.head_size * 2 if block.indexer else 0


def running_parts(model: Model) -> dict[object, tuple[int, ...]]:
    """The bytes of each block's state that sums up earlier tokens, or holds only the latest. Its kernel says how."""
    floats: dict[object, tuple[int, ...]] = {}
    for block in model.mixers:
        if isinstance(block, DeltaNet):
            heads, size = block.value_heads, block.head_size
            history = (block.conv.columns - 1 + WINDOW_ROWS) * block.conv.rows
            floats[block] = heads * size * size, heads * WINDOW_ROWS * (2 * size + 4), history
        elif block.indexer:
            floats[block] = ((block.indexer.block_tokens + RING_ROWS) * block.indexer.head_size,)
    if ngram := model.ngram:
        floats[ngram] = (((ngram.conv.columns - 1) * ngram.dilation + WINDOW_ROWS) * ngram.conv.rows,)
    if model.draft:
        floats[model.draft] = (RING_ROWS * model.streams * model.hidden,)
    return {block: tuple(4 * count for count in counts) for block, counts in floats.items()}


def _kv_bytes(block: Attention, settings: Settings) -> int:
    tags = 8 * resident_tokens(block, settings) if home_bytes(block, settings) else 0
    return resident_tokens(block, settings) * record_bytes(block, settings) + block_key_bytes(block, settings) + tags


def _prompt_bytes(model: Model, tokens: int) -> int:
    """The peak of one batch, with a quarter on top for the gaps that torch's allocator leaves."""
    wide = model.streams * model.hidden
    held = (wide + 3 * model.hidden + model.experts_used) * 4
    layers = [_layer_bytes_per_token(model, layer) for layer in model.layers]
    if model.draft:  # its streams, beside the model's
        layers.append(4 * wide + _mixer_bytes_per_token(model.draft.attention))
    matrices = [tensor for tensor in model.dense_tensors() if tensor is not model.head]
    dequantised = max(tensor.rows * tensor.columns for tensor in matrices) * 2
    staging = STAGING_EXPERTS * max(layout.nbytes for layout in layouts(model))
    return (tokens * (held + max(layers)) + dequantised + SCORE_BYTES) * 5 // 4 + staging


def _layer_bytes_per_token(model: Model, layer: Layer) -> int:
    moe = layer.moe
    experts = (moe.used + 1) * (model.hidden * 4 + moe.experts.width * 2) + moe.router.rows * 4
    return max(_mixer_bytes_per_token(layer.mixer), experts, model.streams * model.hidden * 8 + model.hidden * 8)


def _mixer_bytes_per_token(block: Attention | DeltaNet) -> int:
    if isinstance(block, DeltaNet):
        return (2 * block.qkv.rows + block.gate.rows) * 4 + block.output.columns * 2
    index = (2 * block.indexer.query.rows + block.indexer.key.rows + block.indexer.kept_blocks) if block.indexer else 0
    return (block.query.rows + 2 * block.key.rows + index) * 4 + block.output.columns * 8
