"""What the link into the cache can carry: how many swaps, and how long they get to land."""

from math import ceil, floor, inf

from greenroom.experts.layout import cache_bytes, host_copy_bytes
from greenroom.hardware.description import Hardware
from greenroom.models.blocks import Model
from greenroom.planner.cuda_memory import lent_bytes
from greenroom.settings import Settings

SLOW_GB_S = 8
SLOW_LAG = 3
PAGEABLE_GB_S = 12  # the driver takes memory that is not page-locked through a buffer of its own
COPY_SHARE = 0.5
"""The most of the link's time that swaps take beside the copies inside a window, or out of a mapped file."""
SOLE_COPY_SHARE = 0.8
"""The same where they have the link to themselves. Copies of an expert's size reach about 0.9 of its speed."""
PROMOTED_SHARE = 0.5
"""Where windows fetch over a fast link, at least this share of the swaps keeps a fetched expert, and copies nothing."""


def link_gb_s(hardware: Hardware, settings: Settings) -> float:
    """From page-locked RAM. The CPU has no link but `--link-limit`."""
    own = hardware.gpus[0].pcie_gb_s if settings.device == "cuda" else inf
    return min(own, settings.link_limit or inf)


def is_slow(hardware: Hardware, settings: Settings) -> bool:
    return link_gb_s(hardware, settings) <= SLOW_GB_S


def copy_gb_s(hardware: Hardware, model: Model, settings: Settings) -> float:
    """From wherever the uncached experts wait."""
    link, locked = link_gb_s(hardware, settings), locked_share(model, settings)
    return link if settings.device == "cpu" else 1 / (locked / link + (1 - locked) / min(link, PAGEABLE_GB_S))


def locked_share(model: Model, settings: Settings) -> float:
    """Of the uncached experts."""
    if settings.ram_mode == "mmap" or settings.lock_limit is None:
        return float(settings.ram_mode != "mmap")
    return min(1, settings.lock_limit * 2**30 / max(host_copy_bytes(model, settings, lent_bytes(model, settings)), 1))


def swap_seconds(hardware: Hardware, model: Model, settings: Settings) -> float:
    """The link's time for one swap, on average."""
    gb_s = copy_gb_s(hardware, model, settings)
    copy_s = cache_bytes(model, model.expert_count) / model.expert_count / (gb_s * 1e9)
    promotes = settings.pcie_frac != 0 and settings.ram_mode != "mmap" and not is_slow(hardware, settings)
    return copy_s * (1 - PROMOTED_SHARE) if promotes else copy_s


def swaps_per_window(hardware: Hardware, model: Model, settings: Settings, window_s: float) -> float:
    """How many the link keeps up with, if a window takes `window_s`."""
    backs_off = settings.foresight_budget is None and is_slow(hardware, settings)  # its governor finds no gain there
    alone = settings.ram_mode != "mmap" and settings.pcie_frac == 0 and (backs_off or not settings.foresight_slots)
    each_s = swap_seconds(hardware, model, settings)
    return (SOLE_COPY_SHARE if alone else COPY_SHARE) * window_s / each_s if each_s else inf


def windows_per_swap(per_window: float) -> int:
    return max(1, ceil(1 / per_window))


def swaps_per_round(per_window: float, settings: Settings) -> int:
    """As many as land before they are due and before the next round. At least 1, since 0 would be a static cache."""
    windows = settings.adapt_every
    if settings.adapt_lag != "nowait":
        windows = min(windows, max(1, settings.adapt_lag - 1))  # those between the swap's start and its use
    return max(1, floor(min(per_window * windows, Settings.adapt_swaps)))
