"""Random conversations that go on, branch, are cut off and fail, each reply compared with a fresh run's."""

from itertools import islice
from threading import Event

import pytest

from greenroom.errors import EngineFault
from greenroom.generation.sampling import GREEDY, Sampling

SAMPLINGS = GREEDY, Sampling(top_k=5, top_p=0.9, seed=3), Sampling(temperature=0.8, repetition_penalty=1.2, seed=4)


def reply(engine, prompt, count, sampling=GREEDY, **options):
    """Each token with its logits' bytes."""
    return [(token.id, token.logits.tobytes()) for token in engine.generate(prompt, count, sampling, **options)]


def ids(said):
    return [token for token, _ in said]


def converse(rng, engine, fresh, requests, longest, words, break_soon, after_each):
    """`fresh` neither drafts nor caches. `break_soon(steps)` makes a step of `engine` fail, and None calls that off."""

    def text(most):
        return rng.choices(range(words), k=rng.randint(1, most))

    known = [(text(longest), [])]
    for _ in range(requests):
        asked, said = rng.choice(known[-rng.choice((1, 4, len(known))) :])
        whole, new = asked + said, text(rng.choice((1, 10, longest // 4)))
        prompt = rng.choice(
            [
                *[whole + new] * 3,
                whole,
                asked,
                asked[:-2] + new,
                whole[: rng.randint(0, len(whole))] + new,
                whole[: rng.randint(1, len(whole))],
                text(rng.choice((10, longest))),
            ]
        )[: engine.settings.max_context - 1]
        count, sampling, preamble = rng.randint(1, 14), rng.choice(SAMPLINGS), rng.randint(0, len(prompt))
        expected = reply(fresh, prompt, count, sampling)
        said = _interrupted(rng, engine, (prompt, count, sampling), preamble, break_soon)
        assert said == expected[: len(said)]
        if len(said) < len(expected) and rng.random() < 0.5:
            assert reply(engine, prompt, count, sampling) == expected
        known.append((prompt, ids(said)))
        after_each()


def _interrupted(rng, engine, request, preamble, break_soon):
    how = rng.choice(["not"] * 7 + ["in the prefill", "in the reply", "closed", "left open"] * 2 + ["fault"])
    cancel, left, said = Event(), rng.randint(0, 5), []

    def tick(*_):
        nonlocal left
        if (left := left - 1) < 0:
            cancel.set()

    options = {"progress": tick} if how == "in the prefill" else {}
    tokens = engine.generate(*request, cancel=cancel, preamble=lambda: preamble, **options)
    break_soon(left if how == "fault" else None)
    try:
        for token in islice(tokens, left if how in ("closed", "left open") else None):
            said.append((token.id, token.logits.tobytes()))
            if how == "in the reply":
                tick()
    except EngineFault:
        if how != "fault":
            raise
    break_soon(None)
    if how == "closed":
        tokens.close()
    if how == "not" and len(said) < min(request[1], engine.settings.max_context - len(request[0])):
        pytest.fail("the reply ended early")
    return said
