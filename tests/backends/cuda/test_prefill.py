"""Spans, the ring's size and the CPU's share decide only where and when an expert runs."""

import gc
from contextlib import closing

import numpy as np
import pytest

from greenroom.backends.cuda.backend import CudaBackend
from greenroom.backends.cuda.prefill_ops import PrefillOps
from greenroom.generation.inputs import embed, embed_mtp
from greenroom.planner import cuda_memory
from greenroom.settings import Settings
from tests.backends.cuda.test_backend import SMALL, errors, small, some_tokens
from tests.support.feeding import OneSequence, decode_logits, load, prefill_logits, reference_logits
from tests.support.tiers import Cancelled
from tests.support.tiny import write_tiny, write_tiny_mtp


def opened_on(gpu, model, **chosen):
    return closing(OneSequence(CudaBackend(model, Settings(**{"device": "cuda", "max_context": 256} | chosen), gpu)))


def test_a_span_has_the_bits_of_its_chunks_and_streams_an_expert_once(new_gpu, tmp_path):
    draft = write_tiny_mtp(tmp_path / "draft.gguf", types="F32", **SMALL)
    model = load(write_tiny(tmp_path / "small.gguf", "qwen4exp", "F32", **SMALL), draft)
    tokens, results, counters = some_tokens(model, 72), [], []
    for span, budget in (1, True), (48, True), (16384, True), (16384, False):
        gpu = new_gpu()
        if not budget:  # the cache is then too small to lend a span anything
            gpu.spare_vram = lambda: None
        with opened_on(gpu, model, expert_cache=6, adapt_swaps=0, prefill=24, prefill_span=span) as backend:
            decode_logits(backend, model, tokens[:3])  # leaves DeltaNet a journal to replay
            last = backend.prefill(embed(model, tokens, 3, 70))().copy()
            backend.end_prefill()
            counters.append(backend.counters)
            drafted = backend.draft(embed_mtp(model, tokens[70], 70)).logits().copy()
            results.append(np.vstack([last, decode_logits(backend, model, tokens, start=70), drafted]))
    assert errors(reference_logits(model, tokens)[69:], results[0][:3]).max() < 5e-3
    assert [result.tobytes() for result in results[1:]] == [results[0].tobytes()] * 3
    read = [each.prompt_experts_streamed + each.prompt_experts_on_cpu for each in counters]
    assert counters[2].prompt_experts_streamed == read[2] == model.expert_count - 6 < min(read[:2])


@pytest.mark.parametrize(("family", "types"), [("granitemoe", {"blk.1.ffn_up_exps": "Q4_0"}), ("gpt-oss", "F32")])
def test_the_cpus_share_of_a_short_prompt_changes_no_bit(open_cuda, tmp_path, family, types):
    model = small(tmp_path, family, types, layers=3, experts=40, width=32)
    tokens, results, counters = some_tokens(model, 64), [], []
    for placement in (
        {"expert_cache": 120},
        {"expert_cache": 9, "ram_mode": "pinned", "link_limit": 0.05, "lock_limit": 5e-4},
    ):
        with open_cuda(model, **placement) as backend:
            results.append(prefill_logits(backend, model, tokens, [60, 64]).tobytes())
            counters.append(backend.counters)
    assert results[0] == results[1]
    assert counters[1].prompt_experts_on_cpu > 0 == counters[0].prompt_experts_on_cpu


def test_a_prefill_stops_between_layers_and_the_next_is_right(open_cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_memory, "SHORT_CHUNK_PAIRS", 0)
    model = small(tmp_path, "granitemoe", {"blk.1.ffn_up_exps": "Q4_0"}, layers=3, experts=40, width=32)
    tokens, shares = some_tokens(model, 20), []

    def stop_at_the_second(done):
        shares.append(done)
        if len(shares) == 2:
            raise Cancelled

    with open_cuda(model, expert_cache=30, ram_mode="pinned", prefill=8, verify=True) as backend:
        before = prefill_logits(backend, model, tokens, [20])
        with pytest.raises(Cancelled) as caught:
            backend.prefill(embed(model, tokens[::-1], 0, 20), stop_at_the_second)
        assert not [each for each in gc.get_objects() if type(each) is PrefillOps] and caught.tb  # nor their tensors
        backend.end_prefill()
        assert prefill_logits(backend, model, tokens, [20]).tobytes() == before.tobytes()
    assert shares == pytest.approx([1 / 3, 2 / 3])
