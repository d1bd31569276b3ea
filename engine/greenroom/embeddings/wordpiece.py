"""BERT's WordPiece tokenizer, as a GGUF header describes it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from greenroom.errors import UserError

_WORD_START = "\u2581"
_CONTROL = 3
_LONGEST_WORD = 100  # characters. A longer one is [UNK]
_DAMAGED = "The model's tokenizer is damaged ({}). Download the file again."


class WordPiece:
    """As in sentence-transformers, the text [SEP] is that token: some models expect it between a title and a body."""

    def __init__(self, metadata: Mapping[str, Any], vocab: int) -> None:
        keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        if (kind := str(keys.get("model", "none"))) != "bert":
            raise UserError(f"This embedding model's tokenizer ({kind:.40}) is not WordPiece. Choose another model.")
        tokens, types = keys.get("tokens"), keys.get("token_type")
        if not isinstance(tokens, Sequence) or isinstance(tokens, str) or not 0 < len(tokens) <= vocab:
            raise UserError(_DAMAGED.format(f"its tokens are not a list of up to {vocab} texts"))
        if not isinstance(types, np.ndarray) or len(types) != len(tokens):
            raise UserError(_DAMAGED.format("it does not give one type for each token"))

        def named(*roles: str, default: int) -> int:
            token = next((keys[key] for role in roles if (key := f"{role}_token_id") in keys), default)
            if not isinstance(token, int) or not 0 <= token < len(tokens):
                raise UserError(_DAMAGED.format(f"it has no {roles[0]} token"))
            return token

        self.cls, self.sep = named("cls", "bos", default=101), named("seperator", "eos", default=102)  # sic
        unknown = named("unknown", default=100)
        special = {self.cls, self.sep, unknown, *np.flatnonzero(types == _CONTROL).tolist()}
        pieces = [text if token in special else _as_published(text) for token, text in enumerate(tokens)]
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        lowercase = keys.get("normalizer.lowercase") is not False
        strip_accents = keys.get("normalizer.strip_accents", lowercase) is not False
        self._tokenizer = tokenizers.Tokenizer(
            models.WordPiece(vocabulary, unk_token=pieces[unknown], max_input_chars_per_word=_LONGEST_WORD)
        )
        self._tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
        self._tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._tokenizer.add_special_tokens([pieces[token] for token in sorted(special)])

    def encode(self, text: str, most: int) -> list[int]:
        """The first `most` tokens, without [CLS] and [SEP]. Of a long text it reads only as much as that takes."""
        enough = most + _LONGEST_WORD  # a cut changes only the pieces of its own word
        length = 8 * enough
        while True:
            ids: list[int] = self._tokenizer.encode_batch_fast([text[:length]], add_special_tokens=False)[0].ids
            if length >= len(text) or len(ids) >= enough:
                return ids[:most]
            length *= 4


def _as_published(piece: str) -> str:
    return piece[1:] if piece.startswith(_WORD_START) else f"##{piece}"
