"""Engines for the benchmarks on a stand-in. Several can be loaded at once, sharing one copy of the experts in RAM."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

from greenroom.backends.cuda import backend
from greenroom.backends.cuda.driver import CudaGpu
from greenroom.experts import first_placement, tier
from greenroom.experts.host_copies import HostCopies
from greenroom.experts.host_loader import HostLoader
from greenroom.generation.engine import Engine
from greenroom.hardware.probe import probe
from greenroom.models import load_model
from greenroom.native import Pool
from greenroom.planner.search import plan

STANDARD = {"device": "cuda", "max_context": 32768, "pool_workers": 6, "prompt_cache": 0, "spec": 1}


class SharedPool(Pool):
    def close(self):
        """It ends with its last user."""


def slot_count(model, slots):
    """Of a number, "all", or a share such as "25%"."""
    text = "100%" if slots == "all" else str(slots)
    return round(model.expert_count * float(text[:-1]) / 100) if text.endswith("%") else int(text)


@cache
def idle_hardware():
    """The machine as it was before the first engine."""
    return probe()


def standard_plan(model, slots, **overrides):
    """The standard run's settings, but for `overrides`."""
    own = {"expert_cache": slot_count(model, slots), "max_context": min(STANDARD["max_context"], model.context)}
    chosen = plan(idle_hardware(), model, STANDARD | own | overrides)
    if not chosen.fits:
        raise SystemExit(chosen.problem)
    return chosen


def load(file, slots, **overrides):
    """In `overrides`, None stands for a governed setting."""
    chosen = standard_plan(load_model(file), slots, **overrides)
    governed = {name: None for name in ("pcie_frac", "spec") if overrides.get(name, 0) is None}
    return Engine(file, replace(chosen.settings, **governed))


@contextmanager
def side_by_side():
    """Pinned host copies never change, so every engine can use the first one's. They share their threads too, since two
    pools can differ by 15% in speed. None starts from another's profile."""
    shared, gpu = [], CudaGpu()

    def loader(model, in_ram, *limits):
        made = HostLoader(model, ~in_ram if in_ram.all() and shared else in_ram, *limits)
        made.is_shared = in_ram.all()
        return made

    def host_copies(model, loader, memory):
        if not loader.is_shared:
            return HostCopies(model, loader, memory)
        shared[:] = shared or [HostCopies(model, loader, gpu)]
        for store in shared[0].stores:  # or this GPU would take them for pageable, and stage their copies
            memory._note_pinned(store)
        return shared[0]

    with (
        patch.object(tier, "HostCopies", host_copies),
        patch.object(first_placement, "HostLoader", loader),
        patch.object(first_placement, "load_profile", lambda model: None),
        patch.object(backend, "Pool", cache(SharedPool)),
    ):
        yield
    gpu.close()
