"""The disk cache's files. None of them changes once it is written.

`NUMBER.state` is a KV page or a checkpoint, as `SequenceMemory` gives it. `KEY-NUMBER.index` describes a conversation:
a header (magic, format version), a CRC-32 of the file's name and of the rest, and little-endian int64s. These are the
prompt's length, the numbers of tokens and of checkpoints, each token's hash, each page's file number and CRC-32, and
each checkpoint's first and last position, file number and CRC-32.
"""

import os
import secrets
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from greenroom.files import atomic_write
from greenroom.kvcache.device_state import Bytes, pages_for
from greenroom.kvcache.segments import Hashes

VERSION = 1
INDEX_SUFFIX = ".index"

_MAGIC = b"GRPROMPT"
_HEADER = struct.Struct("<8sII")
_NUMBER = np.dtype("<i8")
_MAX_INDEX_BYTES = 1 << 28  # twice that of the longest context
_BLOCK_BYTES = 4 << 20


class DamagedFile(OSError):
    """It does not hold what was written to it."""


class StateFile(NamedTuple):
    number: int
    crc: int

    @property
    def name(self) -> str:
        return f"{self.number:016x}.state"


class StoredCheckpoint(NamedTuple):
    first: int
    last: int
    file: StateFile


@dataclass(frozen=True, eq=False)
class Index:
    path: Path
    hashes: Hashes
    prompt_length: int
    pages: list[StateFile]
    checkpoints: list[StoredCheckpoint]  # in order of position

    @cached_property
    def paths(self) -> list[Path]:
        """Its own, and those of its state."""
        files = *self.pages, *(point.file for point in self.checkpoints)
        return [self.path, *(self.path.with_name(file.name) for file in files)]


def new_index_path(folder: Path, key: str) -> Path:
    return folder / f"{key}-{secrets.token_hex(8)}{INDEX_SUFFIX}"


def index_bytes(tokens: int, checkpoints: int) -> int:
    return _HEADER.size + _NUMBER.itemsize * (3 + tokens + 2 * pages_for(tokens) + 4 * checkpoints)


def write_index(index: Index) -> None:
    counts = [index.prompt_length, len(index.hashes), len(index.checkpoints)]
    files = chain(*index.pages, *((first, last, *file) for first, last, file in index.checkpoints))
    body = np.concatenate([counts, index.hashes, list(files)], dtype=_NUMBER).tobytes()
    with atomic_write(index.path, private=True) as partial:
        partial.write_bytes(_header(index.path, body) + body)


def read_index(path: Path) -> Index:
    with path.open("rb") as file:
        header, body = file.read(_HEADER.size), file.read(min(os.fstat(file.fileno()).st_size, _MAX_INDEX_BYTES))
    if header != _header(path, body):
        raise DamagedFile(path)
    numbers = np.frombuffer(body, _NUMBER)
    prompt_length, tokens, checkpoints = numbers[:3].tolist()
    hashes, pages, points = np.split(numbers[3:], [tokens, tokens + 2 * pages_for(tokens)])
    return Index(
        path,
        hashes,
        prompt_length,
        [StateFile(*row) for row in pages.reshape(-1, 2).tolist()],
        [
            StoredCheckpoint(first, last, StateFile(*file))
            for first, last, *file in points.reshape(checkpoints, 4).tolist()
        ],
    )


def write_state(folder: Path, data: Bytes, before_block: Callable[[], None]) -> StateFile:
    """It is not synced: the checksum catches what a power cut leaves."""
    number, crc = secrets.randbits(63), 0
    with open(folder / StateFile(number, crc).name, "xb", opener=_open_privately) as file:
        for start in range(0, len(data), _BLOCK_BYTES):
            before_block()
            block = data[start : start + _BLOCK_BYTES].data
            file.write(block)
            crc = zlib.crc32(block, crc)
    return StateFile(number, crc)


def read_state(folder: Path, state: StateFile, size: int) -> Bytes:
    data = np.empty(size, np.uint8)
    with (folder / state.name).open("rb") as file:
        if file.readinto(data.data) != size or zlib.crc32(data.data) != state.crc:
            raise DamagedFile(folder / state.name)
    return data


def _header(path: Path, body: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(body, zlib.crc32(os.fsencode(path.name))))


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
