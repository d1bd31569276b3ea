"""How much VRAM the CUDA backend takes apart from its expert cache. Imports no torch: the planner reads it."""

from greenroom.experts.layout import layouts
from greenroom.models.blocks import Attention, DeltaNet, Layer, Model
from greenroom.settings import WINDOW_ROWS, Settings

RUNTIME_BYTES = 1184 * 2**20
"""The CUDA context, cuBLAS and its workspace, the kernels, the graphs and the windows' buffers. On an H200 this leaves
0.3 GiB to spare."""

STAGING_EXPERTS = 16
"""A prompt read streams experts through a buffer of this many, where the cache is too small to lend them."""

SCORE_BYTES = 64 * 2**20
"""The most that a batch's indexer scores take at once."""


def fixed_vram_bytes(model: Model, settings: Settings) -> dict[str, int]:
    max_context, prefill = settings.max_context, settings.prefill
    mixers = [layer.mixer for layer in model.layers]
    return {
        "dense_weights": sum(tensor.nbytes + 512 for tensor in model.dense_tensors()),
        "kv_cache": sum(_kv_bytes(mixer, max_context, prefill) for mixer in mixers if isinstance(mixer, Attention)),
        "recurrent_state": sum(_state_bytes(mixer) for mixer in mixers if isinstance(mixer, DeltaNet)),
        "prompt_buffers": _prompt_bytes(model, min(prefill, max_context)),
        "runtime": RUNTIME_BYTES + WINDOW_ROWS * model.vocab * 4,
    }


def _kv_bytes(block: Attention, context: int, prefill: int) -> int:
    index = context // block.indexer.block_tokens * block.indexer.head_size * 4 if block.indexer else 0
    return block.cached_tokens(context, prefill) * 2 * block.kv_heads * block.head_size * 2 + index


def _state_bytes(block: DeltaNet) -> int:
    return block.value_heads * block.head_size * (block.head_size + 3 * block.conv.columns) * 4


def _prompt_bytes(model: Model, tokens: int) -> int:
    """The peak of one batch, with a quarter on top for the gaps that torch's allocator leaves."""
    held = (model.streams + 3) * model.hidden * 4 + len(model.layers) * model.experts_used * 4
    per_token = held + max(_layer_bytes_per_token(model, layer) for layer in model.layers)
    matrices = [tensor for tensor in model.dense_tensors() if tensor is not model.head]
    dequantised = max(tensor.rows * tensor.columns for tensor in matrices) * 2
    staging = STAGING_EXPERTS * max(layout.nbytes for layout in layouts(model))
    return (tokens * per_token + dequantised + SCORE_BYTES) * 5 // 4 + staging


def _layer_bytes_per_token(model: Model, layer: Layer) -> int:
    block, moe = layer.mixer, layer.moe
    if isinstance(block, DeltaNet):
        mixer = (block.qkv.rows + block.gate.rows) * 4 + block.output.columns * 2
    else:
        mixer = (block.query.rows + 2 * block.key.rows) * 4 + block.output.columns * 8
        if block.indexer:
            mixer += (2 * block.indexer.query.rows + block.indexer.key.rows + block.indexer.kept_blocks) * 4
    experts = (moe.used + 1) * (model.hidden * 4 + moe.experts.width * 2) + moe.router.rows * 4
    return max(mixer, experts, model.streams * model.hidden * 8 + model.hidden * 8)
