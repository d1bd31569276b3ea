"""A loaded embedding model: from a text to its tokens, within the limits, and from those to a vector."""

from collections.abc import Mapping, Sequence

import numpy as np

from greenroom.backends.base import Floats
from greenroom.embeddings.encoder import Encoder
from greenroom.embeddings.wordpiece import WordPiece
from greenroom.errors import EngineFault, PromptTooLong, UserError
from greenroom.hardware.probe import probe
from greenroom.hub.pull import load_complete_bert
from greenroom.native import Pool
from greenroom.planner.overrides import checked_values
from greenroom.progress import Progress, silent
from greenroom.settings import SPECS, Settings
from greenroom.weights.gguf import GgufFile

MAX_CHARACTERS = 2**20
"""In one input, even if it is truncated."""

_MOST_THREADS = 8  # between the products numpy works alone, so more would mostly spin
_OBEYED = "max_context", "pool_workers", "cpu_isa"


class Embedder:
    """Any thread may tokenise, and one at a time may embed. Each input runs alone, so no other changes its vector."""

    def __init__(
        self, file: GgufFile, overrides: Mapping[str, object], progress: Progress = silent, alias: str | None = None
    ) -> None:
        self.file = file
        self.model = model = load_complete_bert(file, progress)
        self.name = alias or model.name
        self.tokenizer = WordPiece(file.metadata, model.embedding.rows)
        given = checked_values(overrides)
        obeyed = {"max_context": model.trained_length} | {name: given[name] for name in _OBEYED if name in given}
        if "pool_workers" not in obeyed:
            obeyed["pool_workers"] = min(probe().performance_cores, _MOST_THREADS)
        self.settings = Settings(**obeyed)  # type: ignore[arg-type]
        if self.settings.max_context > model.positions.rows:
            raise UserError(f"--max-context is more than the {model.positions.rows} tokens that this model allows.")
        ignored = [it.flag for it in SPECS if it.name not in obeyed and given.get(it.name, "cpu") != "cpu"]
        self.notices = [f"An embedding model runs on the CPU, and ignores {', '.join(ignored)}."] if ignored else []
        self._pool = Pool(self.settings.pool_workers, self.settings.cpu_isa)
        self._encoder = Encoder(model, self._pool)

    def tokens(self, given: str | Sequence[int], truncate: bool, name: str = "The input") -> list[int]:
        """From [CLS] to [SEP]. Token ids get those two if they lack them. Errors call the input `name`."""
        context, first, last = self.settings.max_context, self.tokenizer.cls, self.tokenizer.sep
        if isinstance(given, str):
            if len(given) > MAX_CHARACTERS:
                raise UserError(f"{name} has more than {MAX_CHARACTERS:,} characters. Split it.")
            ids = self.tokenizer.encode(given, context)
        else:
            if not all(0 <= token < self.model.embedding.rows for token in given):
                raise UserError(
                    f"{name} has token ids outside this model's vocabulary, so they are another tokenizer's. "
                    "Send text. In LangChain, set check_embedding_ctx_length=False."
                )
            ids = list(given)
            ids = ids[ids[:1] == [first] : len(ids) - (ids[-1:] == [last])]
        if len(ids) + 2 > context and not truncate:
            positions = self.model.positions.rows
            longer = f", or serve it alone with --max-context {positions}" if context < positions else ""
            message = f'{name} has more than the context\'s {context} tokens. Split it, or send "truncate": true'
            raise PromptTooLong(f"{message}{longer}.", len(ids) + 2, context)
        return [first, *ids[: context - 2], last]

    def embed(self, tokens: Sequence[int]) -> Floats:
        """The pooled vector, before it is normalised."""
        with np.errstate(all="ignore"):
            vector = self._encoder.pooled(tokens)
        for mapping in self.file.mappings:
            mapping.check()
        if not np.isfinite(vector).all():
            raise EngineFault(f"The model's vector is not finite. {self.file.path} may be damaged: download it again.")
        return vector

    def close(self) -> None:
        self._pool.close()


def normalized(vector: Floats) -> Floats:
    """Of length 1, unless it is all zeros."""
    unit: Floats = (vector / (np.sqrt(np.square(vector, dtype=np.float64).sum()) or 1)).astype(np.float32)
    return unit
