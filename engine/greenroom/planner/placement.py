"""Where settings put a model's experts: on which device, and how many bytes in RAM and on disk."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from greenroom.experts.layout import cache_bytes, host_copy_bytes, read_buffer_bytes
from greenroom.hardware.description import Disk, Gpu, Hardware
from greenroom.models.blocks import Model
from greenroom.planner.cuda_memory import at_full_context, lent_bytes
from greenroom.planner.kv_cache import WHOLE_TOKENS
from greenroom.planner.memory import GIB, expert_bytes, vram_budget
from greenroom.planner.stages import split_stages
from greenroom.settings import Settings

UNTIMED_DISK = Disk(2.0, 120)
"""For a PC that is described without one: a modest NVMe."""
PACED_LATENCY_US = 100  # of `--disk-limit`
DOUBLY_HELD_SHARE = 0.025
"""Of a GPU's experts, in RAM mode disk: the victims-to-be, which are in RAM too, and the slots that are kept empty."""
PINNING_SLOPE = 4
"""Every miss can be fetched once all of a RAM cache, or of `resident` mode's host copies, can be pinned. The cost model
leaves that by a slope, since at a step a little more RAM could be predicted to be slower."""


class Part(NamedTuple):
    """One GPU's layers, or the whole model on the CPU."""

    hardware: Hardware  # with that GPU alone
    model: Model
    settings: Settings  # whose `device` is "cuda" or "cpu"

    @property
    def gpu(self) -> Gpu:
        return self.hardware.gpus[0]

    @property
    def pcie_gb_s(self) -> float:
        """From pinned RAM. On the CPU, only `--link-limit` slows a copy."""
        return min(self.gpu.pcie_gb_s if self.settings.device == "cuda" else inf, self.settings.link_limit or inf)

    @property
    def uncached_bytes(self) -> int:
        return expert_bytes(self.model) - cache_bytes(self.model, self.settings.expert_cache)

    @property
    def resident_bytes(self) -> int:
        """The host copies that `resident` mode would take."""
        resident = replace(self.settings, ram_mode="resident")
        return host_copy_bytes(self.model, resident, lent_bytes(self.model, resident))


@dataclass(frozen=True)
class Placement:
    hardware: Hardware
    model: Model
    settings: Settings  # for what the parts share, such as `ram_cache` and `lock_limit`
    parts: list[Part]

    @property
    def disk(self) -> Disk:
        disk = self.hardware.disk or UNTIMED_DISK
        if limit := self.settings.disk_limit:
            return Disk(min(disk.read_gb_s, limit), max(disk.latency_us, PACED_LATENCY_US), disk.kind)
        return disk

    def in_mode(self, *modes: str) -> list[Part]:
        return [part for part in self.parts if part.settings.ram_mode in modes]

    @property
    def ram_cache_bytes(self) -> int:
        return int((self.settings.ram_cache or 0) * GIB)

    @property
    def host_copy_bytes(self) -> int:
        pinned = sum(expert_bytes(part.model) for part in self.in_mode("pinned"))
        return pinned + sum(part.resident_bytes for part in self.in_mode("resident")) + self.ram_cache_bytes

    @property
    def mapped_bytes(self) -> int:
        """The experts that are read through the page cache."""
        return sum(part.uncached_bytes for part in self.in_mode("mmap"))

    @property
    def overhead_bytes(self) -> int:
        """The part of the RAM cache that spares no read."""
        share, models = DOUBLY_HELD_SHARE * bool(self.settings.gpus), [part.model for part in self.in_mode("disk")]
        return sum(read_buffer_bytes(model) + int(share * expert_bytes(model)) for model in models)

    @property
    def unheld_bytes(self) -> int:
        """The experts that are neither in the expert cache nor in the RAM cache."""
        held = max(0, self.ram_cache_bytes - self.overhead_bytes)
        return max(0, sum(part.uncached_bytes for part in self.in_mode("disk")) - held)

    @property
    def fetchable_share(self) -> float:
        """Of the misses that RAM holds. It must not depend on the RAM mode, the chunk or the span, which come later.

        Which experts are pinned does not follow the routing, so the cached ones' host copies take their part.
        """
        parts = self.in_mode("pinned", "resident", "disk")
        uncached, experts = sum(part.uncached_bytes for part in parts), sum(expert_bytes(part.model) for part in parts)
        needed = min(uncached, self.ram_cache_bytes or inf)
        lent = sum(2 * expert_bytes(part.model) // len(part.model.layers) for part in parts)  # about, to a prefill
        fewest = min(uncached + lent, self.ram_cache_bytes or inf)
        nearly_whole = 1 - PINNING_SLOPE * (1 - self.pinned_share(fewest))
        return max(nearly_whole, self.pinned_share(needed * experts / max(uncached, 1)))

    def at_full_context(self) -> "Placement":
        """With the slots that such a conversation leaves."""
        parts = [part._replace(settings=at_full_context(part.model, part.settings)) for part in self.parts]
        return replace(self, parts=parts)

    def while_decoding(self) -> "Placement":
        """Whoever asks for a very long context will fill it, and only then does offloading its KV cache pay."""
        return self.at_full_context() if self.settings.max_context > WHOLE_TOKENS else self

    def paged_bytes(self, disk_bytes: int) -> int:
        """Those of a plan's `disk_bytes` that are read through page faults."""
        return max(0, disk_bytes - self.unheld_bytes) if self.mapped_bytes or not self.in_mode("disk") else 0

    def pinned_share(self, of_bytes: float) -> float:
        lock_limit = self.settings.lock_limit
        return 1 if lock_limit is None else min(1, lock_limit * GIB / max(of_bytes, 1))


def placement_of(hardware: Hardware, model: Model, settings: Settings) -> Placement:
    stages = split_stages(model, settings)
    parts = [Part(with_one_gpu(hardware, each.gpu, settings.gpus.count(each.gpu)), *each[1:]) for each in stages]
    return Placement(hardware, model, settings, parts or [Part(hardware, model, settings)])


def with_one_gpu(hardware: Hardware, index: int, stages: int = 1) -> Hardware:
    """As one of so many `stages` on that GPU sees the PC."""
    gpu = hardware.gpus[index]
    others = vram_budget(gpu, None) * (stages - 1) // stages
    return replace(hardware, gpus=(replace(gpu, vram_free_bytes=gpu.vram_free_bytes - others),))
