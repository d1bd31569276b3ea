"""How long a context and how large a prompt chunk to plan. Only the context costs much decode speed."""

from collections.abc import Callable
from dataclasses import dataclass

Shape = tuple[int, int]
"""The context and the chunk."""

CONTEXTS = 65536, 32768, 16384, 8192, 4096, 2048
CHUNKS = {"cuda": (4096, 2048, 1024, 512, 256), "cpu": (256, 128)}
USUAL_CHUNK = 2048
"""Contexts are compared at the largest chunk up to this that fits."""

MODEST_CONTEXT = 16384
"""What a model that reasons needs for a conversation. A card keeps it whenever it fits."""
MODEST_COST = 0.15
"""The most of the best decode speed that it may cost on the CPU, where it can send weights to disk."""

CONTEXT_COST = 0.04
"""The most of the best decode speed that a longer context may cost."""
CHUNK_COST = 0.01
"""The same for the chunk. Sliding windows grow with it, and a cache that cannot lend all of its buffers."""
PROMPT_COST = 0.03
"""The most of the best prompt speed that a larger chunk may cost, by leaving less room for the span."""


@dataclass(frozen=True)
class Outcome:
    """What comes of planning with a shape."""

    tok_s: float  # 0 if it does not fit
    prompt_tok_s: float = 0
    all_cached: bool = False
    locked: bool = False  # the uncached experts are page-locked, so the card can fetch them
    from_disk: bool = False
    forgetful: bool = False  # the RAM that is left is too little for a prompt cache to serve follow-ups


def choose_shape(device: str, outcome_of: Callable[[Shape], Outcome]) -> Shape:
    """The smallest shape if none fits."""
    chunks = CHUNKS[device]

    def at_usual_chunk(context: int) -> Outcome:
        tried = (outcome_of((context, chunk)) for chunk in chunks if chunk <= USUAL_CHUNK)
        return next((outcome for outcome in tried if outcome.tok_s), Outcome(0))

    by_context = {context: outcome for context in CONTEXTS if (outcome := at_usual_chunk(context)).tok_s}
    if not by_context:
        return CONTEXTS[-1], chunks[-1]
    context = _choose_context(device, by_context)
    return context, _choose_chunk(
        {chunk: outcome for chunk in chunks if (outcome := outcome_of((context, chunk))).tok_s}
    )


def _choose_context(device: str, outcomes: dict[int, Outcome]) -> int:
    fastest = max(outcome.tok_s for outcome in outcomes.values())
    floor = (1 - MODEST_COST) * fastest if device == "cpu" else 0
    kept = [context for context, outcome in outcomes.items() if outcome.tok_s >= floor]
    least = next((context for context in kept if context <= MODEST_CONTEXT), kept[-1])
    cheap = (context for context in kept if outcomes[context].tok_s >= (1 - CONTEXT_COST) * fastest)
    return max([least, *(context for context in cheap if _is_housed_as_well(outcomes[context], outcomes[least]))])


def _choose_chunk(outcomes: dict[int, Outcome]) -> int:
    lean = max(reversed(outcomes.values()), key=lambda outcome: outcome.tok_s)
    prompt_tok_s = {
        chunk: outcome.prompt_tok_s
        for chunk, outcome in outcomes.items()
        if outcome.tok_s >= (1 - CHUNK_COST) * lean.tok_s and _is_housed_as_well(outcome, lean)
    }
    best = max(prompt_tok_s.values())
    return max(chunk for chunk, tok_s in prompt_tok_s.items() if tok_s >= (1 - PROMPT_COST) * best)


def _is_housed_as_well(outcome: Outcome, least: Outcome) -> bool:
    needs_homes = least.all_cached and not outcome.all_cached
    loses_lock = least.locked and not (outcome.locked or outcome.all_cached)
    starts_paging = outcome.from_disk and not least.from_disk
    forgets = outcome.forgetful and not least.forgetful
    return not (needs_homes or loses_lock or starts_paging or forgets)
