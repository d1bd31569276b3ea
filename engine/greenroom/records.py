"""Small JSON files in the data folder, in which the engine remembers things from one run to the next."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from filelock import FileLock

from greenroom.errors import UserError
from greenroom.files import atomic_write
from greenroom.paths import data_home

FORMAT = 1
MAX_BYTES = 1 << 20


def read_record(name: str) -> dict[str, Any]:
    """Empty if the file is missing, damaged or of another format."""
    return _load(name) or {}


def update_record(name: str, changes: Mapping[str, object]) -> None:
    """A file that cannot be understood is kept, with `.unreadable` and a number after its name."""
    path = data_home() / f"{name}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock")):
            if (values := _load(name)) is None and path.exists():
                path.rename(path.with_name(f"{path.name}.unreadable-{uuid.uuid4().hex[:8]}"))
            with atomic_write(path) as partial:
                partial.write_text(json.dumps({"format": FORMAT, "values": {**(values or {}), **changes}}), "utf-8")
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Set GREENROOM_HOME to another folder.") from None


def _load(name: str) -> dict[str, Any] | None:
    try:
        with (data_home() / f"{name}.json").open("rb") as file:
            document = json.loads(file.read(MAX_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    match document:
        case {"format": version, "values": dict(values)} if version == FORMAT:
            return values
    return None
