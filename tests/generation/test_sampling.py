from collections import Counter

import numpy as np
import pytest

from greenroom.errors import EngineFault, UserError
from greenroom.generation.sampling import GREEDY, Sampler, Sampling, candidates, default_sampling, odds

FILTERS = [
    Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    for temperature in (0.3, 1.4)
    for top_k in (0, 1, 20, 2000)
    for top_p in (1.0, 0.9, 0.0)
    for min_p in (0.0, 0.05)
]


def random_logits(size, seed=0):
    return (np.random.default_rng(seed).standard_normal(size) * 3).astype(np.float32)


def probabilities(logits, sampling):
    ids, weights = candidates(logits, float(logits.max()), sampling)
    result = np.zeros(len(logits))
    result[slice(None) if ids is None else ids] = weights
    return result / result.sum()


@pytest.mark.parametrize("size", [300, 49155])
def test_filters_match_transformers(size):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    for seed, sampling in enumerate(FILTERS):
        logits = random_logits(size, seed)
        steps = [
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or size),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
        scores = torch.from_numpy(logits).double()[None]
        for step in steps:
            scores = step(None, scores)
        expected, found = scores.softmax(-1)[0].numpy(), probabilities(logits, sampling)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-30, err_msg=str(sampling))


def test_top_k_keeps_ties_and_finds_the_last_token():
    logits = np.zeros(5000, np.float32)
    logits[[7, 1031, 4999]] = 2, 2, 3
    assert np.flatnonzero(probabilities(logits, Sampling(top_k=2))).tolist() == [7, 1031, 4999]


def test_repetition_penalty_matches_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokens = [5, 9, 9, 40]
    sampler = Sampler(Sampling(temperature=0, repetition_penalty=1.3), tokens)
    for seed in range(30):
        logits = random_logits(50, seed)
        processor = transformers.RepetitionPenaltyLogitsProcessor(1.3)
        expected = processor(torch.tensor([tokens]), torch.tensor(logits)[None])[0].numpy()
        np.testing.assert_allclose(sampler.penalised(logits), expected, rtol=1e-6)
        tokens.append(sampler.sample(logits))
        assert tokens[-1] == expected.argmax()


def test_presence_and_frequency_count_the_reply_only():
    logits, replied = random_logits(20), Counter()
    sampling = Sampling(temperature=0, presence_penalty=0.5, frequency_penalty=0.25)
    sampler = Sampler(sampling, [int(logits.argmax())])
    for _ in range(40):
        expected = [logit - 0.25 * replied[token] - 0.5 * (replied[token] > 0) for token, logit in enumerate(logits)]
        token = sampler.sample(logits)
        assert token == np.argmax(expected)
        replied[token] += 1
    assert len(replied) > 2
    np.testing.assert_array_equal(logits, random_logits(20))


@pytest.mark.parametrize("top_k", [0, 4])
def test_samples_follow_the_probabilities(top_k):
    places, shares = [0, 1023, 1024, 2999], np.array([0.1, 0.4, 0.2, 0.3])
    logits = np.full(3000, -200, np.float32)
    logits[places] = np.log(shares)
    sampler = Sampler(Sampling(top_k=top_k, seed=1), [])
    sampled = Counter(sampler.sample(logits) for _ in range(4000))
    assert sorted(sampled) == places
    np.testing.assert_allclose([sampled[place] / 4000 for place in places], shares, atol=0.025)


def test_a_seed_repeats_and_another_differs():
    def tokens(seed):
        sampler = Sampler(Sampling(temperature=2, seed=seed), [])
        return [sampler.sample(random_logits(500)) for _ in range(20)]

    assert tokens(-3) == tokens(-3) != tokens(3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_k=5)])
def test_logits_that_are_not_finite_are_a_fault(value, sampling):
    logits = random_logits(3000)
    logits[2001] = value
    with pytest.raises(EngineFault, match="not finite"):
        Sampler(sampling, []).sample(logits)


@pytest.mark.parametrize("given", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 2}, {"top_k": -2}])
def test_values_out_of_range_are_refused(given):
    with pytest.raises(UserError, match=next(iter(given))):
        Sampling(**given)


def test_the_file_recommends_and_the_caller_overrides():
    recommended = {"temp": 1.0, "top_k": 20, "top_p": float(np.float32(0.8)), "min_p": "nonsense"}
    sampling = default_sampling({f"general.sampling.{key}": value for key, value in recommended.items()})
    assert sampling == Sampling(temperature=1.0, top_k=20, top_p=0.8)
    assert sampling.changed(temperature=0, top_k=None) == Sampling(temperature=0, top_k=20, top_p=0.8)


@pytest.mark.parametrize(
    ("architecture", "thinking", "plain"),
    [
        ("qwen4exp", Sampling(1.0, 20, 0.95), Sampling(0.7, 20, 0.8, presence_penalty=1.5)),
        ("qwen35moe", Sampling(1.0, 20, 0.95), Sampling(0.7, 20, 0.8, presence_penalty=1.5)),
        ("qwen3moe", Sampling(0.6, 20, 0.95), Sampling(0.7, 20, 0.8)),
        ("gpt-oss", Sampling(1.0, 0, 1.0), Sampling(1.0, 0, 1.0)),
    ],
)
def test_each_family_has_its_makers_values(architecture, thinking, plain):
    bare = {"general.architecture": architecture}
    repeating = bare | {"general.sampling.temp": thinking.temperature}
    for header in (bare, repeating):
        assert (default_sampling(header), default_sampling(header, thinking=False)) == (thinking, plain)
    assert default_sampling(bare | {"general.sampling.temp": 0.2}, thinking=False).temperature == 0.2
    assert plain.changed(temperature=0).presence_penalty == 0


def test_repeat_last_n_limits_the_prompts_share_of_the_penalty():
    sampler = Sampler(Sampling(repetition_penalty=2, repeat_last_n=2), [0, 1, 2])
    assert sampler.penalised(np.ones(4, np.float32)).tolist() == [1, 0.5, 0.5, 1]


def test_odds_are_the_log_softmax():
    logits = np.random.default_rng(0).standard_normal(5000, np.float32) * 9
    expected = logits.astype(np.float64) - np.logaddexp.reduce(logits.astype(np.float64))
    found = odds(logits, 7, 3)
    assert found.logprob == pytest.approx(expected[7], abs=1e-5)
    assert found.top == [(token, pytest.approx(expected[token], abs=1e-5)) for token in np.argsort(-logits)[:3]]


def test_a_bias_shifts_the_odds_before_the_temperature_and_a_ban_yields_only_to_a_grammar():
    logits = np.array([0, 0, 50], np.float32)
    sampler = Sampler(Sampling(temperature=2, seed=0, logit_bias={1: 2 * np.log(3), 2: -np.inf}), [])
    counts = np.bincount([sampler.sample(logits) for _ in range(2000)], minlength=3)
    assert counts[2] == 0 and counts[1] / 2000 == pytest.approx(0.75, abs=0.03)
    assert sampler.sample(logits, np.array([2])) == 2 and logits.tolist() == [0, 0, 50]
