"""The predicted speeds of each family's stand-in, beside those measured on data-centre GPUs and the acted PCs."""

from dataclasses import replace

import pytest

from benchmarks.acted.pcs import GIB, PCS
from benchmarks.standin.families import FAMILIES
from benchmarks.standin.weights import tensors
from greenroom.experts.layout import cache_bytes
from greenroom.hardware.description import Gpu, Hardware
from greenroom.hub.catalogue import find
from greenroom.planner.cost_model import prompt_tok_s
from greenroom.planner.decode_cost import steps
from greenroom.planner.forecast import cache_hit_rate_after, decode_tok_s_after, first_token_s
from greenroom.planner.placement import placement_of
from greenroom.planner.rates import host_slowdown
from greenroom.planner.search import plan
from tests.planner.test_long_context_and_mtp import FLASH_NEXT, with_mtp_layer
from tests.support.feeding import load
from tests.support.tiny import write_sparse

CARD = Gpu("H200", 140 * GIB, 139 * GIB, 55, False, 4814, compute_capability="9.0", has_vram_budget=True)
CARD = replace(CARD, multiprocessors=132, tensor_tflops=878)
H200 = Hardware("linux", (CARD,), 128 * GIB, 85 * GIB, 110, 16, 16, ("avx2", "avx512"))
STANDARD_RUN = {"device": "cuda", "max_context": 32_768, "pool_workers": 6, "prompt_cache": 0, "spec": 1}
AS_MEASURED_ON_THE_2060_SUPER = {
    "flash-next": {"adapt_swaps": 62, "foresight_slots": 4},
    "qwen3.6-35b": {"adapt_swaps": 16, "foresight_slots": 1},
    "qwen3-next-80b": {"adapt_swaps": 18, "foresight_slots": 1},
    "glm-5.3-flash": {"adapt_swaps": 3, "foresight_slots": 1},
}


def standin(folder, name, layers):
    if name.startswith("flash-next"):
        return FLASH_NEXT if name == "flash-next" else find(name).outline()
    keys, randoms = FAMILIES[name].header(layers)
    return load(write_sparse(folder / "hollow.gguf", keys, tensors(FAMILIES[name], keys, randoms)))


def standard_run(model, cached, host=H200, **given):
    planned = plan(host, model, STANDARD_RUN | {"expert_cache": round(cached * model.expert_count)} | given)
    return decode_tok_s_after(placement_of(host, model, planned.settings), 0, 4096 + 128), planned.expected_prompt_tok_s


def acted(name, model, given, **cpu):
    pc, model = PCS[name], with_mtp_layer(model) if model.name.startswith("Qwen3.8-Flash-Next") else model
    planned = plan(pc.described(), model, given | {"device": "cuda", "cpu_isa": pc.isa, "link_limit": pc.link_gb_s})
    return planned, placement_of(replace(pc.as_acted(), **cpu), model, planned.settings)


def check_row(model, where, given, decode, prefill, **cpu):
    """Only the whole card's rows have a prefill."""
    if where == "card":
        speeds = standard_run(model, 1 if model.is_dense else 0.25, replace(H200, **cpu), **given)
        assert speeds == pytest.approx((decode, prefill), rel=0.15)
    else:
        assert decode_tok_s_after(acted(where, model, given, **cpu)[1], 0, 640) == pytest.approx(decode, rel=0.15)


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
    _, placed = acted("2060s", standin(tmp_path, name, None), AS_MEASURED_ON_THE_2060_SUPER.get(name, {}))
    assert decode_tok_s_after(placed, 0, 640) == pytest.approx(decode, rel=0.15)


@pytest.mark.parametrize(
    ("slots", "python_us", "import_s", "opening_to_token_s"),
    [
        (4900, None, 0.44, 4.95),
        (4900, None, 0.34, 3.48),
        (24_576, None, 0.34, 10.6),
        (4900, 11.1, 0.40, 3.41),
        (4900, 14.2, 0.41, 4.20),
    ],
)
def test_the_time_to_the_first_token_is_predicted_within_15_percent(slots, python_us, import_s, opening_to_token_s):
    host = replace(H200, python_us=python_us)
    placed = placement_of(host, FLASH_NEXT, plan(host, FLASH_NEXT, STANDARD_RUN | {"expert_cache": slots}).settings)
    assert first_token_s(placed, 0, 16, import_s) == pytest.approx(opening_to_token_s, rel=0.15)


def test_a_model_that_fits_the_acted_pcs_is_predicted_within_15_percent(tmp_path):
    model = standin(tmp_path, "granite", None)
    speeds = [decode_tok_s_after(acted(pc, model, {})[1], 0, 640) for pc in ("5070", "2060s")]
    assert speeds == pytest.approx([777, 504], rel=0.15)


# One sitting on an H200 whose host's speed kept changing. Each run has the CPU's speeds from just before it.
@pytest.mark.parametrize(
    ("name", "where", "python_us", "thread_gb_s", "decode", "prefill"),
    [
        ("qwen3-8b", "card", 12.4, 13.7, 333.9, 24_492),
        ("qwen3-30b", "card", 11.6, 14.7, 181.2, 13_918),
        ("qwen3-30b", "5070", 12.1, 14.6, 158.8, None),
        ("qwen3-30b", "2060s", 11.9, 14.6, 83.6, None),
        ("qwen3.6-35b", "card", 12.7, 12.5, 254.8, 12_673),
        ("qwen3.6-35b", "5070", 14.7, 12.7, 140.8, None),
        ("qwen3.6-35b", "2060s", 15.1, 14.5, 77.4, None),
        ("qwen3-next-80b", "card", 11.8, 13.5, 215.3, 6_086),
        ("qwen3-next-80b", "5070", 12.2, 11.2, 91.7, None),
        ("qwen3-next-80b", "2060s", 13.0, 10.7, 47.2, None),
        ("gpt-oss-20b", "card", 20.6, 7.3, 109.5, 18_034),
        ("gpt-oss-20b", "5070", 20.6, 9.7, 161.4, None),
        ("gpt-oss-20b", "2060s", 22.2, 8.8, 68.3, None),
        ("gpt-oss-120b", "card", 19.6, 8.8, 142.8, 6_325),
        ("gpt-oss-120b", "5070", 14.0, 10.9, 66.0, None),
        ("gpt-oss-120b", "2060s", 12.8, 11.2, 37.1, None),
        ("gemma4-26b", "card", 12.8, 10.9, 185.7, 17_058),
        ("gemma4-26b", "5070", 13.4, 11.7, 149.5, None),
        ("gemma4-26b", "2060s", 13.6, 11.1, 81.3, None),
        ("glm-5.3-flash", "card", 13.0, 13.3, 177.9, 6_382),
        ("glm-5.3-flash", "5070", 19.8, 8.7, 71.3, None),
        ("glm-5.3-flash", "2060s", 13.7, 12.1, 38.9, None),
        ("inkling2-mini", "card", 19.9, 10.0, 74.7, 6_007),
        ("inkling2-mini", "5070", 17.2, 11.7, 75.5, None),
        ("inkling2-mini", "2060s", 19.0, 10.9, 39.5, None),
        ("flint", "card", 13.3, 12.3, 237.4, 10_551),
        ("flint", "5070", 13.1, 11.2, 166.8, None),
        # Another such host. Granite's first row is the median of 14 replies, with the mean of as many timings.
        ("flint", "2060s", 19.3, 9.4, 93.9, None),
        ("granite", "card", 17.5, 8.0, 346.4, 44_463),
        ("granite", "5070", 12.8, 9.7, 819.9, None),
        ("granite", "2060s", 19.2, 9.9, 564.1, None),
    ],
)
def test_a_timed_cpu_is_predicted_within_15_percent(tmp_path, name, where, python_us, thread_gb_s, decode, prefill):
    given = AS_MEASURED_ON_THE_2060_SUPER.get(name, {}) if where == "2060s" else {}
    model = standin(tmp_path, name, None)
    check_row(model, where, given, decode, prefill, python_us=python_us, thread_gb_s=thread_gb_s)


# One sitting on a steady H200, with the mean of the CPU's timings between the replies.
@pytest.mark.parametrize(
    ("name", "where", "python_us", "thread_gb_s", "decode", "prefill"),
    [
        ("qwen3-8b", "card", 10.1, 17.1, 343.1, 25_442),
        ("qwen3-30b", "card", 11.2, 15.0, 184.8, 13_930),
        ("qwen3-30b", "5070", 10.5, 16.6, 160.3, None),
        ("qwen3-30b", "2060s", 10.6, 16.8, 85.2, None),
        ("qwen3.6-35b", "card", 10.7, 15.1, 282.4, 12_944),
        ("qwen3.6-35b", "5070", 10.3, 14.6, 143.1, None),
        ("qwen3.6-35b", "2060s", 10.2, 17.5, 80.3, None),
        ("qwen3-next-80b", "card", 10.5, 17.2, 226.6, 6_139),
        ("qwen3-next-80b", "5070", 10.5, 17.4, 97.2, None),
        ("qwen3-next-80b", "2060s", 10.8, 15.3, 58.9, None),
        ("gpt-oss-20b", "card", 10.3, 17.6, 137.2, 19_398),
        ("gpt-oss-20b", "5070", 10.5, 16.1, 165.2, None),
        ("gpt-oss-20b", "2060s", 10.8, 16.6, 81.4, None),
        ("gpt-oss-120b", "card", 10.5, 17.0, 150.4, 6_704),
        ("gpt-oss-120b", "5070", 10.3, 17.2, 70.5, None),
        ("gpt-oss-120b", "2060s", 11.3, 17.5, 43.1, None),
        ("gemma4-26b", "card", 10.1, 17.5, 222.8, 18_324),
        ("gemma4-26b", "5070", 10.5, 17.0, 154.7, None),
        ("gemma4-26b", "2060s", 10.5, 16.8, 86.8, None),
        ("glm-5.3-flash", "5070", 11.1, 16.3, 74.7, None),
        ("glm-5.3-flash", "2060s", 10.7, 16.9, 42.9, None),
        ("inkling2-mini", "card", 11.2, 15.2, 83.8, 6_557),
        ("inkling2-mini", "5070", 10.1, 17.1, 78.2, None),
        ("inkling2-mini", "2060s", 10.3, 17.2, 43.1, None),
        ("flint", "card", 10.8, 17.0, 279.2, 11_240),
        ("flint", "5070", 10.4, 16.7, 174.2, None),
        ("flint", "2060s", 10.4, 15.5, 101.8, None),
        ("granite", "card", 11.2, 12.2, 383.9, 48_400),
        ("granite", "5070", 11.9, 14.2, 862.6, None),
        ("granite", "2060s", 11.4, 13.4, 553.9, None),
        # Other hosts.
        ("qwen3-30b", "5070", 15.3, 10.6, 157.1, None),
        ("qwen3-30b", "2060s", 13.1, 12.4, 83.8, None),
        ("granite", "card", 13.2, 10.4, 354.9, 44_321),
        ("granite", "card", 14.4, 10.1, 348.0, 43_510),
        ("granite", "card", 11.5, 15.1, 384.5, 56_795),
        ("granite", "card", 12.2, 14.4, 389.4, 55_677),
    ],
)
def test_a_default_plan_is_predicted_within_15_percent(tmp_path, name, where, python_us, thread_gb_s, decode, prefill):
    check_row(standin(tmp_path, name, None), where, {}, decode, prefill, python_us=python_us, thread_gb_s=thread_gb_s)


@pytest.mark.parametrize(
    ("name", "python_us", "thread_gb_s", "decode", "prefill"),
    [
        ("glm-5.3-flash", 10.0, 17.5, 226.2, 6_836),
        ("qwen3-30b", 10.1, 17.5, 201.9, 14_312),
        ("granite", 10.0, 17.5, 468.4, 70_294),
        ("qwen3-8b", 10.1, 17.7, 342.4, 25_502),
        ("qwen3.6-35b", 10.3, 17.6, 296.2, 13_040),
        ("qwen3-next-80b", 10.2, 17.4, 238.3, 6_212),
        ("gpt-oss-20b", 10.2, 17.4, 146.8, 19_696),
        ("gpt-oss-120b", 10.0, 17.6, 170.0, 6_780),
        ("gemma4-26b", 10.1, 17.4, 227.5, 18_502),
        ("inkling2-mini", 10.0, 17.4, 93.4, 6_872),
        ("flint", 10.6, 17.3, 283.7, 11_245),
    ],
)
def test_a_host_with_fast_ram_is_predicted_within_15_percent(tmp_path, name, python_us, thread_gb_s, decode, prefill):
    cpu = {"python_us": python_us, "thread_gb_s": thread_gb_s, "ram_gb_s": 164.8}
    check_row(standin(tmp_path, name, None), "card", {}, decode, prefill, **cpu)


@pytest.mark.parametrize(
    ("name", "where", "python_us", "thread_gb_s", "decode", "prefill"),
    [
        ("qwen3-30b", "card", 12.8, 13.7, 154.75, 12_707),
        ("qwen3-30b", "5070", 14.3, 13.6, 154.6, None),
        ("qwen3-30b", "2060s", 13.2, 13.3, 79.45, None),
        ("granite", "card", 12.9, 12.5, 340.35, 51_790),
        ("granite", "5070", 13.1, 11.8, 820.95, None),
        ("granite", "2060s", 15.4, 12.0, 541.55, None),
        ("qwen3-8b", "card", 13.0, 12.8, 335.85, 24_758),
        ("qwen3.6-35b", "card", 11.9, 15.2, 256.0, 12_299),
        ("qwen3.6-35b", "5070", 11.9, 14.9, 140.9, None),
        ("qwen3.6-35b", "2060s", 11.9, 15.1, 78.35, None),
        ("qwen3-next-80b", "card", 14.9, 12.1, 191.7, 5_543),
        ("qwen3-next-80b", "5070", 12.6, 12.3, 85.65, None),
        ("qwen3-next-80b", "2060s", 14.9, 10.9, 52.9, None),
        ("gpt-oss-20b", "card", 15.3, 11.0, 101.7, 18_050),
        ("gpt-oss-20b", "5070", 12.8, 11.4, 160.7, None),
        ("gpt-oss-20b", "2060s", 13.7, 10.3, 70.7, None),
        ("gpt-oss-120b", "card", 13.2, 10.7, 141.05, 6_241),
        ("gpt-oss-120b", "5070", 15.0, 10.5, 63.75, None),
        ("gpt-oss-120b", "2060s", 18.0, 9.4, 35.5, None),
        ("gemma4-26b", "card", 14.1, 11.2, 193.6, 16_348),
        ("gemma4-26b", "5070", 15.4, 11.1, 149.95, None),
        ("gemma4-26b", "2060s", 14.2, 11.4, 79.6, None),
        ("glm-5.3-flash", "card", 14.0, 10.4, 165.55, 6_123),
        ("glm-5.3-flash", "5070", 13.7, 11.5, 68.55, None),
        ("glm-5.3-flash", "2060s", 15.5, 10.5, 39.85, None),
        ("inkling2-mini", "card", 12.7, 12.5, 72.55, 5_787),
        ("inkling2-mini", "5070", 13.2, 11.0, 75.5, None),
        ("inkling2-mini", "2060s", 14.9, 11.7, 39.0, None),
        ("flint", "card", 14.1, 10.4, 233.95, 10_161),
        ("flint", "5070", 14.7, 11.2, 163.7, None),
        ("flint", "2060s", 12.6, 11.2, 96.4, None),
    ],
)
def test_a_host_with_slow_ram_is_predicted_within_15_percent(
    tmp_path, name, where, python_us, thread_gb_s, decode, prefill
):
    cpu = {"python_us": python_us, "thread_gb_s": thread_gb_s} | ({"ram_gb_s": 91.9} if where == "card" else {})
    check_row(standin(tmp_path, name, None), where, {}, decode, prefill, **cpu)


@pytest.mark.parametrize("ahead", [1, 2, 3])
def test_a_step_on_a_slow_link_lasts_as_long_as_its_swaps_and_prefetches_together(ahead):
    _, placed = acted("2060s", FLASH_NEXT, {"adapt_swaps": 30, "foresight_slots": 4, "spec": 1})
    (step,) = steps(placed, 0, 1, 0)
    assert step.seconds(30, ahead)[0] >= 0.999 * cache_bytes(FLASH_NEXT, 30 + 48 * ahead) / 6.2e9


@pytest.mark.parametrize(("name", "swaps"), [("qwen3-next-80b", 30), ("qwen3.6-35b", 26), ("glm-5.3-flash", 4)])
def test_a_slow_link_gets_the_swaps_that_were_faster_than_fewer_with_prefetches(tmp_path, name, swaps):
    settings = acted("2060s", standin(tmp_path, name, None), {})[0].settings
    assert (settings.adapt_swaps, settings.foresight_slots) == (pytest.approx(swaps, rel=0.15), 0)


def test_a_long_prefill_with_heads_of_512_is_predicted_within_15_percent(tmp_path):
    model, host = standin(tmp_path, "gemma4-26b", None), replace(H200, python_us=10.4, thread_gb_s=17.5)
    placed = placement_of(host, model, plan(host, model, {"max_context": 65_536}).settings)
    speeds = {tokens: prompt_tok_s(placed, 0, tokens) for tokens in (4096, 65_280)}
    assert speeds == pytest.approx({4096: 23_270, 65_280: 10_576}, rel=0.15)


def test_a_small_models_prefill_follows_pythons_speed_and_a_large_ones_does_not(tmp_path):
    def gain(name):
        model = standin(tmp_path, name, None)
        fast, slow = (standard_run(model, 0.25, replace(H200, python_us=us))[1] for us in (12, 20))
        return fast / slow

    assert gain("granite") > 1.25 and gain("qwen3-next-80b") < 1.05


def test_slow_threads_imply_a_slow_python_unless_the_cpu_only_lacks_avx2():
    host = replace(H200, python_us=16, thread_gb_s=1.3)
    assert host_slowdown(host) > 2 and host_slowdown(replace(host, cpu_isas=("scalar",))) == 1
