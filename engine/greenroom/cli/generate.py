"""`greenroom generate`."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from greenroom.backends.base import Floats
from greenroom.chat.conversation import Conversation
from greenroom.chat.image_tags import tagged
from greenroom.cli.terminal import note, progress_bars, show, show_json, show_reply, speed_line
from greenroom.errors import UserError
from greenroom.generation.engine import Engine
from greenroom.generation.loading import Overrides, open_model, plan_for_prompt
from greenroom.generation.reply import Reply
from greenroom.generation.request import Token
from greenroom.kvcache.segments import Prompt
from greenroom.models.blocks import Model
from greenroom.vision.decode import read_images


def parse_ids(text: str) -> list[range]:
    """`5,9,1000..5095` as ranges, which can be measured before they are expanded."""
    ranges = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,12})(?:\s*\.\.\s*(\d{1,12}))?\s*", part, re.ASCII)
        ids = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not ids:
            raise UserError(
                f"--prompt-ids cannot read {part!r:.40}. Give token ids and rising ranges, as in 5,9,1000..5095."
            )
        ranges.append(ids)
    return ranges


def _expanded(ranges: list[range], model: Model) -> list[int]:
    if (length := sum(map(len, ranges))) > model.context:
        raise UserError(f"The prompt has {length} tokens, and this model's context holds {model.context}. Shorten it.")
    return [token for ids in ranges for token in ids]


def _check_logits_file(path: Path) -> None:
    if path.suffix.lower() != ".npy":
        raise UserError(f"--save-logits writes a NumPy file. Give a name that ends in .npy, not {path}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"--save-logits cannot write {path}. Name a file in a folder that exists and is writable.")


def _keeping_logits(tokens: Iterable[Token], rows: list[Floats]) -> Iterator[Token]:
    for token in tokens:
        rows.append(token.logits.copy())
        yield token


def _save_logits(path: Path, rows: list[Floats]) -> None:
    try:
        with path.open("wb") as file:
            np.save(file, np.stack(rows))
    except OSError as error:
        raise UserError(f"--save-logits cannot write {path}: {error.strerror}. Choose another place.") from None


def run_generate(
    name: str,
    overrides: Overrides,
    prompt: str | None,
    prompt_ids: str | None,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    as_json: bool,
    logits_file: Path | None,
    image_files: Sequence[Path] = (),
) -> None:
    if (prompt is None) == (prompt_ids is None):
        raise UserError("Give one of --prompt TEXT and --prompt-ids IDS.")
    if image_files and prompt is None:
        raise UserError("--image needs the chat template. Give --prompt TEXT with it, and not --prompt-ids.")
    images = tagged(read_images(image_files))
    ranges = [] if prompt_ids is None else parse_ids(prompt_ids)
    if logits_file:
        _check_logits_file(logits_file)

    with progress_bars() as progress:
        opened = open_model(name, progress, overrides)
        sampling = opened.sampling.changed(temperature=temperature, seed=seed)
        asked = Conversation([{"role": "user", "content": "".join([*images, prompt or ""])}], images=images)
        given = Prompt(_expanded(ranges, opened.model)) if ranges else Prompt(*opened.chat.prompt(asked).parts)
        plan = plan_for_prompt(opened.model, overrides, given.tokens, max_tokens, progress)
        engine = Engine(opened.file, plan.settings, progress, plan.notices)

    rows: list[Floats] = []
    with engine, progress_bars() as progress:
        for notice in engine.notices:
            note(notice)
        reply = Reply.unparsed(opened.tokenizer)
        tokens = engine.generate(given, max_tokens, sampling, reply.stop_tokens, progress=progress)
        deltas = reply.stream(token.id for token in (_keeping_logits(tokens, rows) if logits_file else tokens))
        if as_json:
            text = "".join(delta.text for delta in deltas)
        else:
            show_reply(deltas)
            show()
            note(speed_line(engine, engine.counters))
        if reply.finish == "length" and len(reply.token_ids) != max_tokens:
            note(f"The reply filled the context of {engine.settings.max_context} tokens, and was cut there.")
        if logits_file:
            _save_logits(logits_file, rows)
        if as_json:
            show_json({"text": text, "token_ids": reply.token_ids, **engine.report()})
