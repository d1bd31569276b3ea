"""Masks the tokens that a grammar forbids. llguidance is imported by the first request that needs it."""

import re
from collections.abc import Collection, Mapping, Sequence
from threading import Lock
from typing import TYPE_CHECKING, Literal

import numpy as np

from greenroom.backends.base import Bitmasks
from greenroom.chat.tokenizer import Tokenizer
from greenroom.errors import UserError
from greenroom.generation.sampling import Ids

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Source = Literal["schema", "grammar"]
"""What the user wrote: a JSON schema, or GBNF."""


class Guide:
    """The state of one reply in its grammar."""

    def __init__(self, matcher: "LLMatcher", stop_tokens: Collection[int], source: Source) -> None:
        self._matcher, self._stop_tokens, self._source = matcher, stop_tokens, source
        self.allowed()  # some faults of a schema show only now

    def allowed(self) -> Ids:
        """The tokens that may come next."""
        bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            cause = _cause(self._matcher.get_error())
            raise UserError(f"The {self._source} cannot be enforced ({cause}). Simplify it.")
        return np.flatnonzero(np.frombuffer(bias, np.uint8) != 0)

    def fill_masks(self, drafts: Sequence[int], masks: Bitmasks) -> int:
        """A row for the next token, and one for the token after each draft, up to the first that cannot be followed.

        Returns how many rows that makes. An error ends them too: `allowed` reports it.
        """
        matcher, rows, consumed = self._matcher, 0, 0
        for mask, draft in zip(masks, (*drafts, None), strict=True):
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if matcher.is_error():
                break
            rows += 1
            if draft is None or draft in self._stop_tokens or not mask.item(draft // 32) >> draft % 32 & 1:
                break
            consumed += matcher.consume_token(draft)
        matcher.rollback(consumed)
        return rows

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def after(self, tokens: Sequence[int]) -> "Guide | None":
        """A copy that has taken in these tokens, if they are allowed."""
        matcher = self._matcher.deep_copy()
        return Guide(matcher, self._stop_tokens, self._source) if matcher.consume_tokens(list(tokens)) else None

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._stop_tokens, self._source)


def _cause(error: str) -> str:
    """llguidance quotes the grammar, and of a pattern's fault it says first only that there is one."""
    first = error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    if detail := re.search(r"^error: (.*)", error, re.MULTILINE):
        return f"a pattern: {detail[1][:300]}"
    return "no value fits it" if first.startswith("NoExtension") else first[:300]


class GuideFactory:
    """Makes the guides of one model. Any thread may ask."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_tokens: Collection[int], tags: Collection[str]) -> None:
        """A grammar spells `tags` as text, even if they are control tokens."""
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._stop_tokens = sorted(stop_tokens)
        self._tags = {token: tag for tag in tags if (token := tokenizer.special(tag)) is not None}
        self._lock = Lock()
        self._index: LLTokenizer | None = None

    def guide(self, grammar: str, source: Source = "schema") -> Guide:
        """A stranger's grammar must pass `GrammarChecker` first."""
        import llguidance

        if not self._stop_tokens:
            raise UserError(f"This model has no token that ends a reply, so none can be held to a {source}.")
        with self._lock:
            if self._index is None:
                words = _Vocabulary(self._tokenizer, self._vocab, self._stop_tokens, self._tags)
                self._index = llguidance.LLTokenizer(llguidance.TokenizerWrapper(words), eos_token=self._stop_tokens)
        return Guide(llguidance.LLMatcher(self._index, grammar, log_level=0), self._stop_tokens, source)


class _Vocabulary:
    """A tokenizer as llguidance wants one."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_tokens: list[int], tags: Mapping[int, str]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = stop_tokens[0], None
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab)]
        for token in (*tokenizer.special_tokens, *stop_tokens):
            self.tokens[token] = tags.get(token, "").encode()
        self.special_token_ids = [token for token, data in enumerate(self.tokens) if not data]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token
        self._bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that the grammar forces. They must spell exactly that, unnormalised."""
        tokens = self._tokenizer.encode(text.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._bytes[byte] for byte in text]
