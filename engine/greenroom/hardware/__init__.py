"""Probes this PC's GPU, CPU and RAM."""

from typing import TYPE_CHECKING

from greenroom.lazy import lazy_exports

# For the app, which imports no module of this package.
__all__ = ["Hardware", "hardware_from_json", "wait_until_freed"]

if TYPE_CHECKING:
    from greenroom.hardware.description import Hardware, hardware_from_json
    from greenroom.hardware.vram_release import wait_until_freed
else:
    __getattr__ = lazy_exports(__all__, "greenroom.hardware.vram_release", "greenroom.hardware.description")
