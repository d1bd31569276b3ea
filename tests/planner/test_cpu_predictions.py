"""The predicted speeds of the CPU backend, beside those measured on two virtual Zen 5 cores."""

from dataclasses import replace

import pytest

from greenroom.hardware.description import Hardware
from greenroom.planner.decode_cost import step_s
from greenroom.planner.forecast import decode_tok_s_after, first_token_s
from greenroom.planner.placement import placement_of
from greenroom.planner.search import plan
from tests.planner.test_predictions import standin

TWO_CORES = Hardware("linux", (), 24 << 30, 23 << 30, 82, 2, 2, ("avx2", "avx512"), python_us=6.1, thread_gb_s=30.4)


def on_the_cpu(model, isa="avx512", pc=TWO_CORES):
    return placement_of(pc, model, plan(pc, model, {"cpu_isa": isa, "pool_workers": 2, "spec": 1}).settings)


# Granite's are of its real Q4_K_M. Each is the median of 12 turns, in which the two contexts took turns.
@pytest.mark.parametrize(
    ("name", "layers", "isa", "short_ms", "long_ms"),
    [
        ("granite", None, "avx512", 5.56, 10.0),
        ("granite", None, "avx2", 6.6, 12.73),
        ("qwen3-30b", 6, "avx512", 7.27, 10.06),
        ("qwen3-30b", 6, "avx2", 8.55, 12.05),
        ("qwen3-8b", 4, "avx512", 15.39, 17.37),
        ("qwen3-8b", 4, "avx2", 16.83, 19.4),
    ],
)
def test_decode_after_200_and_4168_tokens_is_predicted_within_15_percent(
    tmp_path, name, layers, isa, short_ms, long_ms
):
    placed = on_the_cpu(standin(tmp_path, name, layers), isa)
    speeds = [decode_tok_s_after(placed, 0, tokens) for tokens in (200, 4168)]
    assert speeds == pytest.approx([1000 / short_ms, 1000 / long_ms], rel=0.15)


@pytest.mark.parametrize(
    ("isa", "step_ms"), [("avx512", {2: 9.13, 4: 13.79, 8: 22.35}), ("avx2", {2: 12.6, 4: 19.69, 8: 32.39})]
)
def test_a_step_of_several_rows_is_predicted_within_15_percent(tmp_path, isa, step_ms):
    placed = on_the_cpu(standin(tmp_path, "qwen3-30b", 6), isa)
    assert {rows: 1000 * step_s(placed, 0, rows) for rows in step_ms} == pytest.approx(step_ms, rel=0.15)


def test_a_start_maps_only_the_experts_that_its_prompt_asks_for(tmp_path):
    model = standin(tmp_path, "qwen3-next-80b", None)  # 44 GB, of which a token uses a fiftieth
    placed = on_the_cpu(model, pc=replace(TWO_CORES, ram_total_bytes=128 << 30, ram_free_bytes=120 << 30))
    assert first_token_s(placed, 0, 1) < 1
