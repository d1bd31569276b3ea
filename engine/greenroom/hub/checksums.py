"""Verifies a file against its SHA-256 wherever that is known. It is read once, and again only after it has changed."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from greenroom.errors import UserError
from greenroom.files import atomic_write, size_of
from greenroom.hub import catalogue, folders
from greenroom.progress import Progress
from greenroom.records import read_record, update_record

SUFFIX = ".sha256"

Report = Callable[[str, int], None]
"""Called with the stage, and the bytes of this file that it has got through."""

_RECORD = "checked-files"
_DIGESTS = "file-digests"  # of files that had no SHA-256 to be checked against
_READ_BYTES = 8 << 20
_SHA256 = "([0-9a-f]{64})"


def digest_of(path: Path, report: Report, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm)
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            digest.update(piece)
            report("Checking", file.tell())
    return digest.hexdigest()


def checksum_file(path: Path) -> Path:
    """In the format of `sha256sum`. It lies beside the file, so that a copy of the folder can be checked too."""
    return path.with_name(path.name + SUFFIX)


def write_checksum(path: Path, sha256: str) -> None:
    with atomic_write(checksum_file(path)) as partial:
        partial.write_text(f"{sha256}  {path.name}\n", encoding="utf-8")


def record_checksum(path: Path) -> None:
    """Of a file that was made here, and has just been written."""
    with suppress(OSError):
        write_checksum(path, sha256 := digest_of(path, lambda stage, done: None))
        note_checked(path, sha256)


def is_copy_of(path: Path, file: catalogue.File) -> bool:
    """By its size. Where the catalogue follows the hub, a download may have another, and has its checksum instead."""
    size = size_of(path)
    return size == file.size or bool(size and not file.sha256 and size_of(checksum_file(path)))


def known_sha256(path: Path) -> str | None:
    return next(_stated(path), None)


def verify(path: Path, progress: Progress, sha256: str | None = None) -> None:
    """Refuses a file that does not have this SHA-256, or else the one that is known for it."""
    if not (sha256 := sha256 or known_sha256(path)):
        return
    try:
        stamp, size = _stamp(path), size_of(path)
        if _noted(path) == [*stamp, sha256]:
            return
        found = digest_of(path, lambda stage, done: progress(stage, done, size))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the file and its drive.") from None
    if found != sha256:
        raise UserError(
            f"{path} is damaged or not complete: its SHA-256 is not the expected one, {sha256}. Let its download "
            "finish, or delete it and get it again. If it is meant to differ, copy it to another name and give that."
        )
    _note(path, [*stamp, sha256])


def content_digest(path: Path, stamp: tuple[int, int], progress: Progress) -> str:
    """The SHA-256 of the file that had this size and time when it was opened. OSError if it has been replaced since."""
    match _noted(path):
        case [size, time, str(sha256)] if (size, time) == stamp:
            return sha256
    status, name = path.stat(), str(path.resolve())
    identity = [*stamp, status.st_ino, status.st_ctime_ns]  # these also show a change that has kept the time
    match read_record(_DIGESTS).get(name):
        case [*noted, str(sha256)] if noted == identity:
            return sha256
    found = _stamp(path) == list(stamp) and digest_of(path, lambda stage, done: progress(stage, done, stamp[0]))
    if not found or _stamp(path) != list(stamp):
        raise OSError(f"{path} has changed since it was loaded")
    with suppress(UserError):
        update_record(_DIGESTS, {name: [*identity, found]})
    return found


def note_checked(path: Path, sha256: str | None) -> None:
    """That the file has this SHA-256 as it is now. None: that the hub was asked, and did not tell one."""
    _note(path, [*_stamp(path), sha256])


def is_noted(path: Path) -> bool:
    noted = _noted(path)
    return isinstance(noted, list) and noted[:2] == _stamp(path)


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _noted(path: Path) -> object:
    return read_record(_RECORD).get(str(path.resolve()))


def _note(path: Path, value: list[object]) -> None:
    with suppress(UserError):  # it only saves time
        update_record(_RECORD, {str(path.resolve()): value})


def _stated(path: Path) -> Iterator[str]:
    if blob := re.fullmatch(f"(?:sha256-)?{_SHA256}", path.resolve().name):  # Hugging Face's cache, and Ollama's
        yield blob[1]
    yield from _found_in(checksum_file(path), rf"{_SHA256}(?:\s+\*?{re.escape(path.name)})?\s*$")
    for folder in path.absolute().parents[:3]:  # `hf download --local-dir` notes the commit, then the hash
        notes = folder / ".cache" / "huggingface" / "download" / f"{path.absolute().relative_to(folder)}.metadata"
        yield from _found_in(notes, rf"\w+\s+{_SHA256}\s")
    for entry in catalogue.ENTRIES:
        # Every safetensors model's weights have the same name, and those of a fine-tune the same size.
        if not entry.converted_bytes or folders.cache_name(entry.repository) in path.parts:
            same = (file for file in entry.files if file.name == path.name and file.size == size_of(path))
            yield from (file.sha256 for file in same if file.sha256)


def _found_in(path: Path, pattern: str) -> list[str]:
    with suppress(OSError), path.open("rb") as file:
        if found := re.match(pattern, file.read(1024).decode(errors="replace")):
            return [found[1]]
    return []
