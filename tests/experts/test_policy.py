from collections import OrderedDict
from functools import partial
from itertools import combinations

import numpy as np
import pytest

from benchmarks import online_bound, replay, replay_tier
from greenroom.experts.policy import USED_AGAIN, DecayedLfu
from greenroom.settings import Settings

DEFAULTS = Settings()


def ids(*experts):
    return np.array(experts, np.int64)


def all_but(count, cached):
    return ~np.isin(np.arange(count), cached)


def run(usage, steps):
    for experts in steps:
        usage.note(ids(*experts))
        usage.age()
    return usage


def random_trace(seed, tokens, layers, per_layer, used):
    routed = np.random.default_rng(seed).random((tokens, layers, per_layer)).argsort()[..., :used]
    return replay.Trace((routed + np.arange(layers)[:, None] * per_layer).reshape(tokens, -1), layers, per_layer)


@pytest.mark.parametrize("share", replay.SHARES)
@pytest.mark.parametrize("name", replay.TRACES)
def test_hits_at_least_as_often_as_lru_with_fewer_copies(name, share):
    trace = replay.named_trace(name)
    slots, limit = trace.slots(share), round(DEFAULTS.adapt_swaps * trace.scale)
    usage = DecayedLfu(trace.layers, trace.per_layer, DEFAULTS.adapt_decay)
    hits, swaps = (values[trace.counted].mean() for values in replay.replay_policy(trace, usage, slots, limit, 2))
    assert hits >= replay.replay_better_lru(trace, slots, 2)
    assert replay.replay_fetching(trace, slots) >= (lru := replay.replay_better_lru(trace, slots))
    assert swaps < (1 - lru) * trace.experts.shape[1]


ROUTE_TRACE = """\
# route_trace v1
# model=m.gguf arch=qwen3moe n_layer=3 n_expert=16 n_expert_used=2
turn,phase,step,layer,slot,expert,weight,residency,expert_bytes
0,0,0,1,0,9,0.5,0,8
0,1,9,1,1,4,0.4,0,8
0,1,9,1,0,3,0.6,1,0
0,1,9,2,0,5,nan,0,8
0,1,9,2,1,0,nan,0,8
1,1,2,1,0,1,0.6,0,8
1,1,2,1,1,3,0.4,1,0
1,1,2,2,0,7,0.6,0,8
1,1,2,2,1,5,0.4,1,0
"""


def test_a_route_trace_gives_its_decode_steps_in_order(tmp_path):
    (path := tmp_path / "route.csv").write_text(ROUTE_TRACE)
    trace = replay.load_trace(path)
    assert (trace.experts.tolist(), trace.layers, trace.per_layer) == ([[3, 4, 21, 16], [1, 3, 23, 21]], 2, 16)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("n_expert=16", "", "needs n_expert"), (",slot,", ",rank,", "slot"), ("1,1,2,2,1,5,0.4,1,0\n", "", "lacks")],
)
def test_a_route_trace_with_something_missing_is_refused(tmp_path, old, new, cause):
    (path := tmp_path / "route.csv").write_text(ROUTE_TRACE.replace(old, new))
    with pytest.raises(SystemExit, match=cause):
        replay.load_trace(path)


def test_no_fitted_model_gains_on_random_routing_unless_token_ids_decide_it():
    trace, tokens = random_trace(4, 30, 2, 16, 4), np.random.default_rng(4).integers(30, size=600)
    trace = replay.Trace(trace.experts[tokens], 2, 16)
    blind, knowing = (
        online_bound.hold_likeliest(*online_bound.run(trace, known, online_bound.fit(trace, known)), 8, True)[0]
        for known in (None, tokens)
    )
    assert blind < 0.45 and knowing > 0.9


@pytest.mark.parametrize("lag", [1, 3])
def test_the_replay_counts_no_expert_before_it_has_arrived(lag):
    trace = replay.Trace(np.full((6, 1), 7), 1, 8)
    expected = [0] * lag + [1] * (6 - lag)
    assert replay.replay_policy(trace, DecayedLfu(1, 8, 0.95), 2, 2, lag)[0].tolist() == expected
    assert replay.replay_lru(trace, 2, 1, lag).tolist() == expected


@pytest.mark.parametrize("lists", [1, 3])
def test_the_replays_lru_agrees_with_an_ordered_dict(lists):
    trace, caches, expected = random_trace(0, 200, 3, 16, 4), [OrderedDict() for _ in range(lists)], []
    for experts in trace.experts:
        expected.append(np.mean([expert in caches[expert * lists // 48] for expert in experts]))
        for expert in experts.reshape(3, 4)[:, ::-1].ravel():
            cache = caches[expert * lists // 48]
            cache[expert] = None
            cache.move_to_end(expert)
            if len(cache) > 18 // lists:
                cache.popitem(last=False)
    assert replay.replay_lru(trace, 18, lists).tolist() == expected


def test_the_replays_belady_agrees_with_trying_every_choice():
    trace, best = random_trace(1, 40, 1, 7, 2), {(): 0}
    for experts in map(set, trace.experts.tolist()):
        before, best = best, {}
        for cached, hits in before.items():
            held = sorted(experts.union(cached))
            for kept in combinations(held, min(3, len(held))):
                best[kept] = max(best.get(kept, 0), hits + len(experts.intersection(cached)))
    assert replay.replay_belady(trace, 3).sum() * 2 == max(best.values())


@pytest.mark.parametrize("share", replay.SHARES)
@pytest.mark.parametrize("name", replay.TRACES)
def test_the_whole_tier_hits_at_least_as_often_as_lru(name, share, tmp_path):
    trace = replay.named_trace(name)
    slots, model = trace.slots(share), replay_tier.model_for(trace, tmp_path)
    misses, _ = replay_tier.replay_tier(trace, model, slots)
    assert 1 - misses >= replay.replay_better_lru(trace, slots, replay_tier.LAG)


def test_resident_mode_misses_no_more_than_pinned_and_seldom_writes_back(tmp_path):
    trace = replay.named_trace("Granite")
    run = partial(replay_tier.replay_tier, trace, replay_tier.model_for(trace, tmp_path), trace.slots(0.5))
    (pinned, _), (resident, copies) = (run(**replay_tier.FETCHING, ram_mode=mode) for mode in ("pinned", "resident"))
    assert resident < 1.02 * pinned and copies < resident / 10


def test_near_equals_do_not_trade_places():
    usage = run(DecayedLfu(1, 2, 0.95), [[0], [1]] * 20)
    for turn in range(200):
        usage.note(ids(turn % 2))
        for resident in 0, 1:
            assert not len(usage.choose_swaps(ids(resident), all_but(2, resident), 1)[1])
        usage.age()


def test_the_long_unused_do_not_trade_places():
    usage = run(DecayedLfu(1, 2, 0.95), [[1]] + [[]] * 20)
    assert usage.counts[1] > 100 * usage.counts[0]
    assert not len(usage.choose_swaps(ids(0), all_but(2, 0), 1)[1])


def test_a_lower_decay_follows_a_change_sooner():
    def steps_until_the_swap(decay):
        usage = run(DecayedLfu(1, 2, decay), [[0]] * 300)
        for dispatch in range(300):
            usage.note(ids(1))
            if len(usage.choose_swaps(ids(0), all_but(2, 0), 1)[1]):
                return dispatch
            usage.age()
        return 300

    waits = [steps_until_the_swap(decay) for decay in (0, 0.7, 0.95, 0.99, 1)]
    assert waits == sorted(set(waits))
    assert waits[0] == 0


def test_the_hottest_absent_replace_the_coldest_residents():
    usage, cached = DecayedLfu(1, 8, 0.95), ids(0, 1, 2)
    usage.note(np.repeat(np.arange(8), [9, 1, 0, 0, 3, 5, 4, 0]))
    victims, incoming = usage.choose_swaps(cached, all_but(8, cached), 3)
    assert (victims.tolist(), incoming.tolist()) == ([2, 1], [5, 6])
    victims, incoming = usage.choose_swaps(cached, all_but(8, cached), 3, vacancies=2)
    assert (victims.tolist(), incoming.tolist()) == ([2], [5, 6, 4])


def test_an_expert_that_is_in_vram_needs_no_lead_and_no_share_of_the_limit():
    usage, cached = run(DecayedLfu(1, 8, 0.95), [[0, 1, 2], [0, 3, 4, 5], [0, 7]]), ids(0, 1, 2, 6)
    absent = all_but(8, cached)
    assert usage.choose_swaps(cached, absent, 8)[1].tolist() == [7]
    victims, incoming = usage.choose_swaps(cached, absent, 0, fetched=ids(3, 4))
    assert (len(victims), victims[0], sorted(incoming)) == (2, 3, [3, 4]) and 0 not in victims
    victims, incoming = usage.choose_swaps(cached, absent, 8, fetched=ids(3, 4, 5, 7))
    assert (sorted(victims), incoming[0], len(set(incoming))) == ([1, 2, 3], 7, 3)


def test_rows_of_one_step_count_for_less_than_as_many_steps():
    usage = DecayedLfu(1, 3, 1)
    for experts in [0, 1, 1, 2], [2]:
        usage.note(ids(*experts))
    assert usage.counts[0] < usage.counts[1] < USED_AGAIN < usage.counts[2]
    noted = usage.counts.copy()
    usage.age()
    np.testing.assert_allclose(usage.counts, noted, rtol=1e-6)


def test_a_vacancy_goes_only_to_an_expert_asked_for_recently():
    usage = run(DecayedLfu(1, 4, 0.95, np.float32([1e6, 0, 0, 0])), [[1]] * 100 + [[]] * 150 + [[2]])
    victims, incoming = usage.choose_swaps(ids(), all_but(4, []), 4, vacancies=4)
    assert (victims.tolist(), incoming.tolist()) == ([], [2])


def test_trades_keep_to_their_limits():
    rng, usage, most = np.random.default_rng(2), DecayedLfu(2, 16, 0.7), 0
    for _ in range(500):
        usage.note(rng.integers(32, size=rng.integers(12)))
        cached, absent = rng.permutation(32)[: rng.integers(12)], rng.random(32) < 0.7
        absent[cached] = False
        limit, vacancies = rng.integers(6, size=2)
        victims, incoming = usage.choose_swaps(cached, absent, limit, vacancies)
        assert len(set(incoming)) == len(incoming) <= limit
        assert len(set(victims)) == len(victims) == max(0, len(incoming) - vacancies)
        assert absent[incoming].all()
        assert (usage.counts[incoming[vacancies:]] > usage.counts[cached[victims]]).all()
        most = max(most, len(victims))
        usage.age()
    assert most > 2


@pytest.mark.parametrize("decay", [0, 0.8, 0.95, 1])
@pytest.mark.parametrize("at_once", [1, 2])
def test_a_prompt_counts_as_if_it_had_been_decoded(decay, at_once):
    trace = random_trace(3, 150, 2, 8, 2)
    read, decoded = (run(DecayedLfu(2, 8, decay), [[1, 9]] * 5) for _ in range(2))
    routed = trace.experts.reshape(150, 2, 2).transpose(1, 0, 2) % 8
    for first in range(0, 2, at_once):
        read.note_prompt(routed[first : first + at_once], 1, first)
    for experts in trace.experts:
        decoded.age()
        decoded.note(experts)
    np.testing.assert_allclose(read.counts, decoded.counts, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("profile", [None, np.zeros(32, np.float32)])
def test_with_nothing_known_the_first_fill_is_even_over_the_layers(profile):
    assert np.bincount(DecayedLfu(4, 8, 0.95, profile).hottest(np.arange(32), 12) // 8).tolist() == [3] * 4


def test_the_first_fill_follows_the_profile_and_one_use_overrides_it():
    usage = DecayedLfu(2, 4, 0.95, np.float32([0, 3, 0, 2, 9000, 0, 50, 1]))
    assert usage.hottest(np.arange(8), 5).tolist() == [4, 6, 1, 3, 7]
    usage.note(ids(2))
    assert usage.choose_swaps(ids(4), all_but(8, 4), 1)[1].tolist() == [2]


def test_a_profile_from_the_first_half_warms_the_second():
    whole = replay.named_trace("stand-in")
    earlier, later = (replay.Trace(part, 4, 512) for part in (whole.experts[:600], whole.experts[-20:]))
    profile = run(DecayedLfu(4, 512, 0.95), earlier.experts).profile()
    cold, warm = (
        replay.replay_policy(later, DecayedLfu(4, 512, 0.95, p), 408, 8, 1)[0].mean() for p in (None, profile)
    )
    assert warm > cold + 0.05


def test_the_profile_adds_this_runs_uses_to_the_earlier_ones():
    usage = run(DecayedLfu(1, 3, 0.5, np.float32([4, 0, 1])), [[1], [1, 2]])
    usage.note(ids(1))
    assert usage.profile().dtype == np.float32
    assert usage.profile().tolist() == [4, 3, 2]


def test_an_old_profile_does_not_outweigh_every_later_run():
    profile = np.float32([3e38, 0])
    for _ in range(3):
        profile = run(DecayedLfu(1, 2, 0.95, profile), [[1]] * 300).profile()
    assert profile[1] > profile[0] > 0
