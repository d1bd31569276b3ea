"""Where each expert is at the start."""

import numpy as np

from greenroom.experts.host_loader import HostLoader
from greenroom.experts.layout import experts_of_size, first_in_ram, layers_by_size
from greenroom.experts.policy import DecayedLfu
from greenroom.experts.profile import load_profile
from greenroom.models.blocks import Model
from greenroom.native.disk import DiskReader
from greenroom.settings import Settings


class FirstPlacement:
    """Ranks the experts by the saved profile, and starts to load the host copies. A tier then takes it over."""

    def __init__(self, model: Model, settings: Settings, lent_bytes: int = 0, later_bytes: int = 0) -> None:
        """`lent_bytes` is the most that a long prompt will take from the cache. `later_bytes` is as `HostLoader`'s."""
        self.usage = DecayedLfu(len(model.layers), model.experts_per_layer, settings.adapt_decay, load_profile(model))
        by_size = {size: np.flatnonzero(experts_of_size(model, size)) for size in layers_by_size(model)}
        self.ranked = {size: experts[self.usage.hottest(experts, len(experts))] for size, experts in by_size.items()}
        """The experts of each size, the most wanted first."""
        in_ram = np.zeros(model.expert_count, np.bool_)
        for size, ranks in first_in_ram(model, settings, lent_bytes).items():
            in_ram[self.ranked[size][ranks]] = True
        matrices = (matrix for layer in model.layers for matrix in layer.moe.experts.matrices)
        disk = DiskReader(matrices, settings.disk_limit) if settings.ram_mode == "disk" else None
        self.loader = HostLoader(model, in_ram, settings.lock_limit, disk, later_bytes)
