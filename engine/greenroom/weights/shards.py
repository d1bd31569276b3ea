"""Gets published GGUF files into a folder, from this PC where it can and from the hub otherwise."""

import mmap
from dataclasses import replace
from pathlib import Path

from greenroom.errors import UserError
from greenroom.progress import Progress
from greenroom.weights import folders, hub, transfer
from greenroom.weights.catalogue import File, Published
from greenroom.weights.discover import gguf_files, size_of
from greenroom.weights.gguf import type_name
from greenroom.weights.header import MAGIC, MAX_HEADER_BYTES, BadHeader, parse_header
from greenroom.weights.transfer import Remote, part_of
from greenroom.weights.types import TYPES

FIRST_HEADER_BYTES = 1 << 20


def fetch_shards(entry: Published, chosen: Path, progress: Progress) -> None:
    """Into a folder of the entry's name in `chosen`. What an attempt in another folder fetched moves along."""
    folder, earlier = chosen / entry.name, folders.folder_of(entry.name) / entry.name
    with hub.explained(entry.repository, folder):
        for file in entry.files:
            if size_of(folder / file.name) not in (0, file.size):
                raise UserError(f"{folder / file.name} is not the published file. Move or delete it, and try again.")
        _check_room(entry, folder, earlier)
        for file in entry.files:
            if size_of(earlier / file.name) in (0, file.size):
                transfer.take_over(earlier / file.name, folder / file.name, progress)
        folders.remember_folder(entry.name, chosen)
        missing = [file for file in entry.files if not size_of(folder / file.name)]
        missing = [file for file in missing if not _adopt_twin(file, folder / file.name, progress)]

        progress("Contacting the model hub", 0, 0)
        wanted = {folder / file.name: _remote(entry, file) for file in missing}
        _check_types(entry, wanted, progress)
        transfer.fetch_all(wanted, progress, entry.download_bytes - sum(file.size for file in missing))


def _check_room(entry: Published, folder: Path, earlier: Path) -> None:
    """What can be renamed or linked into place takes no room."""
    drive, needed = folder.stat().st_dev, 0
    for file in entry.files:
        places = folder / file.name, earlier / file.name
        at_hand = [path for path in (*places, *map(part_of, places), *_twins(file)) if size_of(path)]
        needed += file.size - max((size_of(path) for path in at_hand if path.stat().st_dev == drive), default=0)
    folders.check_room(folder, needed, entry.title)


def _twins(file: File) -> list[Path]:
    """Files on this PC that may be this one under any name. ISTA's variants, for one, share their second shard."""
    return [path for path, _ in gguf_files() if size_of(path) == file.size] if file.sha256 else []


def _adopt_twin(file: File, target: Path, progress: Progress) -> bool:
    for twin in _twins(file):
        if transfer.sha256_of(twin, lambda stage, done: progress(stage, done, file.size)) == file.sha256:
            part_of(target).unlink(missing_ok=True)
            try:
                target.hardlink_to(twin.resolve())
            except OSError:  # another drive, or a file system without links
                transfer.copy(twin, part_of(target), progress)
                part_of(target).replace(target)
            return True
    return False


def _remote(entry: Published, file: File) -> Remote:
    remote = hub.remote_file(entry.repository, file.path, entry.revision, hub.CONTACT_SECONDS)
    if remote.size != file.size:
        raise UserError(
            f"The hub's {file.name} has {remote.size:,} bytes, not the {file.size:,} of the file that Greenroom knows. "
            f"Update Greenroom, or download it from {entry.repository} yourself and give its path."
        )
    return replace(remote, sha256=file.sha256 or remote.sha256)


def _check_types(entry: Published, wanted: dict[Path, Remote], progress: Progress) -> None:
    """Refuses a model that cannot be run while only its headers are here."""
    progress("Reading the model's header", 0, 0)
    held = {name for target, remote in wanted.items() for name in _types_in(remote, part_of(target))}
    if lacking := sorted(held - TYPES.keys()):
        raise UserError(
            f"{entry.title} holds weights of type {', '.join(lacking)}, which this version cannot run, so it was not "
            "downloaded. Choose another model, or update Greenroom."
        )


def _types_in(remote: Remote, part: Path) -> set[str]:
    """A header does not state its length, so ever more of the file is fetched until it parses."""
    length, most = FIRST_HEADER_BYTES, min(remote.size, MAX_HEADER_BYTES)
    while True:
        transfer.extend(remote, part, min(length, most), lambda stage, done: None)
        with part.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as start:
            try:
                return {type_name(tensor.type_id) for tensor in parse_header(start)[1]}
            except BadHeader as error:
                problem, may_grow = str(error), start[:4] == MAGIC and length < most
        if not may_grow:
            part.unlink()
            raise UserError(f"{remote.url} {problem}. Try again, from another mirror (HF_ENDPOINT) if this recurs.")
        length *= 2
