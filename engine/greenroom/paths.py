"""Where Greenroom keeps a user's data."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path


def data_home() -> Path:
    """`GREENROOM_HOME`, or the platform's folder for application data. It may not exist yet."""
    if chosen := os.environ.get("GREENROOM_HOME"):
        return Path(chosen).expanduser()
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local") / "Greenroom"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "greenroom"


def default_models_folder() -> Path:
    return data_home() / "models"


def kernels_folder() -> Path:
    """Where compiled kernels are kept."""
    return data_home() / "kernels"


def free_bytes(folder: Path) -> int | None:
    """On the drive that holds the folder, or would hold it."""
    for place in (folder, *folder.absolute().parents):
        with suppress(OSError):
            return shutil.disk_usage(place).free
    return None
