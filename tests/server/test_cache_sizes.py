"""Fresh prompts around `--short-read` and past `--prefill` give the right tokens, however many experts are cached."""

import os

import numpy as np
import pytest

from greenroom.generation.engine import Engine
from greenroom.generation.loading import fitting_plan, open_model
from greenroom.generation.reply import Reply
from greenroom.generation.sampling import GREEDY
from greenroom.progress import silent
from tests.support.commands import greenroom_json, server_process
from tests.support.feeding import ACCURACY_BAR, mean_kl, reference_logits
from tests.support.tiny import write_tiny

LENGTHS = (63, 64, 65, 354)
REPLY = 12
CACHES = ("all", "all but one", "few")
SHAPE = {"max_context": 512, "prefill": 128, "pool_workers": 2, "spec": 3}  # the governor's rows depend on timing
GPU = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]
LAUNCHES = [("cpu", "0"), pytest.param("cuda", "0", marks=GPU), pytest.param("cuda", "1", marks=GPU)]


def prompt(length):
    return np.random.default_rng(length).integers(0, 256, length).tolist()


def overrides(model, device, cache):
    slots = {"all": model.expert_count, "all but one": model.expert_count - 1, "few": 3}[cache]
    return {"device": device, "expert_cache": slots, **SHAPE}


def flags(given):
    return [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", value)]


def run(opened, given, length):
    """A fresh engine's tokens, logits, text and counters."""
    with Engine(opened.file, fitting_plan(opened.model, given).settings) as engine:
        reply = Reply.unparsed(opened.tokenizer)
        tokens = engine.generate(prompt(length), REPLY, GREEDY, reply.stop_tokens)
        ids, rows = zip(*((token.id, token.logits.copy()) for token in tokens), strict=True)
        text = "".join(delta.text for delta in reply.stream(ids))
        return reply.token_ids, np.stack(rows), text, engine.counters


@pytest.fixture(scope="module")
def opened(tiny_qwen):
    return open_model(str(tiny_qwen), silent)


@pytest.fixture(scope="module")
def fully_cached(opened):
    """The runs that all others must equal, by device and prompt length."""
    runs = {}

    def look_up(device, length):
        if (device, length) not in runs:
            runs[device, length] = run(opened, overrides(opened.model, device, "all"), length)
        return runs[device, length]

    return look_up


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("sizes", "near_tie"), [({}, 0.5), ({"experts": 4, "index_budget": 512}, 0.1)], ids=["tiny", "nothing to choose"]
)
def test_the_tokens_are_those_of_the_reference(device, sizes, near_tie, tmp_path):
    """Each token is the reference's, or within `near_tie` logits of it. A token at random is about 4 away.

    Rounding alone moves a logit by under 0.1. Where it tips a tie in the router or the indexer, a few tenths: hence
    the second model, which uses every expert and every block. The reference is fed the engine's tokens, so that one
    near tie does not part the two for good.
    """
    opened = open_model(str(write_tiny(tmp_path / "tiny.gguf", "qwen4exp", **sizes)), silent)
    runs = [run(opened, overrides(opened.model, device, "all"), length) for length in LENGTHS]
    ids, logits = (np.concatenate([each[part] for each in runs]) for part in (0, 1))
    truth = np.concatenate(
        [
            reference_logits(opened.model, prompt(length) + each[0])[length - 1 : -1]
            for length, each in zip(LENGTHS, runs, strict=True)
        ]
    )
    shortfalls = truth.max(1) - truth[range(len(ids)), ids]
    assert mean_kl(truth, logits) <= ACCURACY_BAR
    assert shortfalls.max() <= near_tie
    assert np.mean(shortfalls == 0) >= 0.75


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache", CACHES[1:])
@pytest.mark.parametrize("length", LENGTHS)
def test_the_cache_size_changes_no_bit(opened, fully_cached, device, cache, length):
    ids, logits, _, counters = run(opened, overrides(opened.model, device, cache), length)
    expected_ids, expected_logits, _, all_cached = fully_cached(device, length)
    assert ids == expected_ids
    assert logits.tobytes() == expected_logits.tobytes()
    assert counters.expert_lookups == all_cached.expert_lookups > 0
    assert cache != "few" or counters.cpu_experts + counters.pcie_fetches > counters.cache_hits


@pytest.mark.parametrize(("device", "blocking"), LAUNCHES)
@pytest.mark.parametrize("cache", CACHES)
def test_one_server_answers_them_one_after_another(opened, fully_cached, device, blocking, cache):
    given = overrides(opened.model, device, cache)
    with server_process(opened.file.path, *flags(given), env=os.environ | {"CUDA_LAUNCH_BLOCKING": blocking}) as server:
        for length in (*LENGTHS, *reversed(LENGTHS)):
            ids, _, text, _ = fully_cached(device, length)
            _, answer = server.ask("/v1/completions", {"prompt": prompt(length), "max_tokens": REPLY, "temperature": 0})
            assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == (text, len(ids)), length
        assert server.stats()["settings"].items() >= given.items()


@pytest.mark.parametrize(("device", "blocking"), LAUNCHES)
def test_the_command_gives_the_same_logits(opened, fully_cached, device, blocking, tmp_path):
    given, saved = overrides(opened.model, device, "all but one"), tmp_path / "logits é.npy"
    result = greenroom_json(
        *("generate", opened.file.path, "--prompt-ids", ",".join(map(str, prompt(354))), "--max-tokens", REPLY),
        *("--temperature", 0, "--save-logits", saved, *flags(given)),
        env=os.environ | {"CUDA_LAUNCH_BLOCKING": blocking},
    )
    ids, logits, text, _ = fully_cached(device, 354)
    assert (result["token_ids"], result["text"]) == (ids, text)
    np.testing.assert_array_equal(np.load(saved), logits, strict=True)
    assert result["settings"].items() >= given.items()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("absent", [0, 1, 32])
def test_the_cache_holds_exactly_what_was_asked(opened, device, absent):
    """With a static cache, one expert too few shows as misses, on a prompt that asks for every expert."""
    model = opened.model
    given = {**SHAPE, "device": device, "expert_cache": model.expert_count - absent, "adapt_swaps": 0}
    counters = run(opened, {**given, "short_read": 512, "pcie_frac": 0, "foresight_slots": 0}, 354)[3]
    assert counters.cache_hits + counters.cpu_experts == counters.expert_lookups
    assert counters.cache_hits > 0
    assert (counters.cpu_experts > 0) == (absent > 0)
