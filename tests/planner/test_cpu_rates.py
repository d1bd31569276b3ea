"""The cost model of a PC without a GPU."""

from dataclasses import replace

import pytest

from greenroom.hardware.description import Hardware
from greenroom.hub.catalogue import find
from greenroom.planner.cost_model import prompt_tok_s
from greenroom.planner.forecast import reply_speeds
from greenroom.planner.placement import placement_of
from greenroom.planner.search import plan

GIB = 1 << 30
PC = Hardware("linux", (), 32 * GIB, 24 * GIB, 400, 2, 2, cpu_isas=("scalar", "avx2", "avx512"))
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
