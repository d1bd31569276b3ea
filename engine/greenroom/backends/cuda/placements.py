"""Starts to load every stage's host copies. It needs neither torch nor a GPU."""

import sys
from contextlib import ExitStack, closing

from greenroom.experts.first_placement import FirstPlacement
from greenroom.models.blocks import Model
from greenroom.planner.cuda_memory import lent_bytes
from greenroom.planner.memory import device_bytes, fixed_ram_bytes
from greenroom.planner.stages import split_stages
from greenroom.settings import Settings


def first_placements(model: Model, settings: Settings, cleanup: ExitStack) -> list[FirstPlacement]:
    """One for each stage. `cleanup` stops their loading."""
    stages, placements, later_bytes = split_stages(model, settings), [], fixed_ram_bytes(model, settings)["runtime"]
    if sys.platform == "win32":  # VRAM counts against the commit limit, and only the host copies can give way
        later_bytes += sum(sum(device_bytes(part, own).values()) for _, part, own in stages)
    for _, part, own in stages:
        placements.append(FirstPlacement(part, own, lent_bytes(part, own), later_bytes))
        cleanup.enter_context(closing(placements[-1].loader))
    return placements
