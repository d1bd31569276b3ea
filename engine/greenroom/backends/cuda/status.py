"""The CUDA driver's results, as the engine's errors."""

from typing import Any

from greenroom.errors import LastingFault
from greenroom.hardware import cuda_probe

OUT_OF_VRAM = (
    "The graphics card ran out of memory. Close other programs that use it, "
    "or choose a smaller --expert-cache, --max-context or --prefill."
)


def checked(result: tuple[Any, ...]) -> Any:
    return cuda_probe.checked(result, _fault)


def _fault(name: str) -> LastingFault:
    return LastingFault(f"CUDA reported {name}. Restart the engine.")
