"""What long conversations get: RAM for the prompt cache, and keys and values that are streamed from RAM."""

from math import ceil, floor

from greenroom.models.blocks import Attention, Model
from greenroom.planner import memory
from greenroom.planner.cuda_memory import checkpoint_bytes
from greenroom.planner.memory import GIB, amount
from greenroom.settings import Settings

RESIDENT_TOKENS = 32_768
WHOLE_TOKENS = 65_536
"""The longest context that is kept in VRAM whole, where experts could use the room."""

CONVERSATIONS = 3
CHECKPOINTS = 8
"""The prompt cache gets room for this many full conversations, each with this many checkpoints."""

SPARE_SHARE = 0.5
"""The most of the spare RAM that it gets. The n-gram table's pages and other programs need some too."""

LEAST_GIB = 0.001
"""Holds next to nothing, but a prompt that extends the conversation on the device needs no RAM to be read quickly."""


def is_sparse(model: Model) -> bool:
    return any(isinstance(layer.mixer, Attention) and layer.mixer.indexer for layer in model.layers)


def follow_up_bytes(model: Model, settings: Settings) -> int:
    """With less, a model that needs checkpoints reads a whole chat again when its last reasoning is left out."""
    return 2 * checkpoint_bytes(model, settings)


def prompt_cache_gib(model: Model, settings: Settings, spare_bytes: int) -> tuple[float, str]:
    """Its size, and why."""
    conversation = memory.kv_bytes(model, settings) + CHECKPOINTS * checkpoint_bytes(model, settings)
    ample = ceil(100 * CONVERSATIONS * conversation / GIB) / 100
    most = floor(100 * SPARE_SHARE * spare_bytes / GIB) / 100
    lean = ceil(100 * follow_up_bytes(model, settings) / GIB) / 100
    if most < lean <= spare_bytes / GIB:
        return lean, "The weights leave little RAM: enough for the latest conversation's last two checkpoints."
    if not most:
        return LEAST_GIB, "The weights leave no RAM for it: enough only to go on from the end of the last reply."
    if ample <= most:
        return ample, f"Room for {CONVERSATIONS} full conversations. Only what is new in a prompt is read."
    return most, f"Half of the {amount(spare_bytes)} that the weights leave. Only what is new in a prompt is read."
