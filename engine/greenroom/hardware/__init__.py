"""Probes this PC's GPU, CPU and RAM."""

from typing import TYPE_CHECKING

from greenroom.lazy import lazy_exports

# For the app, which imports no module of this package.
__all__ = ["Hardware", "hardware_from_json"]

if TYPE_CHECKING:
    from greenroom.hardware.description import Hardware, hardware_from_json
else:
    __getattr__ = lazy_exports(__all__, "greenroom.hardware.description")
