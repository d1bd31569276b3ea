"""The chat on show, and the reply that the engine is writing, which may belong to another."""

import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, QTimer, Signal

from greenroom.paths import data_home
from greenroom_app.background import run_in_background
from greenroom_app.state.chat.chat_store import ChatStore
from greenroom_app.state.chat.completion import Completion, Outcome
from greenroom_app.state.chat.conversation import Conversation, Draft, Ending, Exchange, new_id
from greenroom_app.state.chat.export import export
from greenroom_app.state.chat.options import Options
from greenroom_app.state.engine.api_client import Json
from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.supervisor import Phase
from greenroom_app.state.settings.store import SettingsStore

AUTOSAVE_MS = 1000  # the most of a reply or a draft that is lost if the app is killed


@dataclass(eq=False)
class Turn:
    """A reply that is being written."""

    chat: Conversation
    exchange: Exchange
    limit: float | None  # the longest reply, in tokens
    completion: Completion | None = None  # None until the message is on disk
    thinking_since: float | None = None
    unsaved: bool = False
    id: str = field(default_factory=new_id)  # of its request


class ChatSession(QObject):
    changed = Signal()
    reply_grew = Signal()
    draft_replaced = Signal()  # not by typing
    replied = Signal(Exchange)  # however the reply ended

    def __init__(self, launcher: Launcher, store: SettingsStore, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self.chats = ChatStore(data_home(), self)
        self.defaults = Options.from_json(store.get("chat_options"))  # of new chats
        self.conversation = Conversation(options=self.defaults)
        self.turn: Turn | None = None
        self.errors: dict[str, str] = {}  # by exchange: why it got no whole reply from this engine
        self.stats: Json | None = None  # the latest of a ready engine
        self._launcher, self._engine, self._store = launcher, launcher.engine, store
        self._opening: str | None = None
        self._queue: list[Conversation] = []  # the chat of each queued message, oldest first
        self._typed = False  # the draft has changed since it was saved
        self._remarks = 0
        self._autosave_timer = QTimer(self, interval=AUTOSAVE_MS, singleShot=True)
        self._autosave_timer.timeout.connect(self.autosave)
        self._engine.changed.connect(self._check_engine)
        self._engine.measured.connect(self._take_stats)
        self.chats.warned.connect(self._restore_after_damage)

    @property
    def replying(self) -> bool:
        return self.turn is not None

    @property
    def can_send(self) -> bool:
        return self._engine.phase is Phase.READY and not self.replying

    @property
    def can_reason(self) -> bool:
        return bool(self.stats and self.stats["model"].get("reasoning"))

    @property
    def context_limit(self) -> int:
        return int(self.stats["settings"]["max_context"]) if self.stats else 0

    @property
    def _model(self) -> str:
        return self._launcher.choice.title

    def send(self, message: Draft, beside: Exchange | None = None) -> None:
        """Go on with the chat, or add a version `beside` an exchange, as soon as the engine is free."""
        self.conversation.queued += ((message, beside),)
        self._queue.append(self.conversation)
        if self.can_send:
            self._send_next()
        else:
            self._keep()

    def unqueue(self, chat: Conversation) -> None:
        """Put its queued messages back in the message box."""
        if chat.queued:
            chat.draft, chat.queued = chat.unsent, ()
            self._queue = [each for each in self._queue if each is not chat]
            if chat is self.conversation:
                self.draft_replaced.emit()
            self.changed.emit()

    def set_draft(self, draft: Draft) -> None:
        if draft != self.conversation.draft:
            self.conversation.draft, self._typed = draft, True
            self._autosave_soon()

    def regenerate(self, exchange: Exchange) -> None:
        if not self.can_send:
            return
        if exchange.answered or any(each.parent == exchange.id for each in self.conversation.exchanges.values()):
            self.send(Draft(exchange.prompt, exchange.attachments), exchange)
        else:
            exchange.model, exchange.ending, exchange.prefill, exchange.waiting = self._model, None, (0, 0), False
            self._begin(self.conversation, exchange)

    def stop(self) -> None:
        self._cancel(Ending.STOPPED)

    def clear(self) -> None:
        """Start a new chat."""
        self._show(Conversation(options=self.defaults))

    def open(self, chat_id: str) -> None:
        self._opening = chat_id
        self.fetch(chat_id, lambda chat: self._show(chat) if self._opening == chat_id else None)

    def fetch(self, chat_id: str, then: Callable[[Conversation], None]) -> None:
        if held := self._held(chat_id):
            then(held)
        else:
            self.chats.load(chat_id, lambda chat: then(chat) if chat else None)

    def rename(self, chat_id: str, title: str) -> None:
        def retitle(chat: Conversation) -> None:
            chat.title = " ".join(title.split()) or chat.title
            self.chats.save(chat, [])
            self.chats.refresh()
            self.changed.emit()

        self.fetch(chat_id, retitle)

    def export(self, chat_id: str, path: Path) -> None:
        def report(failure: str) -> None:
            if failure:
                self.chats.refused.emit("The chat was not exported", failure)

        self.fetch(chat_id, lambda chat: run_in_background(self, partial(export, deepcopy(chat), path), report))

    def delete(self, chat_id: str) -> None:
        if held := self._held(chat_id):
            self.unqueue(held)
        if self.turn and self.turn.chat.id == chat_id:
            self.stop()
        if self._opening == chat_id:
            self._opening = None
        if self.conversation.id == chat_id:
            self.clear()
        self.chats.delete(chat_id)

    def choose(self, version: Exchange) -> None:
        self.conversation.choose(version)
        self._keep()

    def set_options(self, options: Options) -> None:
        self.conversation.options = options
        self._keep()

    def set_defaults(self, options: Options) -> None:
        self.defaults = options
        self._store.set("chat_options", options.to_json())

    def set_effort(self, effort: str) -> None:
        self.set_defaults(replace(self.defaults, effort=effort))
        self.set_options(replace(self.conversation.options, effort=effort))

    def shorten(self) -> None:
        """Leave out older messages, and ask again for a reply that did not fit."""
        self.conversation.shorten()
        self._keep(self.conversation.exchanges.values())
        if (last := self.conversation.last) and last.refused:
            self.regenerate(last)

    def send_everything(self) -> None:
        self.conversation.leave_out(0)
        self._keep(self.conversation.exchanges.values())

    def autosave(self) -> None:
        """Save the reply so far, and what has been typed."""
        if self.turn and self.turn.unsaved:
            self.turn.unsaved = False
            self.chats.save(self.turn.chat, [self.turn.exchange])
        if self._typed:
            self._typed = False
            self.chats.save(self.conversation, [])

    def _autosave_soon(self) -> None:
        if not self._autosave_timer.isActive():
            self._autosave_timer.start()

    def _restore_after_damage(self) -> None:
        """What a damaged file has lost may still be in memory."""
        if self._remarks != len(self.chats.remarks):
            self._remarks = len(self.chats.remarks)
            self._keep(self.conversation.exchanges.values())
            self.chats.refresh()

    def _held(self, chat_id: str) -> Conversation | None:
        chats = self.conversation, *([self.turn.chat] if self.turn else []), *self._queue
        return next((chat for chat in chats if chat.id == chat_id), None)

    def _show(self, chat: Conversation) -> None:
        self._opening = None
        if chat is not self.conversation:
            self.autosave()
            self.chats.refresh()
            self.conversation = chat
            self.draft_replaced.emit()
        self.changed.emit()

    def _keep(self, changed: Iterable[Exchange] = ()) -> None:
        if not self.conversation.blank:
            self.chats.save(self.conversation, changed)
        self.changed.emit()

    def _send_next(self) -> None:
        if self._queue and self.can_send:
            chat = self._queue.pop(0)
            (message, beside), chat.queued = chat.queued[0], chat.queued[1:]
            parent = beside.parent if beside else chat.leaf
            self._begin(chat, Exchange(message.text, self._model, attachments=message.attachments, parent=parent))

    def _begin(self, chat: Conversation, exchange: Exchange) -> None:
        if chat is self.conversation:
            self._opening = None
        chat.add(exchange)
        self.errors.pop(exchange.id, None)
        fields: dict[str, object] = {**chat.options.sampling, "greenroom_chat": chat.id}
        if self.can_reason and chat.options.effort:
            fields["reasoning_effort"] = chat.options.effort
        self.turn = Turn(chat, exchange, chat.options.sampling.get("max_tokens"))
        self.chats.allow_caching(chat.id)
        self.chats.save(chat, [exchange], partial(self._ask, self.turn, chat.messages(), fields))
        self.chats.refresh()
        self.changed.emit()

    def _ask(self, turn: Turn, messages: list[dict[str, str]], fields: dict[str, object]) -> None:
        if turn is self.turn and self._engine.api:
            turn.completion = Completion(self._engine.api, messages, fields, turn.id)
            turn.completion.reasoned.connect(partial(self._extend_reasoning, turn))
            turn.completion.wrote.connect(partial(self._extend_reply, turn))
            turn.completion.ended.connect(partial(self._conclude, turn))

    def _extend_reasoning(self, turn: Turn, text: str) -> None:
        turn.thinking_since = turn.thinking_since or time.monotonic()
        turn.exchange.reasoning += text
        turn.exchange.reasoning_seconds = time.monotonic() - turn.thinking_since
        turn.unsaved = True
        self._autosave_soon()
        self.reply_grew.emit()

    def _extend_reply(self, turn: Turn, text: str) -> None:
        turn.exchange.reply += text
        turn.unsaved = True
        self._autosave_soon()
        self.reply_grew.emit()

    def _take_stats(self, stats: Json) -> None:
        self.stats = stats
        if self.turn is None:
            return
        exchange, running = self.turn.exchange, stats["request_id"]
        exchange.waiting = running not in (None, self.turn.id)
        if running == self.turn.id and exchange.answered and stats["decode_tok_s"]:
            exchange.tok_s = stats["decode_tok_s"]
        if running == self.turn.id and (prefill := stats["reading"]):
            exchange.prefill = prefill["done"], prefill["total"]
        self.reply_grew.emit()

    def _conclude(self, turn: Turn, outcome: Outcome) -> None:
        exchange = turn.exchange
        exchange.tokens = outcome.completion_tokens
        if outcome.error or outcome.finish_reason is None:
            self.errors[exchange.id] = outcome.error or "The connection to the engine broke."
            self._end(turn, Ending.CONTEXT_FULL if outcome.too_long else Ending.INTERRUPTED)
            return
        if exchange.answered:
            exchange.context_tokens = outcome.prompt_tokens + outcome.completion_tokens
        if outcome.finish_reason != "length":
            self._end(turn, Ending.COMPLETE)
        else:
            self._end(turn, Ending.LIMIT if turn.limit and exchange.tokens >= turn.limit else Ending.CONTEXT_FULL)

    def _check_engine(self) -> None:
        if self._engine.phase is not Phase.READY:
            self.stats = None
            self.errors.clear()
            self._cancel(Ending.INTERRUPTED)
        self._send_next()
        self.changed.emit()

    def _cancel(self, ending: Ending) -> None:
        if turn := self.turn:
            if turn.completion:
                turn.completion.cancel()
            self._end(turn, ending)

    def _end(self, turn: Turn, ending: Ending) -> None:
        self.turn = None
        turn.exchange.ending = ending
        self.chats.save(turn.chat, [turn.exchange])
        if turn.exchange.answered and self._engine.api:
            self._engine.api.get("/stats", partial(self._take_final_rate, turn))
        if ending not in (Ending.COMPLETE, Ending.LIMIT):  # what was queued counted on a whole reply
            self.unqueue(turn.chat)
        self.changed.emit()
        self.replied.emit(turn.exchange)
        self._send_next()

    def _take_final_rate(self, turn: Turn, stats: Json | None) -> None:
        # A chat that is no longer held may have been renamed or deleted since.
        held = self._held(turn.chat.id) is turn.chat
        if held and stats and stats.get("decode_tok_s") and stats.get("request_id") in (None, turn.id):
            turn.exchange.tok_s = stats["decode_tok_s"]
            self.chats.save(turn.chat, [turn.exchange])
            self.changed.emit()
