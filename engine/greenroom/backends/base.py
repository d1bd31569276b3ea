"""What the rest of the engine asks of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.counters import Counters, ExpertMap
from greenroom.kvcache.device_state import SequenceMemory

Floats = NDArray[np.float32]
Bitmasks = NDArray[np.int32]
"""(rows, words): a set bit for each token that may come next, from the lowest bit on."""


@dataclass(frozen=True)
class ModelInput:
    """Consecutive tokens, already embedded. The caller keeps `position + rows` within `max_context`."""

    position: int  # of the first
    embeddings: Floats  # (rows, hidden), with the model's embedding scale applied
    ngram_rows: Floats | None  # (rows, heads * row width), when the model has an n-gram table

    @property
    def rows(self) -> int:
        return len(self.embeddings)

    def parts(self, rows: int) -> list["ModelInput"]:
        """Of at most `rows` tokens each."""
        cuts = (slice(first, first + rows) for first in range(0, self.rows, rows))
        ngram = self.ngram_rows
        return [
            ModelInput(self.position + c.start, self.embeddings[c], None if ngram is None else ngram[c]) for c in cuts
        ]


@dataclass(frozen=True, eq=False)
class Penalties:
    """One object lasts for a whole reply, so that a backend need only count what `reply` has gained."""

    repetition: float
    presence: float  # this and the next are in units of the backend's own logits
    frequency: float
    prompt: NDArray[np.intp]  # its distinct tokens
    reply: list[int]  # only ever appended to


@dataclass(frozen=True)
class SamplingMetadata:
    """How to draw each row's next token, by the rules of `generation.sampling`."""

    uniforms: Sequence[float]  # a random number in [0, 1) for each row
    temperature: float = 0.0  # of the backend's own logits. 0 is greedy, and the three filters then have no effect
    top_k: int = 1  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: Penalties | None = None
    drafts: Sequence[int] = ()  # a row's penalties also count as many of these as there are rows before it
    fill_masks: Callable[[Bitmasks], int] | None = None
    """A grammar's. It says how many rows it has filled, and the others are left to the caller. It may be slow."""


class StepOutput(NamedTuple):
    """Of a window, and valid until the next step or draft."""

    logits: Callable[[], Floats]  # (rows, vocab). On a card, the first call fetches them
    drawn: Sequence[int | None]  # by row. None leaves the row to the caller, as for logits that are not finite


class DraftToken(NamedTuple):
    """A draft layer's likeliest token. Logits that are not finite give any valid token, with a probability of 0."""

    token: int
    probability: float
    logits: Callable[[], Floats]  # (vocab,), valid until the next step or draft. Only comparisons need them


def carry_on(done: float) -> None:
    """For a read that nobody watches or cancels."""


class Backend(Protocol):
    """A loaded model and the state of one sequence. One thread at a time may use it.

    A step starts where the last one ended, or after any row of the last window: the rows behind that are rejected,
    and leave no trace. A step at position 0 begins a new sequence, also after one that failed.
    Logits come before `Model.logit_scale`.
    """

    @property
    def counters(self) -> Counters:
        """Totals since loading. Another thread may read them."""

    @property
    def notices(self) -> list[str]:
        """What did not go as the settings asked and was worked around, in sentences for the user."""

    @property
    def cache_slots(self) -> int:
        """How many the cache has now: fewer than `expert_cache` while a prefill or another program needs the VRAM."""

    @property
    def sequence(self) -> SequenceMemory | None:
        """The sequence's state, for a prompt cache to save and put back. None if this backend cannot offer it."""

    def decode(self, step: ModelInput, draws: SamplingMetadata | None = None) -> StepOutput:
        """Decode 1 to `MAX_STEP_ROWS` tokens. A row's bits never depend on the number of rows."""

    def prefill(self, step: ModelInput, after_layer: Callable[[float], None] = carry_on) -> Callable[[], Floats]:
        """Read part of a prompt: up to `prefill` tokens, or on a card any number, in chunks of that many.

        The result gives the last token's logits, (vocab,), until the next step. A card calls `after_layer` with the
        share of the work that is done. That may raise, which leaves the running state as after a step that failed.
        """

    def end_prefill(self) -> None:
        """The prompt's last batch is done, or was given up: the cache gets back what the read borrowed."""

    def draft(self, step: ModelInput, short_head: bool = False) -> DraftToken:
        """The draft layer's guess of the token after this step's one token, which needs no n-gram rows.

        The step stands where the next step could, position 0 apart, or just after the last draft, for at most
        `WINDOW_ROWS - 1` in a row. Drafts change nothing for the steps that follow, from that first position on.
        With `short_head` a backend may score only the vocabulary's first tokens, and then has only their logits.
        """

    def expert_map(self) -> ExpertMap | None:
        """Where each expert is and how much it is wanted, or None without a tier. Another thread may call it."""

    def describe(self) -> dict[str, Any]:
        """The state of the tier and the device, as JSON, for a diagnostic dump. It must work after a fault."""

    def close(self) -> None:
        """Stop the threads and free the memory."""
