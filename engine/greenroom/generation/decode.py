"""The loop of decode windows. All of it lies between two windows, where the card waits."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from threading import Event
from time import perf_counter

import numpy as np

from greenroom.backends.base import Backend, Floats, StepOutput
from greenroom.experts.counters import Counters
from greenroom.generation.guide import Guide
from greenroom.generation.inputs import embed
from greenroom.generation.sampling import Sampler
from greenroom.generation.speculative.policy import Policy
from greenroom.generation.speculative.proposer import Proposer
from greenroom.generation.steering import Steering
from greenroom.kvcache.prompt_cache import NoCache
from greenroom.models.blocks import Model
from greenroom.settings import MAX_STEP_ROWS, Settings


class Token:
    __slots__ = ("_output", "_row", "_scale", "id")

    def __init__(self, output: StepOutput, row: int, scale: float) -> None:
        self.id = 0
        self._output, self._row, self._scale = output, row, scale

    @property
    def logits(self) -> Floats:
        """(vocab,), before penalties and temperature. Ask before the next token, and only if needed: a card must
        send them."""
        logits: Floats = self._output.logits()[self._row]
        return logits if self._scale == 1 else logits * np.float32(self._scale)


@dataclass
class DecodeLoop:
    """One reply. Each token is chosen just as without drafts, and a draft only decides whether the next row counts."""

    model: Model
    settings: Settings
    backend: Backend
    cache: NoCache
    policy: Policy | None  # None: no drafts
    counters: Counters
    tokens: list[int]  # the prompt, to which the reply is appended
    sampler: Sampler
    guide: Guide | None
    steering: Steering | None

    def run(self, output: StepOutput, count: int, stop_tokens: Collection[int], cancel: Event) -> Iterator[Token]:
        """At most `count` tokens. The first comes from the last row of `output`."""
        tokens, cache, policy, end = self.tokens, self.cache, self.policy, len(self.tokens) + count
        yield self._choose(output, len(output.drawn) - 1)
        drafter, reach = None, (self.settings.spec or MAX_STEP_ROWS)
        while len(tokens) < end and tokens[-1] not in stop_tokens and not cancel.is_set():
            position, most = len(tokens) - 1, min(reach, end - len(tokens))
            cache.claim(position + most)
            if policy and not drafter:  # only now, so that the first token does not wait for its index
                drafter = Proposer(self.model, self.backend, policy, tokens, count)
            began = perf_counter()
            drafts = drafter.drafts(most - 1) if drafter else []
            output = self._window(position, drafts)
            if policy:
                policy.timed_window(len(drafts) + 1, perf_counter() - began)
                self.counters.drafts_offered += len(drafts)
            for row in range(len(drafts) + 1):
                token = self._choose(output, row)
                cache.reached(position + 1, position + row + 1)
                accepted = row < len(drafts) and token.id == drafts[row]
                self.counters.drafts_accepted += accepted
                yield token
                if not accepted or token.id in stop_tokens or cancel.is_set():
                    break

    def _window(self, position: int, drafts: list[int]) -> StepOutput:
        tokens, rows = self.tokens, len(drafts) + 1
        tokens += drafts
        step = embed(self.model, tokens, position, position + rows)
        del tokens[position + 1 :]
        fill_masks = partial(self.guide.fill_masks, drafts) if self.guide else None
        return self.backend.decode(step, self.sampler.draws(drafts, fill_masks))

    def _choose(self, output: StepOutput, row: int) -> Token:
        token, guide, steering = Token(output, row, self.model.logit_scale), self.guide, self.steering
        allowed = steering.allowed() if steering and not guide else None
        if (drawn := output.drawn[row]) is None or allowed is not None:
            token.id = self.sampler.pick(token.logits, guide.allowed() if guide else allowed)
        else:
            token.id = drawn
            self.sampler.accept(drawn)
        if steering:
            token.id = steering.steer(token.id)
            self.sampler.amend(token.id)
        if guide:
            guide.accept(token.id)
        self.tokens.append(token.id)
        return token
