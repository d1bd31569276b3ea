"""Where this user's running servers are, for the commands that talk to them."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from greenroom.files import atomic_write
from greenroom.paths import data_home
from greenroom.server.listener import Listener

FORMAT = 1


@dataclass(frozen=True)
class Registered:
    url: str
    key: str  # the listener's `local_key`, so that the user's own key is never stored
    switches: bool  # it loads the model that a request names


@contextmanager
def registered(listener: Listener, switches: bool) -> Iterator[None]:
    """The record counts only while its lock is held, which the system frees if the process dies."""
    path = data_home() / "servers" / f"server-{secrets.token_hex(4)}.json"
    url = listener.url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//:", "//127.0.0.1:").replace("[::]", "[::1]")
    lock = FileLock(path.with_suffix(".lock"))
    with suppress(OSError):  # a data folder that cannot be written is no reason not to serve
        running_servers()  # clears what killed ones left
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        with atomic_write(path, private=True) as partial:
            record = {"format": FORMAT, **asdict(Registered(url, listener.local_key, switches))}
            partial.write_text(json.dumps(record), encoding="utf-8")
    try:
        yield
    finally:
        lock.release()
        _remove(path)


def running_servers() -> list[Registered]:
    servers = []
    for path in sorted((data_home() / "servers").glob("server-*.json")):
        with suppress(OSError, ValueError, RecursionError):
            if not _is_held(path):
                _remove(path)
                continue
            match json.loads(path.read_bytes()):
                case {"format": version, "url": str(url), "key": str(key), "switches": bool(switches)}:
                    servers += [Registered(url, key, switches)] * (version == FORMAT)
    return servers


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path.with_suffix(".lock"), timeout=0.05):  # another command may be looking too
            return False
    except TimeoutError:
        return True


def _remove(path: Path) -> None:
    for file in path, path.with_suffix(".lock"):
        with suppress(OSError):
            file.unlink()
