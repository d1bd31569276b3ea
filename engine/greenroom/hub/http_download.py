"""Fetches one file over HTTP, going on from whatever an earlier attempt or run has left.

The hub's own client starts a file anew in every process, and deletes what it has when it fails. Here the ranges come
over several connections but are written in order, so a partial file never has a hole, and its length is all its state.
"""

import os
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path

from greenroom.errors import UserError
from greenroom.files import size_of
from greenroom.hub import checksums
from greenroom.hub.checksums import Report
from greenroom.hub.range_requests import CONNECTIONS, Interrupted, RangeDownload, Remote, Source
from greenroom.progress import Progress

RETRY_SECONDS = 1.0, 2.0, 4.0, 8.0, 15.0, 30.0
"""The waits between attempts that bring nothing."""

RANGE_BYTES = 1 << 19, 8 << 20
"""The least and the most that one request asks for. Two ranges for each connection may wait in memory."""

_RANGE_SECONDS = 4.0  # what a range should take, so that a kill loses little on a slow line too
_READ_BYTES = 8 << 20


def part_of(target: Path) -> Path:
    """Where the start of a file lies until it is whole and checked."""
    return target.with_name(f"{target.name}.part")


def fetched_bytes(target: Path) -> int:
    return size_of(target) or size_of(part_of(target))


def take_over(old: Path, new: Path, progress: Progress) -> None:
    """What has been fetched of `old` becomes the start of `new`, unless that has more."""
    if fetched_bytes(old) <= fetched_bytes(new):
        return
    source = old if size_of(old) else part_of(old)
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(part_of(new))
    except OSError:  # another drive
        copy(source, part_of(new), progress)
        source.unlink()
    checksums.checksum_file(old).unlink(missing_ok=True)


def copy(source: Path, target: Path, progress: Progress) -> None:
    size = size_of(source)
    with source.open("rb") as reader, target.open("wb") as writer:
        while piece := reader.read(_READ_BYTES):
            writer.write(piece)
            progress("Copying", reader.tell(), size)
        writer.flush()
        os.fsync(writer.fileno())


def fetch_all(wanted: Mapping[Path, Remote], progress: Progress, at_hand: int = 0) -> None:
    """Each file appears whole and checked, or not at all. Progress is in bytes, and counts `at_hand` as done."""
    total = at_hand + sum(remote.size for remote in wanted.values())

    def report_beside(others: int) -> Report:
        return lambda stage, done: progress(stage, min(others + done, total), total)

    for target, remote in wanted.items():
        others = at_hand + sum(fetched_bytes(other) for other in wanted if other != target)
        extend(remote, part_of(target), remote.size, report_beside(others))
    for target, remote in wanted.items():
        _put_in_place(remote, target, report_beside(at_hand))
        at_hand += remote.size


def _put_in_place(remote: Remote, target: Path, report: Report) -> None:
    part = part_of(target)
    if size_of(part) != remote.size or (remote.sha256 and checksums.digest_of(part, report) != remote.sha256):
        part.unlink()
        raise UserError(
            f"{target.name} did not arrive intact: its size or SHA-256 is not the published one. It has been deleted. "
            "Download it again, from another mirror (HF_ENDPOINT) if this recurs."
        )
    with part.open("r+b") as file:
        os.fsync(file.fileno())
    if remote.sha256:
        checksums.write_checksum(target, remote.sha256)
    else:
        checksums.checksum_file(target).unlink(missing_ok=True)
    part.replace(target)
    checksums.note_checked(target, remote.sha256)


def extend(remote: Remote, part: Path, length: int, report: Report) -> None:
    """Make `part` hold at least the file's first `length` bytes. Raises Interrupted after the last attempt."""
    part.parent.mkdir(parents=True, exist_ok=True)
    with part.open("ab") as file, closing(fetch(remote, file.tell(), length, report)) as pieces:
        for piece in pieces:
            file.write(piece)
            file.flush()


def fetch(remote: Remote, start: int, stop: int, report: Report) -> Generator[bytes, None, None]:
    """The file's bytes from `start` to `stop`, in order."""
    with closing(Source(remote)) as source:
        yield from _Transfer(source, start, stop, report).pieces()


class _Transfer:
    """This thread fetches the first range, and what the others have left out. Only it retries, and only it fails."""

    def __init__(self, source: Source, start: int, stop: int, report: Report) -> None:
        self._source, self._report = source, report
        self._start = self._at = self._shown = start
        self._stop = stop
        self._ahead: deque[RangeDownload] = deque()
        self._began = time.monotonic()

    def pieces(self) -> Iterator[bytes]:
        while self._at < self._stop:
            if self._ahead and self._ahead[0].start == self._at:
                download = self._ahead.popleft()
                yield from self._counted(download.pieces())
                yield from self._directly(download.stop)
            else:
                yield from self._directly(self._ahead[0].start if self._ahead else self._end_of_range(self._at))
            self._request_ahead()

    def _request_ahead(self) -> None:
        start = self._ahead[-1].stop if self._ahead else self._at
        while (url := self._source.location) and start < self._stop and len(self._ahead) < 2 * CONNECTIONS:
            self._ahead.append(RangeDownload(self._source, url, start, start := self._end_of_range(start)))

    def _end_of_range(self, start: int) -> int:
        speed = (self._at - self._start) / max(time.monotonic() - self._began, 0.1)
        least, most = RANGE_BYTES
        return min(start + min(max(int(speed * _RANGE_SECONDS / CONNECTIONS), least), most), self._stop)

    def _directly(self, stop: int) -> Iterator[bytes]:
        """By the file's own address, since that of a redirect expires."""
        source, failures = self._source, 0
        while (start := self._at) < stop:
            self._tell("Downloading")
            try:
                with closing(source.pieces(source.remote.url, start, stop, self._stop)) as pieces:
                    yield from self._counted(pieces)
            except Interrupted:
                failures = 0 if self._at > start else failures
                if failures == len(RETRY_SECONDS):
                    raise
                self._tell("Waiting for the connection")
                time.sleep(RETRY_SECONDS[failures])
                failures += 1

    def _counted(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            yield piece
            self._at += len(piece)
            while self._ahead and self._ahead[0].start < self._at:  # the server has sent more than the range
                self._ahead.popleft()
            self._tell("Downloading")

    def _tell(self, stage: str) -> None:
        self._shown = max(self._shown, self._at + sum(download.received for download in self._ahead))
        self._report(stage, self._shown)
