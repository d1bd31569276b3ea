"""The predicted speeds of each family's stand-in, beside those measured on data-centre GPUs and the acted PCs."""

from dataclasses import replace

import pytest

from benchmarks.acted.pcs import GIB, PCS
from benchmarks.standin.families import FAMILIES
from benchmarks.standin.weights import tensors
from greenroom.hardware.description import Gpu, Hardware
from greenroom.hub.catalogue import find
from greenroom.planner.cost_model import prompt_tok_s
from greenroom.planner.forecast import cache_hit_rate_after, decode_tok_s_after, first_token_s
from greenroom.planner.placement import placement_of
from greenroom.planner.search import plan
from tests.planner.test_long_context_and_mtp import FLASH_NEXT, with_mtp_layer
from tests.support.feeding import load
from tests.support.tiny import write_sparse

CARD = Gpu("H200", 140 * GIB, 139 * GIB, 55, False, 4814, compute_capability="9.0", has_vram_budget=True)
CARD = replace(CARD, multiprocessors=132, tensor_tflops=878)
H200 = Hardware("linux", (CARD,), 128 * GIB, 85 * GIB, 110, 16, 16, ("avx2", "avx512"))
STANDARD_RUN = {"device": "cuda", "max_context": 32_768, "pool_workers": 6, "prompt_cache": 0, "spec": 1}


def standin(folder, name, layers):
    if name.startswith("flash-next"):
        return FLASH_NEXT if name == "flash-next" else find(name).outline()
    keys, randoms = FAMILIES[name].header(layers)
    return load(write_sparse(folder / "hollow.gguf", keys, tensors(FAMILIES[name], keys, randoms)))


def standard_run(model, cached, **given):
    planned = plan(H200, model, STANDARD_RUN | {"expert_cache": round(cached * model.expert_count)} | given)
    return decode_tok_s_after(placement_of(H200, model, planned.settings), 0, 4096 + 128), planned.expected_prompt_tok_s


def acted(name, model, given):
    pc, model = PCS[name], with_mtp_layer(model) if model.name.startswith("Qwen3.8-Flash-Next") else model
    planned = plan(pc.described(), model, given | {"device": "cuda", "cpu_isa": pc.isa, "link_limit": pc.link_gb_s})
    return planned, placement_of(pc.as_acted(), model, planned.settings)


# gpt-oss's and GLM's decode kernels have changed since they were timed. Their prefills and Inkling's were timed on a
# busy host, so those three figures are from the span of a kernel trace.
@pytest.mark.parametrize(
    ("name", "layers", "cached", "decode", "prefill"),
    [
        ("flash-next", 48, 0.2, 190.7, 6712),
        ("flash-next", 48, 1, 338, None),
        ("qwen3-8b", 36, 1, 323.2, 25_601),
        ("qwen3-30b", 48, 0.25, 160.9, 13_654),
        ("qwen3-30b", 12, 1, 1257, 58_742),
        ("qwen3.6-35b", 12, 1, 1295, 62_649),
        ("gemma4-26b", 12, 1, 939, 47_345),
        ("flint", 13, 1, 1400, 75_476),
        ("inkling2-mini", 24, 1, 184, 11_030),
        ("gpt-oss-20b", 12, 1, None, 42_530),
        ("glm-5.3-flash", 8, 1, None, 25_450),
    ],
)
def test_the_standard_run_is_predicted_within_15_percent(tmp_path, name, layers, cached, decode, prefill):
    expected_decode, expected_prefill = standard_run(standin(tmp_path, name, layers), cached)
    assert decode is None or expected_decode == pytest.approx(decode, rel=0.15)
    assert prefill is None or expected_prefill == pytest.approx(prefill, rel=0.15)


@pytest.mark.parametrize(
    ("pc", "name", "layers", "given", "decode", "prefills"),
    [
        ("5070", "flash-next", 48, {}, 116, {512: 500}),
        ("5070", "flash-next", 48, {"max_context": 131_072}, None, {128_000: 2827}),
        ("5070", "qwen3-30b", 48, {}, 152.8, {}),
        ("2060s", "qwen3-30b", 12, {"expert_cache": 300}, 169.9, {512: 1080}),
    ],
)
def test_an_acted_pc_is_predicted_within_15_percent(tmp_path, pc, name, layers, given, decode, prefills):
    planned, placed = acted(pc, standin(tmp_path, name, layers), given)
    assert decode is None or planned.expected_decode_tok_s == pytest.approx(decode, rel=0.15)
    assert {n: prompt_tok_s(placed, 0, n) for n in prefills} == pytest.approx(prefills, rel=0.15)


# The rest is from one sitting of `benchmarks.table` at commit b5591e3, on another host.
@pytest.mark.parametrize(
    ("name", "decode", "prefill", "on_the_5070"),
    [
        ("qwen3-30b", 152, 11_996, 145),
        ("qwen3.6-35b", 223, 12_055, 136),
        ("qwen3-next-80b", 207, 6028, 91),
        ("gpt-oss-20b", 111, 18_110, 160),
        ("gpt-oss-120b", 140, 6524, 66),
        ("gemma4-26b", 192, 17_164, 148),
        ("glm-5.3-flash", 168, 6322, 70.5),
        ("inkling2-mini", 69.5, 5891, 74),
        ("flint", 236, 11_028, 167),
        ("granite", 320, 47_354, None),
        ("qwen3-8b", 323, 24_685, None),
    ],
)
def test_a_familys_rows_of_the_table_are_predicted_within_15_percent(tmp_path, name, decode, prefill, on_the_5070):
    model = standin(tmp_path, name, None)
    assert standard_run(model, 1 if model.is_dense else 0.25) == pytest.approx((decode, prefill), rel=0.15)
    if on_the_5070:
        assert decode_tok_s_after(acted("5070", model, {})[1], 0, 640) == pytest.approx(on_the_5070, rel=0.15)


@pytest.mark.parametrize(
    ("cached", "given", "speeds"),
    [(1, {}, (355, 10_808)), (0.2, {"ram_mode": "pinned"}, (185, 6436)), (0.2, {"ram_mode": "resident"}, (171, 6218))],
)
def test_flash_nexts_rows_on_the_whole_card_are_predicted_within_15_percent(cached, given, speeds):
    assert standard_run(FLASH_NEXT, cached, **given) == pytest.approx(speeds, rel=0.15)


@pytest.mark.parametrize(
    ("name", "given", "decodes", "prefills"),
    [
        ("flash-next", {}, {512: 108, 4096: 113}, {512: 406, 4096: 2662}),
        ("flash-next", {"max_context": 131_072}, {128_000: 81}, {128_000: 2745}),
        ("flash-next-iq3_xxs", {}, {512: 69.8}, {}),
    ],
)
def test_flash_nexts_rows_on_the_acted_5070_are_predicted_within_15_percent(tmp_path, name, given, decodes, prefills):
    _, placed = acted("5070", standin(tmp_path, name, None), given)
    assert {n: decode_tok_s_after(placed, 0, n + 128) for n in decodes} == pytest.approx(decodes, rel=0.15)
    assert {n: prompt_tok_s(placed, 0, n) for n in prefills} == pytest.approx(prefills, rel=0.15)


@pytest.mark.parametrize(
    ("name", "swaps", "hits"),
    [
        ("qwen3-30b", 18, 0.819),
        ("qwen3.6-35b", 32, 0.759),
        ("gpt-oss-20b", 4, 0.878),
        ("gpt-oss-120b", 5, 0.551),
        ("gemma4-26b", 14, 0.84),
        ("inkling2-mini", 19, 0.799),
        ("flint", 21, 0.743),
    ],
)
def test_the_hit_rate_with_the_few_swaps_of_the_acted_2060_super_is_predicted(tmp_path, name, swaps, hits):
    _, placed = acted("2060s", standin(tmp_path, name, None), {"adapt_swaps": swaps, "foresight_slots": 0})
    assert cache_hit_rate_after(placed, 640) == pytest.approx(hits, abs=0.06)


# These are from an H100.
@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("flash-next", 55.5),
        ("qwen3-30b", 78.7),
        ("qwen3.6-35b", 71.1),
        ("qwen3-next-80b", 54.1),
        ("gpt-oss-20b", 77.7),
        ("gpt-oss-120b", 40.9),
        ("gemma4-26b", 83.1),
        ("glm-5.3-flash", 41.3),
        ("inkling2-mini", 41.2),
        ("flint", 94.9),
    ],
)
def test_a_familys_decode_on_the_acted_2060_super_is_predicted_within_15_percent(tmp_path, name, decode):
    _, placed = acted("2060s", standin(tmp_path, name, None), {})
    assert decode_tok_s_after(placed, 0, 640) == pytest.approx(decode, rel=0.15)


@pytest.mark.parametrize(
    ("slots", "import_s", "opening_to_token_s"), [(4900, 0.44, 4.95), (4900, 0.34, 3.48), (24_576, 0.34, 10.6)]
)
def test_the_time_to_the_first_token_is_predicted_within_15_percent(slots, import_s, opening_to_token_s):
    placed = placement_of(H200, FLASH_NEXT, plan(H200, FLASH_NEXT, STANDARD_RUN | {"expert_cache": slots}).settings)
    assert first_token_s(placed, 0, 16, import_s) == pytest.approx(opening_to_token_s, rel=0.15)


def test_a_model_that_fits_the_acted_pcs_is_predicted_within_15_percent(tmp_path):
    model = standin(tmp_path, "granite", None)
    speeds = [decode_tok_s_after(acted(pc, model, {})[1], 0, 640) for pc in ("5070", "2060s")]
    assert speeds == pytest.approx([777, 504], rel=0.15)
