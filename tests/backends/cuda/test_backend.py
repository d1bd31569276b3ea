import numpy as np
import pytest
import torch

from greenroom.backends.cuda import decoder, driver, prefill_ops
from greenroom.errors import EngineFault, LastingFault
from greenroom.experts.cpu_experts import ExpertService
from greenroom.generation.inputs import embed
from greenroom.planner import cuda_memory
from tests.support.feeding import decode_logits, load, opened, prefill_logits, reference_logits
from tests.support.tiny import FAMILIES, fuse, write_tiny

# Two layers keep the emulator quick. The odd sizes leave part of a tile, a block or a warp unused.
SMALL = {"layers": 2, "attention_interval": 2, "hidden": 96, "width": 96, "shared_width": 32, "experts": 13, "used": 3}
SMALL |= {"value_heads": 4, "index_budget": 8, "index_heads": 8}


def small(folder, family, types, **sizes):
    return load(write_tiny(folder / "small.gguf", family, types, **SMALL | sizes))


def some_tokens(model, count):
    return np.random.default_rng(1).integers(0, model.vocab, count).tolist()


def errors(truth, logits):
    return np.linalg.norm(logits - truth, axis=-1) / np.linalg.norm(truth, axis=-1)


@pytest.mark.parametrize("family", FAMILIES)
def test_float_weights_match_the_reference_up_to_half_precision(open_cuda, tmp_path, family):
    model = small(tmp_path, family, "F32")
    tokens = some_tokens(model, 54)
    truth = reference_logits(model, tokens)
    with open_cuda(model, expert_cache=17) as backend:
        assert errors(truth[:19], decode_logits(backend, model, tokens[:19], rows=7)).max() < 5e-3
        assert errors(truth[[1, 22, 48]], prefill_logits(backend, model, tokens, [2, 23, 49])).max() < 5e-3
        assert errors(truth[49:], decode_logits(backend, model, tokens, rows=1, start=49)).max() < 5e-3


def test_flash_nexts_head_sizes_match_the_reference(open_cuda, tmp_path):
    sizes = {"heads": 12, "kv_heads": 1, "head_size": 256, "rope_dims": 64, "index_size": 128, "delta_size": 128}
    model = small(tmp_path, "qwen4exp", "BF16", key_heads=1, value_heads=3, rank=320, **sizes)
    tokens = some_tokens(model, 20)
    truth = reference_logits(model, tokens)
    with open_cuda(model, expert_cache=model.expert_count) as backend:
        assert errors(truth[[17]], prefill_logits(backend, model, tokens, [18])).max() < 5e-3
        assert errors(truth[18:], decode_logits(backend, model, tokens, start=18)).max() < 5e-3


def test_placement_changes_no_bit(open_cuda, tmp_path):
    model = small(tmp_path, "qwen4exp", {"blk.1.ffn_down_exps": "IQ4_NL", "ffn_gate_exps": "Q4_0"}, experts=40)
    tokens = some_tokens(model, 28)
    busy = {"expert_cache": 40, "pcie_frac": 0.5, "foresight_slots": 3, "foresight_budget": 6, "verify": True}
    placements = [
        {"expert_cache": 80},
        {"expert_cache": 79, "ram_mode": "pinned", "adapt_lag": 1, "pcie_frac": None},
        {"expert_cache": 0, "cpu_isa": "scalar"},
        {"expert_cache": 8, "ram_mode": "pinned", "pcie_frac": 1.0, "adapt_lag": "nowait", "link_limit": 0.1},
        busy | {"ram_mode": "mmap", "pool_workers": 2},
        busy | {"ram_mode": "resident"},
    ]
    results, counters = [], []
    for placement in placements:
        with open_cuda(model, **placement) as backend:
            prefilled = prefill_logits(backend, model, tokens, [5, 12])
            results.append(np.vstack([prefilled, decode_logits(backend, model, tokens, rows=2, start=12)]))
            counters.append(backend.counters)
    assert np.isfinite(results[0]).all()
    assert [result.tobytes() == results[0].tobytes() for result in results] == [True] * len(placements)
    every, _, none, fetching, mapped, resident = counters
    assert (every.cpu_experts, every.prompt_experts_streamed, none.cache_hits, mapped.pcie_fetches) == (0, 0, 0, 0)
    assert min(fetching.pcie_fetches, fetching.swaps, fetching.prompt_experts_streamed, mapped.foresight_copies) > 0
    assert min(resident.cache_hits, resident.foresight_hits, resident.pcie_fetches, resident.cpu_experts) > 0
    assert resident.verified_ok > resident.foresight_copies + resident.prompt_experts_streamed
    assert resident.verified_bad == 0


def test_copies_that_run_ahead_and_are_kept_change_no_bit(open_cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_memory, "SHORT_CHUNK_PAIRS", 0)
    model = small(tmp_path, "granitemoe", {"blk.1.ffn_up_exps": "Q4_0"}, layers=3, experts=40, width=32)
    tokens, results, kept = some_tokens(model, 33), [], []
    for slots in 120, 75, 9:
        with open_cuda(model, expert_cache=slots, ram_mode="pinned") as backend:
            prefilled = [backend.prefill(embed(model, tokens, start, start + 15))().copy() for start in (0, 15)]
            kept.append(backend.counters.swaps)
            backend.end_prefill()
            results.append(np.vstack([*prefilled, decode_logits(backend, model, tokens, start=30)]).tobytes())
    assert results == [results[0]] * 3
    assert min(kept[1:]) > 0


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_the_number_of_rows_changes_no_bit(open_cuda, tmp_path, family):
    model = small(tmp_path, family, "Q8_0", hidden=288)  # more than one warp's share of a stream
    tokens = some_tokens(model, 17)
    with open_cuda(model, expert_cache=9, spec=None) as backend:
        single, *others = (decode_logits(backend, model, tokens, rows).tobytes() for rows in (1, 3, 8))
    assert others == [single, single]


def test_biases_sinks_and_a_kv_ring_change_no_bit_with_placement_or_rows(open_cuda, tmp_path):
    model = small(tmp_path, "gpt-oss", "F32")
    tokens = some_tokens(model, 40)
    fetching = {"expert_cache": 14, "ram_mode": "pinned", "pcie_frac": 0.5, "foresight_slots": 2, "foresight_budget": 4}
    results = []
    for rows, settings in (
        (8, {"expert_cache": 26}),
        (1, fetching | {"prefill": 14}),
        (3, {"expert_cache": 0, "prefill": 14}),
    ):
        with open_cuda(model, **settings) as backend:
            prefilled = prefill_logits(backend, model, tokens, [11, 25, 34])
            results.append(np.vstack([prefilled, decode_logits(backend, model, tokens, rows, start=34)]))
            assert (backend.counters.cpu_experts > 0) == (rows != 8)
    assert np.isfinite(results[0]).all()
    assert [result.tobytes() for result in results[1:]] == [results[0].tobytes()] * 2


@pytest.mark.parametrize(("family", "heads"), [("qwen3moe", 2), ("qwen3moe", 6), ("qwen3moe", 16), ("gpt-oss", 6)])
def test_rows_keep_their_bits_whichever_share_a_tile_of_attention(open_cuda, tmp_path, monkeypatch, family, heads):
    model = small(tmp_path, family, "F32", heads=heads, kv_heads=2)
    tokens, results = some_tokens(model, 75), []
    for rows in 1024, 7:
        monkeypatch.setattr(prefill_ops, "_PAIRS_A_LAUNCH", 0)
        monkeypatch.setattr(prefill_ops, "_LEAST_ROWS_A_LAUNCH", rows)
        with open_cuda(model, expert_cache=model.expert_count) as backend:
            results.append(prefill_logits(backend, model, tokens, [18, 75]))
    assert errors(reference_logits(model, tokens)[[17, 74]], results[0]).max() < 5e-3
    assert results[1].tobytes() == results[0].tobytes()


@pytest.mark.parametrize("family", ["qwen4exp", "qwen35moe", "gpt-oss"])
def test_fused_tensors_change_no_bit(open_cuda, tmp_path, family):
    apart = small(tmp_path, family, "F32")
    tokens, results = some_tokens(apart, 7), []
    for model in apart, load(fuse(tmp_path / "small.gguf", tmp_path / "fused.gguf")):
        with open_cuda(model, expert_cache=9, ram_mode="mmap") as backend:
            prefilled = prefill_logits(backend, model, tokens, [5])
            results.append(np.vstack([prefilled, decode_logits(backend, model, tokens, start=5)]).tobytes())
    assert results[0] == results[1]


def test_a_stalled_pool_ends_the_step_and_the_next_sequence_is_right(open_cuda, tmp_path, monkeypatch):
    model = small(tmp_path, "granitemoe", "Q8_0")
    tokens = some_tokens(model, 3)
    with open_cuda(model, expert_cache=0) as backend:
        before = decode_logits(backend, model, tokens)
        with monkeypatch.context() as patch, pytest.raises(EngineFault, match="CPU took more than"):
            patch.setattr(ExpertService, "watch", lambda self: None)
            patch.setattr(decoder, "POOL_TRIES", 1)
            decode_logits(backend, model, tokens[::-1])
        assert decode_logits(backend, model, tokens).tobytes() == before.tobytes()


def test_a_pool_that_is_starved_for_a_while_costs_only_time(open_cuda, tmp_path, monkeypatch):
    model = small(tmp_path, "qwen4exp", "F32")
    tokens, watch, starved = some_tokens(model, 9), ExpertService.watch, iter([False, True, False, False])
    with open_cuda(model, expert_cache=0) as backend:
        before = decode_logits(backend, model, tokens, rows=3)
        monkeypatch.setattr(ExpertService, "watch", lambda self: next(starved) or watch(self))
        assert decode_logits(backend, model, tokens, rows=3).tobytes() == before.tobytes()
    assert not list(starved)


@pytest.mark.gpu
def test_a_gpu_that_takes_too_long_ends_the_step_and_gets_no_more_work(tmp_path, monkeypatch):
    model = small(tmp_path, "granitemoe", "Q8_0")
    tokens = some_tokens(model, 3)
    with opened(model, device="cuda", expert_cache=model.expert_count) as backend:
        decode_logits(backend, model, tokens)
        monkeypatch.setattr(driver, "TIMEOUT_S", 0.02)
        torch.cuda._sleep(10**9)  # cycles
        for _ in range(2):
            with pytest.raises(LastingFault, match="card did not finish"):
                decode_logits(backend, model, tokens)
            torch.cuda.synchronize()


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_nan_reaches_the_logits_and_leaves_no_trace(open_cuda, tmp_path, family):
    model = small(tmp_path, family, "Q8_0")
    tokens = some_tokens(model, 3)
    spoilt = embed(model, tokens, 0, 3)
    spoilt.embeddings[1, 5] = np.nan
    with open_cuda(model, expert_cache=9) as backend:
        before = decode_logits(backend, model, tokens[:2])
        for run in (lambda step: backend.decode(step).logits()), (lambda step: backend.prefill(step)()):
            assert np.isnan(run(spoilt)[-1]).all()
        backend.end_prefill()
        assert decode_logits(backend, model, tokens[:2]).tobytes() == before.tobytes()
