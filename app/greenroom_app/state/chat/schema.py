"""The tables of the chats' database, and chats as their rows."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from greenroom_app.state.chat.conversation import Attachment, Conversation, Draft, Ending, Exchange
from greenroom_app.state.chat.options import Options

DRAFT_COLUMN = "draft TEXT NOT NULL DEFAULT ''"  # from version 2 on
# The `folded` columns hold text as `fold` leaves it, for searching.
TABLES = {
    "chats": "id TEXT PRIMARY KEY, title TEXT NOT NULL, updated REAL NOT NULL, leaf TEXT, left_out INTEGER NOT NULL,"
    f" options TEXT NOT NULL, folded TEXT NOT NULL, {DRAFT_COLUMN}",
    "exchanges": "id TEXT PRIMARY KEY, chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE, parent TEXT,"
    " created REAL NOT NULL, model TEXT NOT NULL, ending TEXT, tokens INTEGER NOT NULL, tok_s REAL,"
    " context_tokens INTEGER NOT NULL, reasoning_seconds REAL NOT NULL, prompt TEXT NOT NULL, reply TEXT NOT NULL,"
    " reasoning TEXT NOT NULL, folded TEXT NOT NULL",
    "attachments": "exchange TEXT NOT NULL REFERENCES exchanges ON DELETE CASCADE, position INTEGER NOT NULL,"
    " name TEXT NOT NULL, text TEXT NOT NULL, PRIMARY KEY (exchange, position)",
}
NUMBERS = ("created", "tokens", "tok_s", "context_tokens", "reasoning_seconds")  # columns named as Exchange's fields
TEXTS = ("model", "prompt", "reply", "reasoning")

Row = Mapping[str, Any]


def columns(table: str) -> dict[str, str]:
    """Each one's type and constraints, by name."""
    return dict(re.findall(r"([a-z_]+) ([A-Z][^,]*)", TABLES[table]))


def fold(text: str) -> str:
    """Without case and accents."""
    return re.sub("[\0\u0300-\u036f]", "", unicodedata.normalize("NFKD", _storable(text))).casefold()


def chat_row(chat: Conversation) -> Row:
    """A queued message is stored as unsent, so that it waits in the box after a restart."""
    title, draft = _storable(chat.label), chat.unsent
    texts = {"options": json.dumps(chat.options.to_json()), "draft": json.dumps(asdict(draft)) if draft else ""}
    place = {"updated": chat.updated, "leaf": chat.leaf, "left_out": chat.left_out}
    return {"id": chat.id, "title": title, "folded": fold(title), **texts, **place}


def chat_from(row: Row, exchanges: dict[str, Exchange]) -> Conversation:
    leaf = row["leaf"] if row["leaf"] in exchanges else next(reversed(exchanges), None)
    options, stored = Options.from_json(_object(row["options"])), _object(row.get("draft", ""))
    draft = Draft(stored.get("text", ""), tuple(Attachment(**file) for file in stored.get("attachments", ())))
    title = "" if leaf is None and row["title"] == draft.label else row["title"]
    return Conversation(exchanges, leaf, row["left_out"], title, options, row["id"], row["updated"], draft)


def exchange_row(chat_id: str, exchange: Exchange) -> Row:
    searched = "\n".join([exchange.prompt, exchange.reply, *(each.name for each in exchange.attachments)])
    row = {"id": exchange.id, "chat": chat_id, "parent": exchange.parent, "folded": fold(searched)}
    row |= {name: getattr(exchange, name) for name in NUMBERS}
    row |= {name: _storable(getattr(exchange, name)) for name in TEXTS}
    return {**row, "ending": exchange.ending.value if exchange.ending else None}


def exchange_from(row: Row, attachments: Iterable[Attachment]) -> Exchange:
    return Exchange(
        **{name: row[name] for name in ("id", "parent", *NUMBERS, *TEXTS)},
        ending=next((each for each in Ending if each.value == row["ending"]), Ending.INTERRUPTED),
        attachments=tuple(attachments),
    )


def _object(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return {}


def _storable(text: str) -> str:
    """SQLite refuses half a surrogate pair."""
    return text.encode(errors="replace").decode()
