"""The chats on disk, in SQLite. Every call blocks: `ChatStore` makes them from a thread of its own."""

import glob
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from greenroom.files import atomic_write
from greenroom_app.state.chat.conversation import Attachment, Conversation
from greenroom_app.state.chat.recovery import recover_chats
from greenroom_app.state.chat.schema import (
    DRAFT_COLUMN,
    TABLES,
    Row,
    chat_from,
    chat_row,
    exchange_from,
    exchange_row,
    fold,
)
from greenroom_app.state.chat.sqlite_pages import records

FILE_NAME = "chats.sqlite3"
DAMAGED = ".damaged-"  # in the name of a file that was set aside
VERSION = 2  # SQLite's user_version
LOCK_WAIT_S = 2
DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
# A wiped page at the end of a long row leaves the file's structure sound. No row ends in a zero otherwise.
WIPED_ENDS = " UNION ALL ".join(
    f"SELECT 1 FROM {table} WHERE substr(CAST({last} AS BLOB), -1) = x'00'"
    for table, last in (("exchanges", "folded"), ("attachments", "text"))
)


@dataclass(frozen=True)
class ChatEntry:
    """A chat in the list."""

    id: str
    title: str
    updated: float


class Database:
    """Raises sqlite3.Error and OSError. No connection outlives a call, so a call after a failure starts afresh."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self.remarks: list[str] = []  # for the user: what was done about a file that could not be used
        self._checked = False

    def entries(self, query: str = "") -> list[ChatEntry]:
        """The chats that hold every word of `query`, newest first."""
        words = fold(query).split()[:32]
        holds = " AND (instr(folded, ?) OR EXISTS (SELECT 1 FROM exchanges e WHERE chat = c.id AND instr(e.folded, ?)))"
        select = f"SELECT id, title, updated FROM chats c WHERE 1{holds * len(words)} ORDER BY updated DESC"
        with self._transaction() as db:
            return [ChatEntry(*row) for row in db.execute(select, [word for word in words for _ in range(2)])]

    def load(self, chat_id: str) -> Conversation | None:
        with self._transaction() as db:
            chat = db.execute("SELECT * FROM chats WHERE id = ?", (chat_id,)).fetchone()
            if chat is None:
                return None
            exchanges = {}
            for row in db.execute("SELECT * FROM exchanges WHERE chat = ? ORDER BY rowid", (chat_id,)).fetchall():
                files = db.execute("SELECT name, text FROM attachments WHERE exchange = ? ORDER BY position", row[:1])
                exchanges[row["id"]] = exchange_from(dict(row), [Attachment(*file) for file in files])
        return chat_from(dict(chat), exchanges)

    def save(self, chat: Conversation) -> None:
        """Write the chat and the exchanges that it holds. Its other exchanges on disk stay."""
        with self._transaction() as db:
            _save(db, chat)

    def delete(self, chat_id: str) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM chats WHERE id = ?", (chat_id,))

    def damaged_files(self) -> list[Path]:
        """The files that were set aside, with their journals. `delete` leaves them, and the chat's text in them."""
        path = Path(os.path.realpath(self.path))
        return sorted(path.parent.glob(f"{glob.escape(path.stem)}{DAMAGED}*"))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if not (self._checked and self.path.exists()):
            self._prepare()
        try:
            with _connect(self.path) as db, db:
                db.execute("PRAGMA foreign_keys = ON")
                db.execute("PRAGMA secure_delete = ON")  # deleted text does not linger in the file
                yield db
        except sqlite3.Error:
            self._checked = False
            raise

    def _prepare(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        version = self._version()
        if version is not None and version > VERSION:
            newer, self.path = self.path, self.path.with_stem(f"{self.path.stem}-v{VERSION}")
            self.remarks.append(
                f"{newer} is from a newer Greenroom, and was left as it is. Update Greenroom to see its chats. "
                f"Until then, chats are kept in {self.path.name}."
            )
            return self._prepare()
        if not self.path.exists():
            with atomic_write(self.path, private=True) as fresh:
                self._create(fresh, [])
        elif version is None:
            found = recover_chats(records(self.path.read_bytes()))
            self.path = self.path.resolve()  # so that the damaged file is set aside, and not a link to it
            with atomic_write(self.path, private=True) as fresh:
                self._create(fresh, found.chats)
                aside = self._set_aside()
            self.remarks.append(
                f"The file of saved chats was damaged. {found.summary} The file was kept as {aside}. "
                "You can delete it in Settings, under App."
            )
        elif version == 1:
            with _connect(self.path) as db:
                db.executescript(f"BEGIN; ALTER TABLE chats ADD {DRAFT_COLUMN}; PRAGMA user_version = 2; COMMIT;")
        self._checked = True

    def _create(self, fresh: Path, chats: Iterable[Conversation]) -> None:
        tables = "".join(f"CREATE TABLE {name} ({columns});" for name, columns in TABLES.items())
        index = "CREATE INDEX exchanges_by_chat ON exchanges (chat);"
        with _connect(fresh) as db, db:
            db.executescript(f"BEGIN; {tables} {index} PRAGMA user_version = {VERSION};")
            for chat in chats:
                _save(db, chat)

    def _version(self) -> int | None:
        """None if the file is missing, damaged or another program's."""
        if not self.path.exists():
            return None
        try:
            with _connect(self.path) as db:
                version: int = db.execute("PRAGMA user_version").fetchone()[0]
                if version > VERSION:
                    return version
                tables = {row[0] for row in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
                sound = (
                    version > 0 and tables >= set(TABLES) and db.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok"
                )
                return version if sound and not db.execute(WIPED_ENDS).fetchone() else None
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname.startswith(DAMAGE):
                return None
            raise

    def _set_aside(self) -> Path:
        stem = f"{self.path.stem}{DAMAGED}{time.strftime('%Y-%m-%d')}"
        aside = next(path for number in count(1) if not (path := self.path.with_stem(f"{stem}-{number}")).exists())
        for suffix in ("", "-journal", "-wal", "-shm"):
            if (part := Path(f"{self.path}{suffix}")).exists():
                part.rename(f"{aside}{suffix}")
        return aside


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=LOCK_WAIT_S)) as db:
        db.row_factory = sqlite3.Row
        db.text_factory = lambda data: data.decode(errors="replace")
        yield db


def _save(db: sqlite3.Connection, chat: Conversation) -> None:
    if chat.blank:
        db.execute("DELETE FROM chats WHERE id = ?", (chat.id,))
        return
    _upsert(db, "chats", chat_row(chat))
    for exchange in chat.exchanges.values():
        _upsert(db, "exchanges", exchange_row(chat.id, exchange))
        files = [(exchange.id, at, each.name, each.text) for at, each in enumerate(exchange.attachments)]
        db.executemany("INSERT OR IGNORE INTO attachments VALUES (?, ?, ?, ?)", files)


def _upsert(db: sqlite3.Connection, table: str, row: Row) -> None:
    changes = ", ".join(f"{name} = excluded.{name}" for name in row if name != "id")
    values = f"({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    db.execute(f"INSERT INTO {table} {values} ON CONFLICT (id) DO UPDATE SET {changes}", list(row.values()))
