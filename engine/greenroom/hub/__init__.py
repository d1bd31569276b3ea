"""Gets model files onto this PC: the catalogue, downloads, discovery and conversion."""

from typing import TYPE_CHECKING

from greenroom.lazy import lazy_exports

# For the app, which imports no module of this package.
__all__ = [
    "DEMO",
    "ENTRIES",
    "SPARE_BYTES",
    "STARTER",
    "Entry",
    "GgufFile",
    "Published",
    "check_chat_folder",
    "copies_of",
    "find_local_models",
    "hub_cache",
    "is_ready",
    "load_with_mtp",
    "published_mtp_file",
    "ready_path",
]

if TYPE_CHECKING:
    from greenroom.hub.catalogue import DEMO, ENTRIES, STARTER, Entry, Published
    from greenroom.hub.discover import find_local_models
    from greenroom.hub.folders import SPARE_BYTES, hub_cache
    from greenroom.hub.mtp_files import copies_of, load_with_mtp, published_mtp_file
    from greenroom.hub.resolve import is_ready, ready_path
    from greenroom.hub.safetensors_folder import check_chat_folder
    from greenroom.weights.gguf import GgufFile
else:
    __getattr__ = lazy_exports(
        __all__,
        "greenroom.hub.catalogue",
        "greenroom.hub.folders",
        "greenroom.hub.safetensors_folder",
        "greenroom.weights.gguf",
        "greenroom.hub.discover",
        "greenroom.hub.mtp_files",
        "greenroom.hub.resolve",
    )
