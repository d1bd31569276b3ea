"""The folders of the disk cache: one for each of the app's chats, and one that all other clients share.

Only the app makes a chat's folder, and an engine writes for a chat only into that folder. So no other client's prompt
gets there, and no engine can bring back what was deleted, whether it knows of the deletion or not.
"""

import hashlib
import os
import secrets
import shutil
import time
from pathlib import Path

from greenroom.files import size_of
from greenroom.paths import data_home

_SHARED, _CHAT, _DELETED = "shared", "chat-", "deleted-"
_PATIENCE_SECONDS = 5.0  # Windows neither moves nor deletes a file that an engine is reading or writing


def cache_root() -> Path:
    return data_home() / "prompt-cache"


def shared_folder(root: Path) -> Path:
    return root / _SHARED


def chat_folder(root: Path, chat: str) -> Path:
    return root / (_CHAT + hashlib.sha256(chat.encode(errors="surrogatepass")).hexdigest()[:32])


def make_folder(folder: Path) -> None:
    """Only its owner can open it."""
    folder.parent.parent.mkdir(parents=True, exist_ok=True)
    for each in folder.parent, folder:
        each.mkdir(0o700, exist_ok=True)


def cache_folders(root: Path) -> list[Path]:
    return [*root.glob(_SHARED), *root.glob(f"{_CHAT}*")]


def used_bytes(root: Path) -> int:
    return sum(size_of(Path(folder, name)) for folder, _, names in os.walk(root) for name in names)


def delete_folders(root: Path, folders: list[Path]) -> None:
    """Each is moved away first, which ends an engine's writing to it in one step."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            for folder in filter(Path.exists, folders):
                _move_away(folder)
            finish_deletions(root)
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def finish_deletions(root: Path) -> None:
    """Also those of a process that was killed."""
    for folder in root.glob(f"{_DELETED}*"):
        shutil.rmtree(folder)


def _move_away(folder: Path) -> None:
    try:
        folder.rename(folder.with_name(_DELETED + secrets.token_hex(8)))
    except OSError:  # a full disk may have no room for the new name
        shutil.rmtree(folder)
