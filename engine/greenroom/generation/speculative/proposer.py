"""Makes the drafts of one reply, and tells the policy how they fared."""

from time import perf_counter

from greenroom.backends.base import Backend
from greenroom.generation.inputs import embed_mtp
from greenroom.generation.speculative.policy import Policy
from greenroom.generation.speculative.prompt_lookup import Lookup
from greenroom.models.blocks import Model
from greenroom.planner.cuda_memory import MTP_VOCAB

_RECENT, _MOST_RARE = 64, 2  # with more tokens beyond the short head, its wrong guesses cost more than it saves


class Proposer:
    def __init__(self, model: Model, backend: Backend, policy: Policy, tokens: list[int], reply: int) -> None:
        """`tokens` has the reply's first token, and gets the others appended, at most `reply` in all."""
        self._model, self._backend, self._policy, self._tokens = model, backend, policy, tokens
        self._lookup, self._known = Lookup(tokens, reply), len(tokens) - 1
        self._guesses: list[int] = []  # the layer's, for the tokens from `_known` on. The last may have had no row
        self._reply_start = self._known
        policy.begin_reply()

    def drafts(self, most: int) -> list[int]:
        """For the tokens that follow the last one, which the model has not seen yet."""
        self._score()
        if count := self._policy.looks_up(self._lookup.match):
            return self._lookup.drafts(min(count, most))
        policy, guesses, token, position = self._policy, self._guesses, self._tokens[-1], self._known - 1
        recent = self._tokens[max(self._reply_start, self._known - _RECENT) :]
        short_head = sum(earlier >= MTP_VOCAB for earlier in recent) <= _MOST_RARE
        while (depth := len(guesses)) < most and policy.asks(depth):
            began = perf_counter()
            token, probability, _ = self._backend.draft(embed_mtp(self._model, token, position + depth), short_head)
            guesses.append(token)
            if not policy.keeps(depth, probability, perf_counter() - began):
                return guesses[:-1]
        return guesses

    def _score(self) -> None:
        tokens, lookup, policy = self._tokens, self._lookup, self._policy
        if self._guesses:  # a window's tokens end at its first wrong draft
            for depth, (guess, token) in enumerate(zip(self._guesses, tokens[self._known :], strict=False)):
                policy.scored_guess(depth, guess == token)
            self._guesses = []
        for _ in range(self._known, len(tokens)):
            match, right = lookup.match, lookup.advance()
            if match:
                policy.scored_match(match, right)
        self._known = len(tokens)
