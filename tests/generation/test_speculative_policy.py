"""The adaptive policy on a simulated clock. The real proposer runs, over an MTP layer whose accuracy is given."""

from collections import Counter
from random import Random
from statistics import mean
from types import SimpleNamespace

import pytest

from greenroom.generation.speculative.policy import AdaptivePolicy, Policy
from greenroom.generation.speculative.proposer import Proposer

DRAFT_MS = 0.35
CHEAP, DEAR, RUINOUS = ([3 + row_ms * row for row in range(8)] for row_ms in (0.3, 1.2, 3))
CLIFF = [3, 3.3, 3.6, 6.5, 6.8, 7.1, 7.4, 7.7]
STEPPED = [2.9, 3.8, 4.6, 5.0, 5.4, 5.8, 6.3, 6.7]


class Simulation:
    def __init__(self, monkeypatch, seed, step_ms, right, policy=None, noise=0.1, outliers=0.03):
        self.step_ms, self.right, self.pace = step_ms, right, 1.0
        self.wrong_ms = 0  # more, for each row that is rejected
        self.sizes = []
        self._rng, self._noise, self._outliers = Random(seed), noise, outliers
        self._policy = policy or AdaptivePolicy(True, 0)
        self._clock = self._spent = 0.0
        monkeypatch.setattr("greenroom.generation.speculative.proposer.perf_counter", lambda: self._clock)
        monkeypatch.setattr("greenroom.generation.speculative.proposer.embed_mtp", lambda _, token, position: position)

    def reply(self, length=256, text=None):
        """Milliseconds a token, without the noise. By default the text never repeats itself."""
        self._text = text or list(range(length + 2))
        tokens, self._spent = self._text[: -length or None], 0.0
        self._claims = [self.right(self._rng) if callable(self.right) else self.right for _ in self._text]
        self._right = [self._rng.random() < claim for claim in self._claims]
        proposer = Proposer(
            None, SimpleNamespace(draft=self._draft), self._policy, SimpleNamespace(tokens=tokens), length
        )
        while len(tokens) < len(self._text):
            began = self._clock
            drafts = proposer.propose(min(7, len(self._text) - len(tokens) - 1))
            self.sizes.append(rows := len(drafts) + 1)
            before = len(tokens)
            for draft in [*drafts, None]:
                tokens.append(self._text[len(tokens)])
                if draft != tokens[-1]:
                    break
            self._take(self.step_ms[rows - 1] + self.wrong_ms * (before + rows - len(tokens)))
            self._policy.record_step(rows, self._clock - began)
        return self._spent / length

    def _draft(self, sequence, position, short_head):
        self._take(DRAFT_MS)
        right = self._right[position + 1]
        claim = self._claims[position + 1] if callable(self.right) else 0.9  # else it tells nothing
        return self._text[position + 1] if right else -1, claim, None

    def _take(self, ms):
        self._spent += ms
        stall = self._rng.choice((2, 5, 30)) if self._rng.random() < self._outliers else 1
        self._clock += ms / 1000 * self.pace * stall * self._rng.lognormvariate(0, self._noise)


def best_ms(step_ms, right):
    return min((ms + n * DRAFT_MS) / sum(right**depth for depth in range(n + 1)) for n, ms in enumerate(step_ms))


@pytest.mark.parametrize("step_ms", [CHEAP, DEAR, RUINOUS, CLIFF])
@pytest.mark.parametrize("right", [0.3, 0.7, 0.9])
def test_it_comes_close_to_the_best_size_in_its_first_reply_and_stays_there(monkeypatch, step_ms, right):
    firsts, seconds = [], []
    for seed in range(12):
        simulation = Simulation(monkeypatch, seed, step_ms, right)
        firsts.append(simulation.reply())
        simulation.pace = 1.6  # as with a longer context
        seconds.append(simulation.reply())
    assert mean(firsts) < 1.1 * best_ms(step_ms, right)
    assert mean(seconds) < 1.05 * best_ms(step_ms, right)


@pytest.mark.parametrize("step_ms", [CHEAP, RUINOUS])
def test_a_layer_that_is_always_wrong_gets_no_row_and_hardly_any_time(monkeypatch, step_ms):
    simulation = Simulation(monkeypatch, 0, step_ms, 0)
    assert simulation.reply() < 3 * 1.006 and simulation.reply(2000) < 3 * 1.003
    assert set(simulation.sizes) == {1}


def test_it_follows_a_layer_that_fails_and_recovers(monkeypatch):
    for seed in range(5):
        simulation = Simulation(monkeypatch, seed, CHEAP, 0.8)
        simulation.reply(1000)
        simulation.right = 0
        simulation.reply()
        assert simulation.reply() < 3 * 1.01
        simulation.right = 0.8
        simulation.reply(400)
        assert simulation.reply(1000) < 1.1 * best_ms(CHEAP, 0.8)


def test_it_notices_when_rows_become_cheap(monkeypatch):
    for seed in range(5):
        simulation = Simulation(monkeypatch, seed, RUINOUS, 0.7)
        simulation.reply(500)
        simulation.step_ms = CHEAP
        simulation.reply(2000)
        assert simulation.reply(1000) < 1.1 * best_ms(CHEAP, 0.7)


def calibrated(rng):
    """A probability that is true. Their mean is 0.72."""
    return rng.uniform(*rng.choices([(0.97, 1), (0.5, 0.97), (0.05, 0.5)], [42, 31, 27])[0])


@pytest.mark.parametrize(("step_ms", "wrong_ms"), [(STEPPED, 0), (DEAR, 0), (DEAR, 1.5)])
def test_probabilities_that_tell_beat_every_fixed_size(monkeypatch, step_ms, wrong_ms):
    simulation = Simulation(monkeypatch, 0, step_ms, calibrated)
    simulation.wrong_ms = wrong_ms
    simulation.reply()
    fixed = min(best_ms([ms + 0.28 * wrong_ms * n for n, ms in enumerate(step_ms)], 0.72), step_ms[0])
    assert simulation.reply(4000) < 0.93 * fixed


def test_a_given_floor_holds_for_the_adaptive_policy_too(monkeypatch):
    simulation = Simulation(monkeypatch, 0, CHEAP, 1, AdaptivePolicy(True, min_p=0.95))
    simulation.reply()
    assert set(simulation.sizes) == {1}


def test_lookup_takes_over_from_the_layer_while_a_text_is_copied(monkeypatch):
    simulation = Simulation(monkeypatch, 0, CHEAP, 0.7)
    assert simulation.reply(800, [*range(800)] * 2) < 1.15 * CHEAP[7] / 8


def test_lookup_that_is_always_wrong_gets_no_row(monkeypatch):
    text = [token for count in range(300) for token in (*range(12), 100 + count)]
    simulation = Simulation(monkeypatch, 0, CHEAP, 0, AdaptivePolicy(False, 0))
    simulation.reply(3000, [token for count in range(900) for token in (0, 1, 2, 100 + count)])
    assert set(simulation.sizes) == {1}
    assert simulation.reply(3000, text) < 1.5


@pytest.mark.parametrize("rows", [2, 5, 8])
def test_a_given_size_is_kept_whatever_it_costs(monkeypatch, rows):
    simulation = Simulation(monkeypatch, 0, RUINOUS, 0, Policy(rows, True, 0))
    simulation.reply(100)
    assert Counter(simulation.sizes).most_common(1) == [(rows, 101 - rows)] and max(simulation.sizes) == rows
