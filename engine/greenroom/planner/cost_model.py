"""A plan's expected speeds. `disk_bytes` of the weights have no room in RAM."""

from greenroom.hardware.description import Hardware
from greenroom.models.blocks import Model
from greenroom.planner import rates
from greenroom.planner.decode_cost import draft_counts, routed_bytes, step_s, tokens_per_step
from greenroom.planner.memory import attended_bytes, dense_bytes
from greenroom.planner.placement import Placement, placement_of
from greenroom.planner.prefill_cost import pieces, prefill_s
from greenroom.settings import MAX_STEP_ROWS, Settings

PROMPT_TOKENS = 4096
"""The length of the prompt whose prefill speed a plan gives."""
LONG_PROMPT_TOKENS = 32_768
"""Chunks are compared by the mean prefill time a token, over a prompt this long and one of `PROMPT_TOKENS`."""


def decode_tok_s(placed: Placement, disk_bytes: int) -> float:
    """With the best number of MTP draft tokens a step, which may be 0."""
    return max(tokens_per_step(count) / step_s(placed, disk_bytes, 1 + count, count) for count in draft_counts(placed))


def prompt_tok_s(placed: Placement, disk_bytes: int, tokens: int, attends: bool = True) -> float:
    """Over a prompt of `tokens`, or of the context if that is shorter. Its last tokens run as a decode step.

    Contexts are compared without attention, or the shortest would win by cutting the prompt.
    """
    settings = placed.settings
    tokens = min(tokens, settings.max_context)
    stepped = tokens if tokens <= settings.short_read else min(MAX_STEP_ROWS, settings.short_read)
    seconds = sum(count * step_s(placed, disk_bytes, rows) for rows, count in pieces(stepped, MAX_STEP_ROWS))
    return tokens / (seconds + (prefill_s(placed, disk_bytes, tokens - stepped, attends) if tokens > stepped else 0))


def step_limit_s(hardware: Hardware, model: Model, settings: Settings, hits: float, tokens: int) -> dict[str, float]:
    """The least time for one row's bytes after `tokens` of context, by part, with every memory at its full speed."""
    ram_rate, limits = hardware.ram_gb_s * 1e9, dict.fromkeys(("dense", "context", "experts"), 0.0)
    for part in placement_of(hardware, model, settings).parts:
        rate, routed = ram_rate, routed_bytes(part.model)
        if settings.gpus:
            rate = rates.vram_gb_s(part.gpu) * 1e9
            sides = routed * hits / rate, routed * (1 - hits) / ram_rate
            limits["experts"] += sum(sides) if model.is_dense else max(sides)  # a dense model's layers take turns
        else:
            limits["experts"] += routed / rate
        limits["dense"] += (dense_bytes(part.model) - part.model.expert_bias_bytes) / rate
        limits["context"] += attended_bytes(part.model, settings, tokens) / rate
    return limits
