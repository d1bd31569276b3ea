"""The interface between generation and a backend."""

from collections import abc
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.counters import Counters, ExpertMap
from greenroom.kvcache.sequence import Sequence
from greenroom.models.tower_blocks import Tower
from greenroom.vision.patches import Patches

Floats = NDArray[np.float32]
Bitmasks = NDArray[np.int32]
"""(rows, words): a set bit for each token that may come next, from the lowest bit on."""

Result = TypeVar("Result")
OwnSequence = TypeVar("OwnSequence", bound=Sequence)


@dataclass(slots=True)
class ModelInput:
    """Consecutive tokens, already embedded. The caller keeps `position + rows` within `max_context`."""

    position: int  # of the first
    embeddings: Floats  # (rows, hidden), with the model's embedding scale applied
    table_rows: Floats | None  # (rows, `Model.table_width`), unless that is 0
    ahead: NDArray[np.int32] | None = None
    """(rows,): how many later rows each sees in bidirectional attention. Only a prefill has any, within each chunk."""
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        self.rows = len(self.embeddings)
        if self.ahead is not None and self.ahead[-1]:  # the kernels trust this
            raise ValueError("A pass cannot end inside an image whose tokens see each other")

    def chunks(self, rows: int) -> list["ModelInput"]:
        """Of at most `rows` tokens each."""
        cuts = (slice(first, first + rows) for first in range(0, self.rows, rows))
        chunks = []
        for cut in cuts:
            table_rows = None if self.table_rows is None else self.table_rows[cut]
            ahead = None if self.ahead is None else self.ahead[cut]
            chunks.append(ModelInput(self.position + cut.start, self.embeddings[cut], table_rows, ahead))
        return chunks


@dataclass(frozen=True, eq=False)
class Penalties:
    """One object lasts for a whole reply, so that a backend need only count what `reply` has gained."""

    repetition: float
    presence: float  # this and the next are in units of the backend's own logits
    frequency: float
    prompt: NDArray[np.intp]  # its distinct tokens
    reply: list[int]  # only ever appended to


class SamplingMetadata(NamedTuple):
    """How to sample each row's next token, by the rules of `generation.sampling`."""

    uniforms: abc.Sequence[float]  # a random number in [0, 1) for each row
    temperature: float = 0.0  # of the backend's own logits. 0 is greedy, and the three filters then have no effect
    top_k: int = 1  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: Penalties | None = None
    drafts: abc.Sequence[int] = ()  # a row's penalties also count as many of these as there are rows before it
    fill_masks: Callable[[Bitmasks], int] | None = None
    """A grammar's. It says how many rows it has filled, and the others are left to the caller. It may be slow."""


class StepInput(NamedTuple, Generic[OwnSequence]):
    """One sequence's rows in a decode step: a token and its drafts."""

    sequence: OwnSequence
    inputs: ModelInput
    sampling: SamplingMetadata | None = None


class StepOutput(NamedTuple):
    """Of one sequence's rows. It is valid until the backend's next pass or draft."""

    logits: Callable[[], Floats]  # (rows, vocab). On a GPU, the first call copies them to the host
    sampled: abc.Sequence[int | None]  # by row. None leaves the row to the caller, as for logits that are not finite


class DraftToken(NamedTuple):
    """The MTP layer's likeliest token. Logits that are not finite give any valid token, with a probability of 0."""

    token: int
    probability: float
    logits: Callable[[], Floats]  # (vocab,), valid until the next pass or draft. Only comparisons need them


Prefilling = Generator[float, None, Callable[[], Floats]]
"""Yields the share of the work that is done, between layers. It returns what gives the last token's logits, (vocab,),
until the next pass. Closing it leaves the sequence as after a pass that failed."""

Encoding = Generator[float, None, Floats]
"""Likewise for a vision tower. It returns a tile's rows, (tokens, hidden)."""


def finished(work: Generator[float, None, Result]) -> Result:
    """Runs a prefill or an encoding to its end."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: Result = end.value
            return result


class Backend(Protocol[OwnSequence]):
    """A loaded model. All that belongs to one conversation is in a `Sequence`. One thread at a time may use them.

    A *pass* is a prefill or a decode step, and starts at its sequence's position. Logits come before
    `Model.logit_scale`.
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
    def gpus(self) -> list[dict[str, Any]]:
        """Each stage's GPU, layers, slots and counters, as JSON. Another thread may read them."""

    def new_sequence(self) -> OwnSequence:
        """An empty one, for the caller to close. CUDA refuses more than `Settings.parallel` at a time."""

    def prefill(self, sequence: OwnSequence, inputs: ModelInput) -> Prefilling:
        """Runs and commits part of a prompt: one chunk of up to `Settings.prefill` tokens, or on a GPU any number.

        While it is suspended, other sequences may have steps and drafts. So may one other prefill run, from its start
        to its end, if it has at most half as many rows as this one and as a chunk.
        """

    def encode_image(self, tower: Tower, patches: Patches) -> Encoding:
        """Runs the vision tower on one tile. It borrows memory as a prefill does, and so until `end_prefill`.

        It may not start while a prefill is suspended. While it is, other sequences may have steps and drafts, and on
        the CPU prefills.
        """

    def end_prefill(self) -> None:
        """The prompt's last chunk is done, or was cancelled: the expert cache gets back what the prefill borrowed."""

    def synchronize(self) -> None:
        """Waits for the work that a suspended prefill has queued on the device."""

    def decode(self, batch: abc.Sequence[StepInput[OwnSequence]]) -> list[StepOutput]:
        """A step of 1 to `MAX_STEP_ROWS` rows in all. A row's bits depend on its own sequence alone."""

    def commit(self, sequence: OwnSequence, accepted: int) -> None:
        """Ends a sequence's step. Its first `accepted` rows, at least one, join it. The others leave no trace."""

    def draft(self, sequence: OwnSequence, inputs: ModelInput, short_head: bool = False) -> DraftToken:
        """The MTP layer's draft of the token after the one in `inputs`, which needs no n-gram rows.

        That one stands at the sequence's position, which may not be 0, or just after the last draft, for at most
        `MAX_STEP_ROWS - 1` in a row. Drafts change nothing for the passes that follow.
        With `short_head` a backend may score only the vocabulary's first tokens, and then has only their logits.
        """

    def expert_map(self) -> ExpertMap | None:
        """Where each expert is and how much it is used, or None without an expert tier. Another thread may call it."""

    def describe(self) -> dict[str, Any]:
        """The state of the tier and the device, as JSON, for a diagnostic dump. It must work after a fault."""

    def close(self) -> None:
        """Stops the threads and frees the memory."""
