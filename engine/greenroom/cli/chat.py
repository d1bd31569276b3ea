"""The chat in the terminal."""

import os
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from threading import Event
from typing import cast

from greenroom.chat.conversation import Conversation
from greenroom.chat.image_tags import tagged
from greenroom.chat.template import Message
from greenroom.cli.stdin import lines_of
from greenroom.cli.terminal import counted_since, note, progress_bars, show, show_reply, speed_line
from greenroom.errors import CannotSee, UserError
from greenroom.generation.engine import Engine
from greenroom.generation.loading import OpenedModel, Overrides, fitting_plan, open_model
from greenroom.generation.reply import Reply
from greenroom.generation.sampling import Sampling
from greenroom.hub.catalogue import STARTER
from greenroom.hub.resolve import is_ready
from greenroom.kvcache.segments import Prompt
from greenroom.settings import Settings
from greenroom.vision.decode import read_image
from greenroom.vision.image import Image

_REPLY_ROOM = 1024  # tokens that old turns give way to, or a quarter of a small context


def typed_lines() -> Iterator[str]:
    """What the user types, or the lines of a pipe."""
    if not sys.stdin or not sys.stdin.isatty():
        yield from lines_of(cast(BufferedIOBase, sys.stdin.buffer)) if sys.stdin else ()
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)

    note("Ctrl-C stops a reply. /image FILE attaches an image, /new starts a new conversation, and /exit leaves.")
    while True:
        try:
            yield input("\n> ")
        except (EOFError, KeyboardInterrupt):
            show()
            return


def run_chat(
    name: str | None,
    overrides: Overrides,
    lines: Iterable[str],
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
) -> None:
    if name is None:
        name = STARTER.name
        if not is_ready(name):
            note(f"Fetching the starter model, {STARTER.title} ({STARTER.download_bytes / 1e9:.1f} GB, only once).")
    with progress_bars() as progress:
        opened = open_model(name, progress, overrides)
        sampling = opened.sampling.changed(temperature=temperature, seed=seed)
        opened.chat.encode([{"role": "user", "content": "Hello"}])  # a file that cannot chat fails before it loads
        plan = fitting_plan(opened.model, overrides, progress=progress)
        engine = Engine(opened.file, settings := plan.settings, progress, plan.notices)
    with engine:
        held = f"{settings.expert_cache} of {opened.model.expert_count} experts cached, "
        if opened.model.is_dense:
            held = held.replace("experts cached", "layers wholly in VRAM") if settings.gpus else ""
        note(
            f"{opened.model.name} on {settings.device}: {held}"
            f"{settings.max_context} tokens of context, {_drafts(settings)}."
        )
        if opened.synthetic:
            note("This model is synthetic: its replies mean nothing, but the engine and its figures are real.")
        for notice in engine.notices:
            note(notice)
        conversation = _Conversation(opened, engine, sampling, max_tokens)
        for line in filter(None, map(str.strip, lines)):
            if line in ("/exit", "/quit"):
                return
            if line == "/new":
                conversation = _Conversation(opened, engine, sampling, max_tokens)
                note("New conversation.")
                continue
            try:
                if line.split()[0] == "/image":
                    conversation.attach(_typed_path(line.removeprefix("/image").strip()))
                else:
                    conversation.answer(line)
            except UserError as error:
                if not sys.stdin or not sys.stdin.isatty():
                    raise
                note(f"Not sent. {error}")


def _typed_path(typed: str) -> Path:
    """A terminal quotes a file that is dropped on it, or escapes its spaces."""
    if not typed:
        raise UserError("Name the file, as in /image photo.jpg")
    spellings = [typed, typed.strip("\"'")]
    with suppress(ValueError):
        spellings += shlex.split(typed)
    paths = [os.path.expanduser(each) for each in spellings]  # noqa: PTH111 (Path's raises for an unknown ~user)
    return Path(next(filter(os.path.isfile, paths), paths[1]))


def _drafts(settings: Settings) -> str:
    if settings.spec == 1:
        return "no drafts"
    return "drafts from its MTP layer" if settings.draft else "drafts by prompt lookup"


@contextmanager
def _ctrl_c_sets_event() -> Iterator[Event]:
    """The first Ctrl-C only sets the event, so the engine stops between decode steps. A second one interrupts."""
    pressed = Event()

    def on_signal(number: int, frame: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    usual = signal.signal(signal.SIGINT, on_signal)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)


class _Conversation:
    def __init__(self, opened: OpenedModel, engine: Engine, sampling: Sampling, max_tokens: int | None) -> None:
        self.messages: list[Message] = []  # user, assistant, user, ...
        self._images: dict[str, Image] = {}  # of the messages, by their tags
        self._attached: dict[str, Image] = {}  # for the next message
        self._opened = opened
        self._engine = engine
        self._sampling = sampling
        self._max_tokens = max_tokens

    def attach(self, path: Path) -> None:
        if not self._opened.projector:
            raise CannotSee
        self._attached |= tagged([image := read_image(path)])
        note(f"{path.name} ({image.pixels.shape[1]} by {image.pixels.shape[0]}) goes with your next message.")

    def answer(self, text: str) -> None:
        """A message that is refused leaves the conversation as it was, and takes its images with it."""
        engine, reply = self._engine, Reply.unparsed(self._opened.tokenizer)
        attached, self._attached = self._attached, {}
        images = self._images | attached
        messages, prompt = self._truncated(
            [*self.messages, {"role": "user", "content": "".join([*attached, text])}], images
        )
        before = engine.counters
        with _ctrl_c_sets_event() as stopped, progress_bars() as progress:
            tokens = engine.generate(
                prompt, self._max_tokens, self._sampling, reply.stop_tokens, cancel=stopped, progress=progress
            )
            if dropped := len(self.messages) + 1 - len(messages):
                note(f"The context is full, so the model no longer sees the oldest {dropped} messages.")
            answer = show_reply(reply.stream(token.id for token in tokens))
            tokens.close()  # the engine is idle from here on
        show()
        self.messages = [*messages, {"role": "assistant", "content": answer}]
        speed = speed_line(engine, counted_since(engine.counters, before))
        self._images = {tag: image for tag, image in images.items() if any(tag in it["content"] for it in messages)}
        note(f"[{'stopped after ' if stopped.is_set() else ''}{len(reply.token_ids)} tokens, {speed}]")
        if reply.finish == "length" and len(prompt.tokens) + len(reply.token_ids) == engine.settings.max_context:
            note(
                f"The reply filled the context of {engine.settings.max_context} tokens. Go on, and the oldest "
                "messages make room; or type /new; or start again with a larger --max-context."
            )

    def _truncated(self, messages: list[Message], images: dict[str, Image]) -> tuple[list[Message], Prompt]:
        """The latest turns that leave room for a reply, and their prompt. The last message always stays."""
        context = self._engine.settings.max_context
        room = min(self._max_tokens or _REPLY_ROOM, _REPLY_ROOM, context // 4)
        while True:
            rendered = self._opened.chat.prompt(Conversation(messages, images=images))
            if len(rendered.ids) + room <= context or len(messages) == 1:
                return messages, Prompt(*rendered.parts)
            messages = messages[2:]
