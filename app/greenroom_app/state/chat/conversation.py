"""What has been said.

A chat is a tree: regenerating a reply or editing a message adds a version beside the old one, and loses nothing.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from uuid import uuid4

from greenroom_app.markdown.sanitize import fenced
from greenroom_app.state.chat.options import Options

TITLE_CHARS = 60
BYTES_PER_TOKEN = 3.6  # of UTF-8, between English prose and code


class Ending(Enum):
    """The values are stored."""

    COMPLETE = "complete"
    STOPPED = "stopped"  # by the user
    LIMIT = "limit"  # the chat's longest reply
    CONTEXT_FULL = "context_full"
    INTERRUPTED = "interrupted"  # the engine or the app failed or went away


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str


@dataclass(frozen=True)
class Draft:
    """A message that has not been sent."""

    text: str = ""
    attachments: tuple[Attachment, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.text.strip() or self.attachments)

    def __add__(self, later: "Draft") -> "Draft":
        return Draft("\n\n".join(filter(None, (self.text, later.text))), self.attachments + later.attachments)

    @property
    def title(self) -> str:
        words = " ".join(self.text[:1000].split()) or ", ".join(each.name for each in self.attachments)
        return words if len(words) <= TITLE_CHARS else words[:TITLE_CHARS].rsplit(" ", 1)[0] + "…"

    @property
    def label(self) -> str:
        return f"Unsent: {self.title}"


def new_id() -> str:
    return uuid4().hex


def estimate_tokens(texts: Iterable[str]) -> int:
    return round(sum(len(text.encode(errors="replace")) for text in texts) / BYTES_PER_TOKEN)


@dataclass(eq=False)
class Exchange:
    """A message and its reply."""

    prompt: str
    model: str  # the title of the model that replied
    reply: str = ""
    ending: Ending | None = None  # None while the reply is being written
    attachments: tuple[Attachment, ...] = ()
    reasoning: str = ""
    reasoning_seconds: float = 0.0
    tokens: int = 0  # of the reply; 0 if the engine did not say
    tok_s: float | None = None
    context_tokens: int = 0  # in use when the reply ended; 0 if unknown
    parent: str | None = None  # the exchange that this one follows
    id: str = field(default_factory=new_id)
    created: float = field(default_factory=time.time)
    prefill = 0, 0  # tokens of the prompt that are done, and all of them. No field, so neither stored nor exported
    waiting = False  # for another program's request to end. No field either

    @property
    def answered(self) -> bool:
        return bool(self.reply or self.reasoning)

    @property
    def refused(self) -> bool:
        """The message did not fit, and would make every later request fail too."""
        return self.ending is Ending.CONTEXT_FULL and not self.answered

    @property
    def content(self) -> str:
        """The message as the model reads it."""
        files = [f"File: {each.name}\n{fenced(each.text)}" for each in self.attachments]
        return "\n\n".join(part for part in (*files, self.prompt) if part)


@dataclass(eq=False)
class Conversation:
    exchanges: dict[str, Exchange] = field(default_factory=dict)  # every version, by id, oldest first
    leaf: str | None = None  # the last exchange of the versions on show
    left_out: int = 0  # the oldest exchanges of the thread, which stay on screen but are no longer sent
    title: str = ""
    options: Options = field(default_factory=Options)
    id: str = field(default_factory=new_id)
    updated: float = field(default_factory=time.time)
    draft: Draft = field(default_factory=Draft)  # in the message box
    queued: tuple[
        tuple[Draft, Exchange | None], ...
    ] = ()  # waiting for the engine, each with the exchange that it edits

    @property
    def unsent(self) -> Draft:
        return sum((message for message, _ in self.queued), Draft()) + self.draft

    @property
    def blank(self) -> bool:
        """There is nothing to keep."""
        return self.leaf is None and not self.unsent

    @property
    def label(self) -> str:
        """In the list of chats."""
        return self.title or self.unsent.label

    @property
    def last(self) -> Exchange | None:
        return self.exchanges.get(self.leaf or "")

    def thread(self) -> list[Exchange]:
        """The versions on show, oldest first."""
        thread: list[Exchange] = []
        exchange = self.last
        while exchange and len(thread) < len(self.exchanges):
            thread.append(exchange)
            exchange = self.exchanges.get(exchange.parent or "")
        return thread[::-1]

    def versions(self, exchange: Exchange) -> list[Exchange]:
        return [each for each in self.exchanges.values() if each.parent == exchange.parent]

    def add(self, exchange: Exchange) -> None:
        self.exchanges[exchange.id] = exchange
        self.updated = time.time()
        self.title = self.title or Draft(exchange.prompt, exchange.attachments).title
        self._end_at(exchange)

    def choose(self, version: Exchange) -> None:
        """Show `version`, and the newest of what follows it."""
        newest_child = {each.parent: each for each in self.exchanges.values()}
        while version.id in newest_child:
            version = newest_child.pop(version.id)
        self._end_at(version)

    def messages(self) -> list[dict[str, str]]:
        """What the model reads. Roles alternate, as templates demand: a message without a reply joins the next."""
        prompt = self.options.system_prompt
        messages = [{"role": "system", "content": prompt}] if prompt.strip() else []
        for exchange in self._sent():
            unanswered = [messages.pop()["content"]] if messages and messages[-1]["role"] == "user" else []
            messages.append({"role": "user", "content": "\n\n".join([*unanswered, exchange.content])})
            if exchange.reply:
                messages.append({"role": "assistant", "content": exchange.reply})
        return messages

    def used_tokens(self) -> tuple[int, bool]:
        """The size of the context, and whether the engine counted all of it."""
        uncounted: list[str] = []
        for exchange in reversed(self._sent()):
            if exchange.context_tokens:
                return exchange.context_tokens + estimate_tokens(uncounted), not uncounted
            uncounted += [exchange.prompt, exchange.reply, *(each.text for each in exchange.attachments)]
            if exchange.ending is None:
                uncounted.append(exchange.reasoning)
        return estimate_tokens([self.options.system_prompt, *uncounted]), False

    @property
    def can_shorten(self) -> bool:
        return bool(self._droppable())

    def shorten(self) -> None:
        """Leave out the older half of the exchanges that are still sent."""
        if droppable := self._droppable():
            self.leave_out(self.thread().index(droppable[(len(droppable) - 1) // 2]) + 1)

    def leave_out(self, count: int) -> None:
        self.left_out = count
        for exchange in self.exchanges.values():
            exchange.context_tokens = 0

    def _sent(self) -> list[Exchange]:
        return [each for each in self.thread()[self.left_out :] if not each.refused]

    def _droppable(self) -> list[Exchange]:
        return [each for each in self._sent() if each.answered or each is not self.last]

    def _end_at(self, exchange: Exchange) -> None:
        self.leaf = exchange.id
        if self.left_out and self.left_out >= (length := len(self.thread())):
            self.leave_out(length - 1)
