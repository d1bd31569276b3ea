"""The disk cache as a whole, which all engines share: its indexes, its size, and what is evicted.

A reader takes no lock, and treats a file that has gone as damaged. A writer holds the lock, writes an index after the
files that it names, and deletes whatever no index names. So a kill leaves only files that the next writer clears away.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from greenroom.cache_folders import cache_folders, finish_deletions
from greenroom.files import size_of
from greenroom.kvcache.disk_format import INDEX_SUFFIX, DamagedFile, Index, read_index
from greenroom.paths import free_bytes

MAX_CONVERSATIONS = 256
SPARE_BYTES = 1 << 30
"""Of the drive, which the cache leaves free."""

_LOCK_POLL_SECONDS = 0.05


class NoRoom(OSError):
    """Evicting everything else would not be enough."""


class DiskStore:
    def __init__(self, root: Path, limit: int) -> None:
        self.root, self._limit = root, limit
        self._read: dict[Path, dict[Path, Index]] = {}  # by folder

    def indexes(self, folder: Path) -> list[Index]:
        """Of every model and build. Those that are damaged, or of another format, are deleted."""
        earlier, found = self._read.get(folder, {}), {}
        with suppress(OSError):
            for path in folder.glob(f"*{INDEX_SUFFIX}"):
                try:
                    found[path] = earlier.get(path) or read_index(path)
                except DamagedFile:
                    delete(path)
                except OSError:
                    continue
        self._read[folder] = found
        return list(found.values())

    @contextmanager
    def writing(self, while_waiting: Callable[[], None]) -> Iterator[None]:
        lock = FileLock(self.root / "lock", mode=0o600)
        while not lock.is_locked:
            while_waiting()
            with suppress(Timeout):
                lock.acquire(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()

    # The rest is for the writer.

    def make_room(self, new_bytes: int, reused: Collection[Path]) -> None:
        """For one more conversation. Those that were written longest ago are evicted first."""
        indexes, sizes = self.sweep(reused)
        used, free = sum(sizes.values()), free_bytes(self.root)
        needed = new_bytes + sum(sizes.get(path, 0) for path in reused)
        if needed > self._limit:
            raise NoRoom(f"it takes {needed / 2**20:,.1f} MiB, which is more than --disk-cache-size")
        room = self._limit if free is None else min(self._limit, used + free - SPARE_BYTES)
        if needed > room:
            raise NoRoom(f"the drive of {self.root} is nearly full")
        users = Counter([*reused, *(path for index in indexes for path in index.paths)])
        for count, index in zip(range(len(indexes), 0, -1), sorted(indexes, key=_written_at), strict=True):
            if used + new_bytes <= room and count < MAX_CONVERSATIONS:
                break
            for path in index.paths:
                users[path] -= 1
                if not users[path] and delete(path):
                    used -= sizes.get(path, 0)
        if used + new_bytes > room:
            raise NoRoom(f"older files in {self.root} could not be deleted")

    def sweep(self, kept: Collection[Path] = ()) -> tuple[list[Index], dict[Path, int]]:
        """Deletes the files that no index names. Returns all indexes, and the size of each file that is left."""
        with suppress(OSError):  # the app may be at it too
            finish_deletions(self.root)
        folders = cache_folders(self.root)
        self._read = {folder: self._read.get(folder, {}) for folder in folders}
        indexes = [index for folder in folders for index in self.indexes(folder)]
        named, sizes = {*kept, *(path for index in indexes for path in index.paths)}, {}
        for folder in folders:
            with suppress(OSError):  # it has just been deleted
                for path in list(folder.iterdir()):
                    if path in named or not delete(path):
                        sizes[path] = size_of(path)
        return indexes, sizes


def delete(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _written_at(index: Index) -> int:
    try:
        return index.path.stat().st_mtime_ns
    except OSError:
        return 0
