"""Atomic file writes, and the size of a file that may be missing."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EACCES
from pathlib import Path


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields an empty temporary file to fill. If the block succeeds, that is synced to disk and renamed to `path`.

    A symbolic link is followed, and a read-only file is refused. An existing file keeps its permissions, unless it is
    `private`: then only its owner can read it. Of two writers at once, the one that started first may get an OSError.
    """
    path = Path(os.path.realpath(path))
    if (exists := path.exists()) and not (path.is_file() and os.access(path, os.W_OK)):
        raise PermissionError(EACCES, os.strerror(EACCES), str(path))
    clear_partials(path)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    partial.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        if exists and not private:
            with suppress(OSError):  # FAT and some network drives have no permissions
                shutil.copymode(path, partial)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def clear_partials(path: Path) -> None:
    """Removes the temporary files that killed writers of `path` left behind."""
    for leftover in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            leftover.unlink()


def size_of(path: Path) -> int:
    """0 for a file that is not there."""
    try:
        return path.stat().st_size
    except OSError:
        return 0
