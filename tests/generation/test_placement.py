"""Placement never changes a bit: Granite gives the same logits wherever its experts are, and whoever runs them."""

from dataclasses import replace

import numpy as np
import pytest

from greenroom.generation.engine import Engine
from greenroom.generation.loading import open_model
from greenroom.generation.sampling import GREEDY
from greenroom.native import supported_isas
from greenroom.progress import silent
from greenroom.settings import MAX_STEP_ROWS, Settings

PLAIN = Settings(pool_workers=2, max_context=64, prefill=4, short_read=9)
TEXT = "Far up the river, where the old mill stood, three children found a brass key in the mud"
PROMPTS = {"short": 9, "prefilled": 14}  # two steps; and two chunks, then the step that ends every prompt
REPLY = 6
SOURCES = "cache_hits", "foresight_hits", "pcie_fetches", "cpu_experts"
MECHANISMS = *SOURCES, "swaps", "foresight_copies", "verified_ok"

# Each differs from PLAIN in several ways at once. The counters named must rise, and the others stay at 0.
PLACEMENTS = {
    "all cached, AVX2": ({"expert_cache": 768, "pool_workers": 1, "cpu_isa": "avx2"}, "cache_hits"),
    "a static few, scalar": ({"expert_cache": 40, "adapt_swaps": 0, "cpu_isa": "scalar"}, "cache_hits cpu_experts"),
    "lag 1 on a slow PCIe": (
        {"expert_cache": 192, "adapt_lag": 1, "adapt_swaps": 16, "link_limit": 0.5, "pool_workers": 3},
        "cache_hits cpu_experts swaps",
    ),
    "pinned, most misses fetched": (
        {"expert_cache": 300, "ram_mode": "pinned", "pcie_frac": 0.8, "adapt_lag": 3},
        "cache_hits pcie_fetches cpu_experts swaps",
    ),
    "resident, nowait, prefetching, verified": (
        {
            "expert_cache": 280,
            "ram_mode": "resident",
            "adapt_lag": "nowait",
            "pcie_frac": 0.4,
            "foresight_slots": 4,
            "foresight_budget": 96,
            "verify": True,
        },
        " ".join(MECHANISMS),
    ),
    "Foresight from recent misses": (
        {"expert_cache": 150, "adapt_swaps": 0, "foresight_slots": 3, "foresight_ahead": "off", "foresight_budget": 24},
        "cache_hits foresight_hits cpu_experts foresight_copies",
    ),
}


@pytest.fixture(scope="module")
def run(granite, tmp_path_factory):
    """One engine answers both prompts. By prompt: the logits, and what each counter gained."""
    opened = open_model(str(granite), silent)
    ids = opened.tokenizer.encode(TEXT)

    def with_settings(settings):
        results = {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GREENROOM_HOME", str(tmp_path_factory.mktemp("home")))  # with no learnt profile
            with Engine(opened.file, settings) as engine:
                for name, length in PROMPTS.items():
                    before = vars(engine.counters)
                    logits = []
                    for token in engine.generate(ids[-length:], REPLY, GREEDY):
                        logits.append(token.logits.copy())
                        if settings.foresight_ahead == "off" and len(logits) == 2:
                            engine._backend._tier.synchronize()  # no step waits for a prefetch, and all may be late
                    gained = {key: now - before[key] for key, now in vars(engine.counters).items()}
                    results[name] = np.stack(logits), gained
        return results

    return with_settings


@pytest.fixture(scope="module")
def uncached(run):
    return run(PLAIN)


def test_one_prompt_goes_through_decode_steps_and_the_other_through_prefill_chunks(uncached):
    rows = {"short": PROMPTS["short"] + REPLY - 1, "prefilled": MAX_STEP_ROWS + REPLY - 1}
    for prompt, (logits, counted) in uncached.items():
        assert counted["cpu_experts"] == counted["expert_lookups"] == rows[prompt] * 24 * 8
        assert len({row.tobytes() for row in logits}) == REPLY


@pytest.mark.parametrize(("changes", "at_work"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_the_logits_are_the_same_bytes(run, uncached, changes, at_work):
    if changes.get("cpu_isa", "scalar") not in supported_isas():
        pytest.skip("this CPU lacks the instruction set")
    for prompt, (logits, counted) in run(replace(PLAIN, **changes)).items():
        expected, plain = uncached[prompt]
        assert np.array_equal(logits.view(np.uint32), expected.view(np.uint32)), prompt
        assert sum(counted[name] for name in SOURCES) == counted["expert_lookups"] == plain["expert_lookups"]
        assert {name for name in MECHANISMS if counted[name]} == set(at_work.split()), prompt
        assert counted["verified_bad"] == 0
