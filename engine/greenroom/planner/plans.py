"""What the planner returns."""

from dataclasses import asdict, dataclass
from typing import Any

from greenroom.settings import Settings


@dataclass(frozen=True)
class GpuPlan:
    """One GPU's share of a plan. One that is left out has no layers."""

    index: int  # CUDA's
    name: str
    reason: str
    vram_parts: dict[str, int]
    first_layer: int = 0
    layers: int = 0
    expert_count: int = 0  # of those layers
    expert_cache: int = 0


@dataclass(frozen=True)
class Plan:
    """One that does not fit still has settings, the nearest to fitting, but no engine may start with them."""

    settings: Settings
    reasons: dict[str, str]  # one line for each setting
    vram_parts: dict[str, int]  # bytes by purpose, over all GPUs
    ram_parts: dict[str, int]
    disk_bytes: int  # weights in use that have no room in RAM, and are read from the file again and again
    expected_decode_tok_s: float  # with speculative decoding, if the MTP layer is used; 0 if it does not fit
    expected_prompt_tok_s: float  # over PROMPT_TOKENS, or the context if that is shorter
    problem: str | None  # why it does not fit, by how much, and what to do
    dense: bool = False  # the model has no experts, and `expert_cache` counts the layers' feed-forward blocks
    gpus: tuple[GpuPlan, ...] = ()  # in the layers' order, and then the usable ones that are left out
    disk_warning: str | None = None  # that the drive is what makes it slow, and what a faster one would give
    notices: tuple[str, ...] = ()  # what a GPU's self-check has changed
    failed_gpus: tuple[int, ...] = ()  # those that the self-check has ruled out, by CUDA index
    gpu_warnings: tuple[str, ...] = ()  # the notices, and every other reason why a GPU is unusable or none is used

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def vram_bytes(self) -> int:
        return sum(self.vram_parts.values())

    @property
    def ram_bytes(self) -> int:
        return sum(self.ram_parts.values())

    def to_json(self) -> dict[str, Any]:
        return {"fits": self.fits, "vram_bytes": self.vram_bytes, "ram_bytes": self.ram_bytes, **asdict(self)}
