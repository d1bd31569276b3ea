"""Starts to load every stage's host copies. It needs neither torch nor a GPU."""

from contextlib import ExitStack, closing

from greenroom.experts.first_placement import FirstPlacement
from greenroom.models.blocks import Model
from greenroom.planner.cuda_memory import lent_bytes
from greenroom.planner.memory import fixed_ram_bytes
from greenroom.planner.stages import split_stages
from greenroom.settings import Settings


def first_placements(model: Model, settings: Settings, cleanup: ExitStack) -> list[FirstPlacement]:
    """One for each stage. `cleanup` stops their loading."""
    placements, later_bytes = [], fixed_ram_bytes(model, settings)["runtime"]
    for _, part, own in split_stages(model, settings):
        placements.append(FirstPlacement(part, own, lent_bytes(part, own), later_bytes))
        cleanup.enter_context(closing(placements[-1].loader))
    return placements
