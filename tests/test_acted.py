"""An acted PC must be charged for all that a step reads, or it flatters the engine."""

from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest

from benchmarks import limit
from benchmarks.acted.__main__ import expected
from benchmarks.acted.backend import ActedBackend, ActedDecodeOps, ActedPrefillOps, Pace
from benchmarks.acted.gpu import DELAYS
from benchmarks.acted.pcs import PCS
from benchmarks.table.runs import acted_figures
from greenroom.backends.cuda.compiler import compile_kernel
from greenroom.backends.cuda.launch import Kernel
from greenroom.hub.catalogue import find
from greenroom.planner.rates import XEON
from greenroom.planner.search import plan
from greenroom.settings import Settings
from tests.support.feeding import load
from tests.support.hollow_gpu import HollowGpu
from tests.support.tiny import write_tiny

SETTINGS = Settings(device="cuda", expert_cache=4, ram_mode="pinned", pcie_frac=0.0, spec=1, max_context=256)


def charges(model, monkeypatch):
    """Of a one-row step at a full context, the bytes but the routed experts'; of a one-row prefill, the products."""
    steps, products = {}, {}

    def run(ops, file, name, grid, threads, *arguments):
        if name == "spend_in_step" and ops.rows == 1:
            state, key, most, index, _ = arguments[1]
            steps[ops] = steps.get(ops, 0) + state + key * most + index * SETTINGS.max_context
        if name in ("spend_in_step", "pace_experts") and ops.rows == 1:
            steps[ops] += ops.taken
        super(ActedDecodeOps, ops).run(file, name, grid, threads, *arguments)

    def take_owed_ns(ops):
        ops.taken, ops.owed_bytes = ops.owed_bytes, 0
        return 0

    def on_tensor_cores(ops, count, work, *arguments):
        products[ops] = products.get(ops, 0) + count / ops.rows
        return work(*arguments)

    monkeypatch.setattr(ActedDecodeOps, "run", run)
    monkeypatch.setattr(ActedDecodeOps, "take_owed_ns", take_owed_ns)
    monkeypatch.setattr(ActedPrefillOps, "on_tensor_cores", on_tensor_cores)
    gpu = HollowGpu()
    gpu.link_back, gpu.staging = gpu.link, SimpleNamespace(staged_bytes=0)
    gpu.pace = Pace(PCS["5070"], 2000, gpu, None)
    with closing(ActedBackend(model, SETTINGS, gpu)):
        return max(steps.values()), max(products.values())


@pytest.mark.parametrize("family", ["qwen4exp", "gemma4 MoE", "gemma4 E", "glm5-next", "inkling2_loop"])
def test_every_matrix_and_the_context_are_charged(family, tmp_path, monkeypatch):
    model = load(write_tiny(tmp_path / "model.gguf", family))
    step_bytes, products = charges(model, monkeypatch)
    context = sum(limit.context_bytes(layer.mixer, SETTINGS, SETTINGS.max_context) for layer in model.all_layers)
    vectors = sum(tensor.nbytes for tensor in model.dense_tensors() if tensor.type.is_float)
    assert step_bytes - context >= limit.dense_bytes(model) - vectors * max(Counter(model.visits).values())
    matrices = [tensor for tensor in model.body_tensors() if not tensor.type.is_float and "blk." in tensor.name]
    matrices += [matrix for layer in model.layers if model.is_dense for matrix in layer.moe.experts.matrices]
    assert products >= sum(matrix.nbytes // 34 * 32 for matrix in matrices)


def test_the_table_sets_a_long_prompts_reply_beside_the_prediction_for_that_context():
    pc, model = PCS["5070"], find("qwen3-30b").outline()
    chosen = plan(pc.described(), model, {"max_context": 32_768})
    engine = SimpleNamespace(pc=pc, model=model, settings=chosen.settings)
    timed = dict.fromkeys(("decode_tok_s", "prompt_tok_s", "limit_tok_s", "hits", "tokens_a_step", "each"), 1)
    timed["counted_right"] = True
    cpu = XEON._asdict()
    lines = [
        {"what": "plan", "expert_cache": 1, "ram_mode": "pinned", "draft": False},
        {"what": "decode", **timed, **expected(engine, 0, cpu, 512, 256)},
        {"what": "prompt", "slowed": timed, **expected(engine, 0, cpu, 32_000, 256)},
    ]
    figures = acted_figures(lines, replies=True, prompt=True)
    assert figures["expected_decode_tok_s"] == pytest.approx(chosen.expected_decode_tok_s, rel=0.05)
    assert figures["expected_long_decode_tok_s"] < 0.6 * figures["expected_decode_tok_s"]  # 5 ms more for the KV cache


def test_the_delays_compile():
    assert compile_kernel(Kernel(DELAYS, "spend_in_step"), "sm_90").image
