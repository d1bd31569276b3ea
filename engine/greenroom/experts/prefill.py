"""The expert tier during prefill: a prompt's routing warms the cache, and its streamed experts may stay."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.host_copies import NONE
from greenroom.experts.slot_memory import Pieces
from greenroom.experts.tier import ExpertTier

Integers = NDArray[np.int64]


def note_routing(tier: ExpertTier, routed: NDArray[np.integer[Any]], first_layer: int = 0) -> None:
    """Let a chunk's (layers, tokens, used) routing warm the cache."""
    if tier.adapts:
        tier.usage.note_prompt(routed, 1 / tier.settings.adapt_every, first_layer)


def start_reading(tier: ExpertTier, layer: int, experts: Integers, is_ahead: bool = False) -> tuple[Integers, Integers]:
    """Parts a layer's uncached `experts` into those at hand and those on disk, and starts reading the latter.
    It `is_ahead` if the layer before is still being streamed."""
    if not tier.ram:
        return experts, experts[:0]
    numbers = layer * tier.table.shape[1] + experts
    tier.ram.read_ahead(numbers, layer - is_ahead)
    is_on_disk = tier.allocator.host_of[numbers] == NONE
    return experts[~is_on_disk], experts[is_on_disk]


def check_streamed(tier: ExpertTier, experts: Integers, addresses: Integers, wait: Callable[[], None]) -> None:
    """With `--verify`, `wait` for a prefill's own copies to complete, and check them."""
    if tier.verifier:
        wait()
        tier.verifier.check_slots(experts, addresses)
        tier.verifier.raise_if_bad()


def keep(tier: ExpertTier, experts: Integers, addresses: Integers, tokens: int, copy: Callable[[Pieces], None]) -> None:
    """Cache the most wanted of one layer's `experts`, which a prefill has just run from these `addresses`. They
    ascend, and the prefill has run all that come before them. So decoding need not transfer them again.

    `copy` must follow what the prefill has launched so far, come before anything that overwrites the `addresses`,
    and complete before the next step or `synchronize`. The cache must be one that `adapts`.
    """
    size_class = next(each for each in tier.cache.by_size.values() if each.fits[experts[0]])
    swaps = tokens * tier.settings.adapt_swaps // tier.settings.adapt_every  # as if the tokens had been decoded
    lease = size_class.keep(experts, min(swaps * len(experts) // tier.table.size, len(experts)))
    sources = addresses[np.searchsorted(experts, lease.experts)]
    try:
        copy(np.stack([tier.allocator.addresses[lease.slots], sources, tier.host_copies.lengths(lease.experts)], -1))
    except BaseException:
        size_class.evict(lease.experts)
        raise
    finally:
        tier.copies.adopt(lease)
    tier.counters.swaps += len(lease.slots)


def end_prefill(tier: ExpertTier) -> None:
    """Bring in what the prompt asked for most.

    An adapting cache fills the slots that it lent round by round. All at once, they would keep a step waiting.
    """
    tier.refill()
    if tier.adapts:
        tier.cache.rank()
        tier.cache.swap()
        tier.copies.start_all()
