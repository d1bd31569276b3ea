"""The predicted speeds of each family's stand-in, beside those measured on an H200 and on the PCs that it acted."""

from dataclasses import replace

import pytest

from benchmarks.acted.pcs import GIB, PCS
from benchmarks.standin.families import FAMILIES
from benchmarks.standin.weights import tensors
from greenroom.hardware.description import Gpu, Hardware
from greenroom.planner.cost_model import expected_prompt_tok_s
from greenroom.planner.search import plan
from tests.planner.test_long_context_and_mtp import FLASH_NEXT, with_mtp_layer
from tests.support.feeding import load
from tests.support.tiny import write_sparse

CARD = Gpu("H200", 140 * GIB, 139 * GIB, 55, False, 4814, compute_capability="9.0", has_vram_budget=True)
CARD = replace(CARD, multiprocessors=132, tensor_tflops=878)
H200 = Hardware("linux", (CARD,), 128 * GIB, 85 * GIB, 110, 16, 16, ("avx2", "avx512"))
STANDARD_RUN = {"device": "cuda", "max_context": 32_768, "pool_workers": 6, "prompt_cache": 0, "spec": 1}


def standin(folder, name, layers):
    if name == "flash-next":
        return FLASH_NEXT
    keys, randoms = FAMILIES[name].header(layers)
    return load(write_sparse(folder / "hollow.gguf", keys, tensors(FAMILIES[name], keys, randoms)))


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
    model = standin(tmp_path, name, layers)
    planned = plan(H200, model, STANDARD_RUN | {"expert_cache": round(cached * model.expert_count)})
    assert decode is None or planned.expected_decode_tok_s == pytest.approx(decode, rel=0.15)
    assert prefill is None or planned.expected_prompt_tok_s == pytest.approx(prefill, rel=0.15)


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
    pc, model = PCS[pc], with_mtp_layer(FLASH_NEXT) if name == "flash-next" else standin(tmp_path, name, layers)
    planned = plan(pc.described(), model, given | {"device": "cuda", "cpu_isa": pc.isa, "link_limit": pc.link_gb_s})
    assert decode is None or planned.expected_decode_tok_s == pytest.approx(decode, rel=0.15)
    expected = {n: expected_prompt_tok_s(pc.described(), model, planned.settings, 0, n) for n in prefills}
    assert expected == pytest.approx(prefills, rel=0.15)
