"""A loaded model that continues one prompt at a time."""

from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from threading import Event
from time import perf_counter
from typing import Any, Self

import numpy as np

from greenroom.backends import open_backend
from greenroom.backends.base import Floats
from greenroom.errors import EngineFault, UserError
from greenroom.experts.counters import Counters, ExpertMap
from greenroom.generation.diagnostics import Sections, with_dump
from greenroom.generation.guide import Guide
from greenroom.generation.sampling import Sampler, Sampling
from greenroom.models import load_model
from greenroom.models.blocks import Model
from greenroom.models.inputs import embed
from greenroom.progress import Progress, silent
from greenroom.settings import WINDOW_ROWS, Settings
from greenroom.weights.gguf import GgufFile


class PromptTooLong(UserError):
    """The prompt leaves no room for a reply."""

    def __init__(self, message: str, tokens: int, context: int) -> None:
        super().__init__(message)
        self.tokens = tokens  # as far as they were counted
        self.context = context


@dataclass(frozen=True)
class Token:
    id: int
    logits: Floats  # (vocab,), before penalties and temperature; valid only until the next token is asked for


def check_prompt(model: Model, prompt_ids: Sequence[int], context: int) -> None:
    """Refuses a prompt that the model cannot continue within `context` tokens. Needs no weights."""
    length = len(prompt_ids)
    if not length:
        raise UserError("The prompt is empty. Give at least one token.")
    if length >= context:
        remedy = (
            f"Shorten it, or raise --max-context (this model allows {model.context})."
            if length < model.context
            else f"Shorten it: this model allows no more than {model.context}."
        )
        raise PromptTooLong(
            f"The prompt has {length} tokens, and the context holds {context}, the reply included. {remedy}",
            length,
            context,
        )
    for token in (min(prompt_ids), max(prompt_ids)):
        if not 0 <= token < model.vocab:
            raise UserError(f"Token id {token} is outside this model's vocabulary. Use ids 0 to {model.vocab - 1}.")


class Engine:
    """One thread at a time may generate. Any thread may read the rates, the counters and `report`."""

    def __init__(self, file: GgufFile, settings: Settings, progress: Progress = silent) -> None:
        self.model = load_model(file)
        self.settings = settings
        self.prompt_tok_s = 0.0  # of the latest prompt: its tokens, over the time to the reply's first
        self.decode_tok_s = 0.0  # of the latest reply: its tokens after the first, over the time since the first
        self.decode_tokens = 0  # those that `decode_tok_s` counts
        self.prompt_tokens_reused = 0  # of the latest prompt: none, since every prompt is read from its start
        try:
            self._backend = open_backend(self.model, settings, progress)
        except EngineFault as fault:
            raise with_dump(fault, self._setup()) from fault

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.close()
        except Exception:
            if not isinstance(error, EngineFault):  # after a CUDA error closing fails too, and says less
                raise

    def close(self) -> None:
        """Also saves what the cache has learnt."""
        self._backend.close()

    @property
    def counters(self) -> Counters:
        """A copy of the totals since loading."""
        return Counters(**asdict(self._backend.counters))

    @property
    def notices(self) -> list[str]:
        return list(self._backend.notices)

    def expert_map(self) -> ExpertMap:
        """A backend without a cache has every expert at home, and counts no uses."""
        shape = len(self.model.layers), self.model.experts_per_layer
        return self._backend.expert_map() or ExpertMap(np.zeros(shape, np.uint8), np.zeros(shape, np.float32))

    def report(self) -> dict[str, Any]:
        """The fields that `generate --json` and `/stats` share."""
        return {
            "prompt_tok_s": self.prompt_tok_s,
            "decode_tok_s": self.decode_tok_s,
            "settings": asdict(self.settings),
            "counters": asdict(self._backend.counters),
        }

    def generate(
        self,
        prompt_ids: Sequence[int],
        max_tokens: int | None,
        sampling: Sampling,
        stop_tokens: Collection[int] = (),
        *,
        guide: Guide | None = None,
        cancel: Event | None = None,
        progress: Progress = silent,
    ) -> Generator[Token, None, None]:
        """Yields tokens up to a stop token (yielded too), `max_tokens` or the context's end, whichever is first.

        Once `cancel` is set, it ends after the window or the batch that is running. An EngineFault names its dump.
        """
        check_prompt(self.model, prompt_ids, self.settings.max_context)
        if max_tokens is not None and max_tokens < 1:
            raise UserError(f"The reply's length must be at least 1 token, not {max_tokens}.")
        room = self.settings.max_context - len(prompt_ids)
        count = room if max_tokens is None else min(max_tokens, room)
        sampler = Sampler(sampling, prompt_ids)
        run = self._run(list(prompt_ids), count, sampler, guide, stop_tokens, cancel or Event(), progress)
        return self._diagnosed(run)

    def _setup(self) -> Sections:
        return {
            "model": lambda: {"name": self.model.name, "architecture": self.model.architecture},
            "settings": lambda: asdict(self.settings),
        }

    def _diagnosed(self, tokens: Generator[Token, None, None]) -> Generator[Token, None, None]:
        try:
            yield from tokens
        except EngineFault as fault:
            sections: Sections = {
                **self._setup(),
                "counters": lambda: asdict(self._backend.counters),
                "notices": lambda: self.notices,
                "backend": self._backend.describe,
            }
            raise with_dump(fault, sections) from fault

    def _run(
        self,
        tokens: list[int],
        count: int,
        sampler: Sampler,
        guide: Guide | None,
        stop_tokens: Collection[int],
        cancel: Event,
        progress: Progress,
    ) -> Generator[Token, None, None]:
        began = first = perf_counter()
        self.prompt_tok_s = self.decode_tok_s = 0.0
        self.decode_tokens = 0
        read = self._read_in_windows if len(tokens) <= self.settings.short_read else self._read_in_batches
        logits = read(tokens, cancel, progress)
        if logits is None:
            return
        for made in range(count):
            if made:
                if cancel.is_set():
                    return
                logits = self._backend.window(embed(self.model, tokens, len(tokens) - 1, len(tokens))).logits()[0]
            if self.model.logit_scale != 1:
                logits = logits * np.float32(self.model.logit_scale)
            token = sampler.pick(logits, guide.allowed() if guide else None)
            if guide:
                guide.accept(token)
            if made:
                self.decode_tok_s, self.decode_tokens = made / (perf_counter() - first), made
            else:
                first = perf_counter()
                self.prompt_tok_s = len(tokens) / (first - began)
            tokens.append(token)
            yield Token(token, logits)
            if token in stop_tokens:
                return

    def _read_in_windows(self, tokens: list[int], cancel: Event, progress: Progress) -> Floats | None:
        """The last token's logits, or None when cancelled."""
        logits = None
        for start in range(0, len(tokens), WINDOW_ROWS):
            if cancel.is_set():
                return None
            stop = min(start + WINDOW_ROWS, len(tokens))
            logits = self._backend.window(embed(self.model, tokens, start, stop)).logits()[-1]
            progress("Reading the prompt", stop, len(tokens))
        return logits

    def _read_in_batches(self, tokens: list[int], cancel: Event, progress: Progress) -> Floats | None:
        """The last token's logits, or None when cancelled."""
        logits = None
        try:
            for start in range(0, len(tokens), self.settings.prefill):
                if cancel.is_set():
                    logits = None
                    break
                stop = min(start + self.settings.prefill, len(tokens))
                logits = self._backend.read(embed(self.model, tokens, start, stop)).copy()
                progress("Reading the prompt", stop, len(tokens))
        except BaseException:
            with suppress(EngineFault):  # the first failure is the one to report
                self._backend.end_read()
            raise
        self._backend.end_read()
        return logits
