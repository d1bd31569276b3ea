"""The diagnostic dump of a fault. It holds no prompt and no reply, so that it can go into a bug report."""

import json
import platform
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from uuid import uuid4

from greenroom.errors import EngineFault
from greenroom.files import atomic_write
from greenroom.gc_pause import gc_paused
from greenroom.paths import data_home

FORMAT = 1
KEPT = 10
"""Older dumps are removed."""

_PACKAGES = "greenroom", "numpy", "torch", "cuda-core", "cuda-bindings"

Sections = Mapping[str, Callable[[], object]]
"""Each gives one field of the dump, or fails and costs only that field."""


def with_dump(fault: EngineFault, sections: Sections) -> EngineFault:
    """Writes the dump, and returns the fault with a message that says where it is, or why there is none."""
    try:
        outcome = f"Diagnostics are in {_write(fault, sections)}"
    except Exception as error:
        outcome = f"Diagnostics could not be saved ({error})."
    return type(fault)(f"{fault} {outcome}")


def _write(fault: EngineFault, sections: Sections) -> Path:
    now = datetime.now(UTC)
    dump = {
        "format": FORMAT,
        "time": now.isoformat(),
        "error": str(fault),
        "traceback": "".join(traceback.format_exception(fault)).splitlines(),
        **{name: _attempt(read) for name, read in {"versions": _versions, **sections, "threads": _threads}.items()},
    }
    folder = data_home() / "diagnostics"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"fault-{now:%Y%m%d-%H%M%S-%f}-{uuid4().hex[:4]}.json"
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(dump, indent=1), encoding="utf-8")
    for old in sorted(set(folder.glob("fault-*.json")) - {path}, reverse=True)[KEPT - 1 :]:
        with suppress(OSError):  # Windows does not remove a file that is open
            old.unlink()
    return path


def _attempt(read: Callable[[], object]) -> object:
    """What `read` gives, as plain JSON values."""
    try:
        return json.loads(json.dumps(read(), default=str), parse_constant=str)
    except Exception as error:
        return {"unavailable": f"{type(error).__name__}: {error}"}


def _versions() -> dict[str, str]:
    versions = {"system": platform.platform(), "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _threads() -> list[dict[str, object]]:
    """Python's threads. Those of the CPU thread pool are native, and have no stack here."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    with gc_paused():  # Python 3.11 may collect in this call, under a lock that a thread needs in order to end
        frames = sys._current_frames()
    return [
        {"name": names.get(ident), "stack": "".join(traceback.format_stack(frame)).splitlines()}
        for ident, frame in frames.items()
    ]
