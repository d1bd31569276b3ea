"""The prompt with which a model fills in the middle (FIM) of a file."""

from collections.abc import Sequence
from dataclasses import dataclass

from greenroom.chat.tokenizer import Tokenizer
from greenroom.errors import UserError

_SPELLINGS = {  # by the role in the header, which few files fill in: Qwen's, and Granite's
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>"),
    "fim_pad": ("<|fim_pad|>", "<fim_pad>"),
    "fim_rep": ("<|repo_name|>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_LONGEST_TOKENS = 8  # characters, on average. Text beyond that would not fit, and is cut before it is tokenised


@dataclass(frozen=True)
class Snippet:
    """Of another file, as context."""

    filename: str
    text: str


@dataclass(frozen=True)
class InfillPrompt:
    ids: list[int]
    stop_tokens: frozenset[int]
    truncated: bool


def infill_prompt(
    tokenizer: Tokenizer, prefix: str, suffix: str, snippets: Sequence[Snippet], context: int, max_tokens: int | None
) -> InfillPrompt:
    """What does not fit beside the reply is cut: first the earliest snippets, then the text far from the cursor."""
    marks = {role: token for role in _SPELLINGS if (token := _mark(tokenizer, role)) is not None}
    if not marks.keys() >= {"fim_pre", "fim_suf", "fim_mid"}:
        raise UserError("This model has no tokens for filling in the middle. Use another, such as Qwen.")
    start = tokenizer.with_ends([], ["bos"])
    room = max(context - min(max_tokens or context, context // 4) - len(start) - 3, 1)
    most = _LONGEST_TOKENS * room
    before, after = tokenizer.encode_plain(prefix[-most:]), tokenizer.encode_plain(suffix[:most])
    truncated = len(before) + len(after) > room or max(len(prefix), len(suffix)) > most
    after = after[: max(room // 4, room - len(before))]
    before = before[len(after) - room :] if room > len(after) else []
    others, kept = _snippets(tokenizer, marks, snippets, room - len(before) - len(after))
    ids = [*start, *others, marks["fim_pre"], *before, marks["fim_suf"], *after, marks["fim_mid"]]
    return InfillPrompt(ids, tokenizer.stop_tokens | set(marks.values()), truncated or kept < len(snippets))


def _mark(tokenizer: Tokenizer, role: str) -> int | None:
    found = tokenizer.named(role), *map(tokenizer.special, _SPELLINGS[role])
    return next((token for token in found if token is not None), None)


def _snippets(
    tokenizer: Tokenizer, marks: dict[str, int], snippets: Sequence[Snippet], room: int
) -> tuple[list[int], int]:
    """The last that fit, as the files of a repository, and how many those are."""

    def heading(role: str, name: str) -> list[int]:
        return [marks[role], *tokenizer.encode_plain(f"{name}\n")] if role in marks else []

    first, last = heading("fim_rep", "project"), heading("fim_sep", "untitled")
    room -= len(first) + len(last)
    files = []
    for snippet in reversed(snippets):
        if len(snippet.filename) + len(snippet.text) > _LONGEST_TOKENS * room:
            break
        text = snippet.text if "fim_sep" in marks else f"{snippet.text}\n\n"
        file = heading("fim_sep", snippet.filename) + tokenizer.encode_plain(text)
        if (room := room - len(file)) < 0:
            break
        files.append(file)
    return [*first, *(token for file in reversed(files) for token in file), *last] if files else [], len(files)
