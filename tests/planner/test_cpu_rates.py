"""The cost model of a PC without a GPU."""

from dataclasses import replace

import pytest

from greenroom.hardware.description import Hardware
from greenroom.hub.catalogue import find
from greenroom.planner.cost_model import prompt_tok_s
from greenroom.planner.decode_cost import step_s
from greenroom.planner.forecast import decode_tok_s_after, first_token_s, reply_speeds
from greenroom.planner.placement import placement_of
from greenroom.planner.search import plan
from tests.planner.test_predictions import standin

GIB = 1 << 30
PC = Hardware("linux", (), 32 * GIB, 24 * GIB, 400, 2, 2, cpu_isas=("scalar", "avx2", "avx512"))
TWO_CORES = Hardware("linux", (), 24 << 30, 23 << 30, 82, 2, 2, ("avx2", "avx512"), python_us=6.1, thread_gb_s=30.4)
GRANITE = find("granite").outline()


def test_avx512_decodes_faster_unless_ram_is_the_limit():
    def speeds(pc):
        return [plan(pc, GRANITE, given).expected_decode_tok_s for given in ({"cpu_isa": "avx2"}, {})]

    with_avx2, with_the_best = speeds(PC)
    assert with_avx2 < with_the_best
    assert len(set(speeds(replace(PC, ram_gb_s=20)))) == 1


def test_attention_slows_a_long_prompt_but_does_not_shorten_the_context():
    settings = plan(PC, GRANITE, {}).settings
    placed = placement_of(PC, GRANITE, settings)
    assert prompt_tok_s(placed, 0, 16_384) < prompt_tok_s(placed, 0, 512) / 2
    assert settings.max_context == 65_536


@pytest.mark.parametrize(("isa", "prefill", "decode"), [("avx512", 533, 60.3), ("avx2", 259, 67.1)])
def test_granites_q8_0_on_two_zen_5_cores_is_predicted_within_15_percent(isa, prefill, decode):
    pc = replace(PC, ram_gb_s=40)
    settings = plan(pc, GRANITE, {"cpu_isa": isa, "pool_workers": 2, "prefill": 512, "max_context": 576}).settings
    measured = {"prompt_tok_s": prefill, "decode_tok_s": decode}
    assert reply_speeds(placement_of(pc, GRANITE, settings), 0, 512, 64) == pytest.approx(measured, rel=0.15)


def on_the_cpu(model, isa="avx512", pc=TWO_CORES):
    return placement_of(pc, model, plan(pc, model, {"cpu_isa": isa, "pool_workers": 2, "spec": 1}).settings)


# Granite's are of its real Q4_K_M. Each is the median of 12 turns, in which the two contexts took turns. Not every
# family is this close: Gemma 4 and gpt-oss, cut to 6 layers, were up to 28% off here, and 37% with several rows.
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
