"""A loaded model, which takes requests and hands them to its scheduler."""

from collections import abc
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from os import PathLike, fspath
from os.path import lexists
from pathlib import Path
from threading import Event
from typing import Any, Self

import numpy as np

from greenroom.backends import open_backend
from greenroom.backends.base import Backend
from greenroom.chat.conversation import Effort
from greenroom.chat.prompt import ChatFormat
from greenroom.chat.tokenizer import Tokenizer
from greenroom.errors import EngineFault, UserError
from greenroom.experts.counters import Counters, ExpertMap
from greenroom.generation.cache_key import CacheKey
from greenroom.generation.diagnostics import Sections, with_dump
from greenroom.generation.direct_reads import DirectReads
from greenroom.generation.guided_decoding import Guide
from greenroom.generation.lazy_constraints import LazyConstraints
from greenroom.generation.loading import check_prompt, fitting_plan, open_model
from greenroom.generation.reply import Reply
from greenroom.generation.reply_stream import ReplyStream, conversation_of, stop_strings_of
from greenroom.generation.request import Request, Timings, Token
from greenroom.generation.sampling import Sampler, Sampling, default_sampling
from greenroom.generation.scheduler import Scheduler
from greenroom.hub.checksums import verify
from greenroom.hub.installed import listed_path
from greenroom.hub.projector_files import open_tower
from greenroom.kvcache.persistent_cache import PersistentCache
from greenroom.kvcache.prompt_cache import PromptCache
from greenroom.kvcache.segments import Prompt
from greenroom.kvcache.sequence import Sequence
from greenroom.kvcache.sequence_pool import SequencePool
from greenroom.models import load_model
from greenroom.models.blocks import Model
from greenroom.models.wording import worded
from greenroom.planner.overrides import checked_values
from greenroom.progress import Progress, silent
from greenroom.settings import Settings
from greenroom.vision.decode import ImageFile
from greenroom.vision.projector import projector_for
from greenroom.weights.gguf import GgufFile


def _checked_prompt(model: Model, given: abc.Sequence[int] | Prompt, context: int) -> Prompt:
    if not isinstance(given, Prompt):
        check_prompt(model, given, context)
        return Prompt(given)
    check_prompt(model, given.tokens, context)
    for segment in given.segments:
        if segment.embeddings and (shape := segment.embeddings.rows.shape)[1:] != (model.hidden,):
            raise UserError(f"This model takes embedded rows of {model.hidden} values, not an array of shape {shape}.")
    return given


class Engine:
    """A loaded model. A script needs only `load`, `stream`, `forget` and `close`, or `with` in place of the last.

    One thread at a time may generate. Any thread may read the rates, the counters and `report`.
    """

    def __init__(
        self, file: GgufFile, settings: Settings, progress: Progress = silent, notices: abc.Sequence[str] = ()
    ) -> None:
        """`notices` are the plan's."""
        self._plan_notices = notices
        draft = GgufFile(settings.draft) if settings.draft else None
        for path in filter(None, (settings.draft, settings.mmproj)):
            verify(Path(path), progress)
        tower = open_tower(Path(settings.mmproj), file) if settings.mmproj else None
        self._direct = DirectReads(file, draft, settings) if settings.ram_mode == "disk" else None
        self.model = replace(self._direct.model if self._direct else load_model(file, draft), tower=tower)
        self._files = file.mappings + (draft.mappings if draft else [])
        self._metadata = file.metadata
        self._closed = False
        self.settings = settings
        try:
            self._backend = self.open_backend(
                lambda stage, *counts: progress(worded(stage, self.model.is_dense), *counts)
            )
            first = self._backend.new_sequence()
        except EngineFault as fault:
            self._check_files()
            raise with_dump(fault, self._setup()) from fault
        self._cache = self._open_cache(first, progress)
        if self._direct:
            self._direct.end_loading()
        self._scheduler = Scheduler(
            self.model, settings, self._backend, self._cache, self._check_files, self._explained
        )
        self._running: Generator[Token, None, None] | None = None

    @classmethod
    def load(cls, model: str | PathLike[str], *, progress: Progress = silent, **settings: object) -> Self:
        """`model` is a name or a path, as on the command line, and is downloaded if need be.

        `settings` are the flags, with underscores: `max_context=8192`. The planner chooses the others.
        `progress` is called with a stage's name, the amount done and the total.
        """
        overrides = checked_values(settings)  # before a download
        is_name = isinstance(model, str) and not lexists(model)
        opened = open_model(listed_path(fspath(model)) if is_name else fspath(model), progress, overrides)
        plan = fitting_plan(opened.model, overrides, progress=progress)
        return cls(opened.file, plan.settings, progress, plan.notices)

    def open_backend(self, progress: Progress) -> Backend[Any]:
        return open_backend(self.model, self.settings, progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.close()
        except Exception:
            if not isinstance(error, EngineFault):  # after a CUDA error closing fails too, and says less
                raise

    def close(self) -> None:
        """Also saves what the expert cache has learnt, and what has yet to reach the disk cache."""
        if self._closed:
            return
        self._closed = True
        self._end_reply()
        self._scheduler.abort()
        self._cache.close()
        self._backend.close()
        if self._direct:
            self._direct.close()

    def forget(self) -> None:
        """Empties the prompt cache, so that the next prompt is prefilled from its start. An unfinished reply ends."""
        self._end_reply()
        self._scheduler.abort()
        self._cache.clear()
        self._scheduler.images.clear()

    @property
    def timings(self) -> Timings:
        """Those of the latest request that still runs, or else of the last."""
        return self._scheduler.latest

    @property
    def counters(self) -> Counters:
        """A copy of the totals since loading."""
        return replace(
            self._backend.counters,
            drafts_offered=self._scheduler.counters.drafts_offered,
            drafts_accepted=self._scheduler.counters.drafts_accepted,
            prompt_tokens_reused=self._scheduler.counters.prompt_tokens_reused,
        )

    @property
    def notices(self) -> list[str]:
        of_backend = (worded(notice, self.model.is_dense) for notice in self._backend.notices)
        return [*self._plan_notices, *of_backend, *self._cache.notices]

    def expert_map(self) -> ExpertMap:
        """A backend without an expert cache has every expert in RAM, and counts no uses."""
        shape = len(self.model.layers), self.model.experts_per_layer
        return self._backend.expert_map() or ExpertMap(np.zeros(shape, np.uint8), np.zeros(shape, np.float32))

    def report(self) -> dict[str, Any]:
        """The fields that `generate --json` and `/stats` share."""
        return {
            "prompt_tok_s": self.timings.prompt_tok_s,
            "decode_tok_s": self.timings.decode_tok_s,
            "cache_slots": self._backend.cache_slots,
            "gpus": self._backend.gpus,
            "settings": asdict(self.settings),
            "counters": asdict(self.counters),
        }

    def stream(
        self,
        prompt: str | abc.Sequence[abc.Mapping[str, Any]],
        *,
        images: abc.Sequence[ImageFile] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | abc.Sequence[str] = (),
        reasoning_effort: Effort | None = None,
    ) -> ReplyStream:
        """Answers a user's message, or a list of messages that each have a `role` and a `content`.

        `images` are paths or the bytes of files, and go with the last message. A message may have `images` too.
        Sampling that is left out is the model's own. The reply is generated as the stream is read.
        """
        if self._closed:
            raise UserError("This engine has been closed. Get another from Engine.load.")
        conversation, (tokenizer, chat) = conversation_of(prompt, images, reasoning_effort), self._text_format
        rendered = chat.prompt(conversation)
        sampling = default_sampling(self._metadata, thinking=rendered.opening != "answer")
        sampling = sampling.changed(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
        reply = Reply(chat.parser(conversation, rendered.opening), tokenizer, chat.stop_tokens, stop_strings_of(stop))
        tokens = self.generate(Prompt(*rendered.parts), max_tokens, sampling, reply.stop_tokens)
        return ReplyStream(reply, tokens, self._reply_limit(len(rendered.ids), max_tokens))

    def generate(
        self,
        prompt: abc.Sequence[int] | Prompt,
        max_tokens: int | None,
        sampling: Sampling,
        stop_tokens: Collection[int] = (),
        **options: Any,
    ) -> Generator[Token, None, None]:
        """Runs one `request` alone, and yields its tokens. An earlier reply that is unfinished ends here."""
        request = self.request(prompt, max_tokens, sampling, stop_tokens, **options)
        self._end_reply()
        self._running = self._alone(request)
        return self._running

    def request(
        self,
        prompt: abc.Sequence[int] | Prompt,
        max_tokens: int | None,
        sampling: Sampling,
        stop_tokens: Collection[int] = (),
        *,
        guide: Guide | None = None,
        constraints: LazyConstraints | None = None,
        cancel: Event | None = None,
        progress: Progress = silent,
        preamble: Callable[[], int] | None = None,
        chat: str | None = None,
    ) -> Request:
        """Checks one. Its reply goes up to a stop token, `max_tokens` or the context's end, whichever is first."""
        prompt = _checked_prompt(self.model, prompt, self.settings.max_context)
        count = self._reply_limit(len(prompt.tokens), max_tokens)
        sampling.check_tokens(self.model.vocab)
        sampler = Sampler(sampling, prompt.tokens, self.model.logit_scale, has_grammar=guide is not None)
        return Request(
            prompt, count, sampler, stop_tokens, guide, constraints, cancel or Event(), progress, preamble, chat
        )

    def add_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def step(self) -> None:
        """Advances the requests that were added. Errors are left in them, and an EngineFault names its dump."""
        self._scheduler.step()

    @cached_property
    def _text_format(self) -> tuple[Tokenizer, ChatFormat]:
        tokenizer = Tokenizer(self._metadata)
        tower, limits = self.model.tower, (self.settings.image_max_tokens, self.settings.prefill)
        projector = projector_for(self.model, tower, tokenizer.encode, *limits) if tower else None
        return tokenizer, ChatFormat(self._metadata, tokenizer, projector)

    def _open_cache(self, first: Sequence, progress: Progress) -> SequencePool:
        settings, sequences = self.settings, (first, self._backend.new_sequence)
        if not (first.memory and settings.prompt_cache):
            return SequencePool(*sequences, settings)
        if settings.disk_cache == "off":
            return PromptCache(*sequences, settings)
        key = CacheKey(self._files, settings, self._backend, first.memory)
        if settings.disk_cache == "all":  # a short run would never be idle for long enough to hash a large model
            with suppress(OSError):
                key(progress)
        return PersistentCache(*sequences, settings, key)

    def _reply_limit(self, prompt_tokens: int, max_tokens: int | None) -> int:
        if max_tokens is not None and max_tokens < 1:
            raise UserError(f"The reply's length must be at least 1 token, not {max_tokens}.")
        room = self.settings.max_context - prompt_tokens
        return room if max_tokens is None else min(max_tokens, room)

    def _end_reply(self) -> None:
        if self._running:
            self._running.close()

    def _setup(self) -> Sections:
        return {
            "model": lambda: {"name": self.model.name, "architecture": self.model.architecture},
            "settings": lambda: asdict(self.settings),
        }

    def _check_files(self) -> None:
        for file in self._files:
            file.check()

    def _explained(self, fault: Exception) -> Exception:
        try:
            self._check_files()
        except Exception as cause:  # a file that has changed
            return cause
        if not isinstance(fault, EngineFault):
            return fault
        sections: Sections = {
            **self._setup(),
            "counters": lambda: asdict(self.counters),
            "notices": lambda: self.notices,
            "backend": self._backend.describe,
        }
        error = with_dump(fault, sections)
        error.__cause__ = fault
        return error

    def _alone(self, request: Request) -> Generator[Token, None, None]:
        self.add_request(request)
        try:
            while not request.is_done:
                self.step()
                while request.tokens:
                    yield request.tokens.popleft()
                    if request.cancel.is_set():
                        return
        finally:
            self._scheduler.abort(request)
        if request.error:
            raise request.error
