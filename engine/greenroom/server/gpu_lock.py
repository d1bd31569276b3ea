"""A lock that keeps to one server for each GPU: a second would find the memory taken, and run badly or not at all."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from greenroom.errors import UserError
from greenroom.files import atomic_write
from greenroom.paths import data_home

FORMAT = 1
_PATIENCE_SECONDS = 1.0  # for a server that is just ending, or has yet to write its address


@contextmanager
def lock_gpu() -> Iterator[Callable[[str], None]]:
    """Yields the function that publishes this server's address. The system frees the lock if the process dies."""
    gpu = hashlib.sha256(os.fsencode(os.environ.get("CUDA_VISIBLE_DEVICES", "0"))).hexdigest()[:8]
    address_file = data_home() / "servers" / f"card-{gpu}.json"
    lock = FileLock(address_file.with_suffix(".lock"))
    try:
        address_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_PATIENCE_SECONDS)
    except Timeout:
        raise UserError(
            f"Greenroom is already serving{_holder(address_file)}. Use that server, stop it first, or add --device cpu."
        ) from None
    except OSError:
        pass  # a data folder that cannot be written is no reason not to serve

    def publish(url: str) -> None:
        with suppress(OSError), atomic_write(address_file) as partial:
            partial.write_text(json.dumps({"format": FORMAT, "url": url, "pid": os.getpid()}), encoding="utf-8")

    try:
        yield publish
    finally:
        lock.release()


def _holder(address_file: Path) -> str:
    try:
        first = json.loads(address_file.read_bytes())
        return f" at {first['url']} (process {first['pid']})"
    except (OSError, ValueError, KeyError, TypeError):
        return " on this PC"
