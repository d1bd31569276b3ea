"""Where the GPU kernels' sources are. Needs neither torch nor NVRTC."""

import hashlib
from pathlib import Path


def source_folder() -> Path:
    """The checkout's kernel sources when running from one, else the wheel's."""
    checkout = Path(__file__).resolve().parents[3] / "native" / "cuda"
    return checkout if (checkout / "common.cuh").is_file() else Path(__file__).parent / "cuda"


def sources_digest() -> str:
    """It changes with any kernel."""
    folder = source_folder()
    files = sorted([*folder.glob("*.cuh"), *folder.with_name("quant").glob("*.h")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:32]
