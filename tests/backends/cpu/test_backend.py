"""What the CPU backend promises beyond accuracy: no setting moves a bit, and slots are really used."""

import ctypes

import numpy as np
import pytest

from greenroom import native
from greenroom.backends.cpu import backend as backend_module
from greenroom.experts.layout import cache_bytes
from greenroom.experts.slot_memory import RamSlots
from greenroom.generation.inputs import embed
from tests.support.feeding import decode_logits, load, opened, prefill_logits
from tests.support.tiny import FAMILIES, WINDOW, rewrite, write_tiny

TOKENS = np.random.default_rng(0).integers(0, 300, 70).tolist()  # twice the indexer's budget
TYPES = {"": "Q8_0", "gate_exps": "Q2_0", "up_exps": "Q4_K", "0.ffn_down_exps": "Q6_K", "gate_inp": "BF16"}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return load(write_tiny(tmp_path_factory.mktemp("cpu") / "model.gguf", request.param, TYPES, heads=6))


@pytest.fixture(scope="module")
def expected(model):
    with opened(model, cpu_isa="scalar", pool_workers=1, expert_cache=0) as backend:
        logits = decode_logits(backend, model, TOKENS, rows=1)
    assert np.isfinite(logits).all() and len(np.unique(logits.argmax(1))) > 10
    return logits


@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("isa", ["avx2", "avxvnni", "avx512"])
def test_threads_and_instruction_sets_move_no_bit(model, expected, isa, workers):
    if isa not in native.supported_isas():
        pytest.skip(f"this CPU has no {isa}")
    with opened(model, cpu_isa=isa, pool_workers=workers) as backend:
        assert decode_logits(backend, model, TOKENS, rows=3).tobytes() == expected.tobytes()


def test_rows_in_a_step_and_earlier_sequences_move_no_bit(model, expected):
    with opened(model, pool_workers=2, max_context=len(TOKENS)) as backend:
        for rows in range(1, 9):
            decode_logits(backend, model, TOKENS[::-1][: 8 * rows + 1])
            assert decode_logits(backend, model, TOKENS, rows).tobytes() == expected.tobytes(), rows


@pytest.mark.parametrize("model", ["gpt-oss"], indirect=True)
def test_the_size_of_a_sliding_windows_ring_moves_no_bit(model, expected):
    stops = [14, 15, 29, 43]
    assert model.layers[0].mixer.cached_tokens(512, 14) == 14 + WINDOW
    with opened(model, prefill=14) as backend:
        assert prefill_logits(backend, model, TOKENS, stops).tobytes() == expected[np.array(stops) - 1].tobytes()
        assert decode_logits(backend, model, TOKENS, start=43).tobytes() == expected[43:].tobytes()


def test_prefill_has_the_bits_of_decode_steps(model, expected):
    stops = [1, 38, 41, 60]
    with opened(model, pool_workers=3, expert_cache=9) as backend:
        assert prefill_logits(backend, model, TOKENS, stops).tobytes() == expected[np.array(stops) - 1].tobytes()
        assert decode_logits(backend, model, TOKENS, start=60).tobytes() == expected[60:].tobytes()


@pytest.mark.parametrize("lag", [1, "nowait"])
@pytest.mark.parametrize("slots", [0, 13, 63, 64])
def test_the_cache_moves_no_bit(model, expected, slots, lag):
    with opened(model, pool_workers=2, expert_cache=slots, adapt_lag=lag) as backend:
        assert decode_logits(backend, model, TOKENS, rows=2).tobytes() == expected.tobytes()
        counters = backend.counters
    assert counters.expert_lookups == len(TOKENS) * len(model.layers) * model.experts_used
    assert (counters.cache_hits == 0) == (slots == 0)
    assert slots < model.expert_count or counters.cpu_experts == 0
    assert slots != 13 or counters.swaps > 0


def test_a_cached_expert_is_computed_from_its_slot(model, expected, monkeypatch):
    stores = []

    class WatchedSlots(RamSlots):
        def allocate(self, size):
            stores.append((super().allocate(size), size))
            return stores[-1][0]

    monkeypatch.setattr(backend_module, "RamSlots", WatchedSlots)
    with opened(model, expert_cache=model.expert_count) as backend:
        assert sum(size for _, size in stores) == cache_bytes(model, model.expert_count)
        for address, size in stores:
            ctypes.memset(address, 0, size)
        assert np.abs(decode_logits(backend, model, TOKENS[:4]) - expected[:4]).max() > 0.1


@pytest.mark.parametrize(
    "name", ["0.ffn_gate_inp", "0.ffn_up_exps", "3.attn_k", "3.attn_v", "0.ssm_alpha", "1.ple_key"]
)
def test_a_nan_in_the_weights_reaches_the_logits(tiny_qwen, tmp_path, name):
    def poisoned(values):
        values[..., -1, 0] = -np.nan
        return values

    model = load(rewrite(tiny_qwen, tmp_path / "nan.gguf", tensors={f"blk.{name}.weight": poisoned}))
    with opened(model) as backend:
        assert np.isnan(decode_logits(backend, model, TOKENS[:3])).all()


def test_a_sequence_of_nans_leaves_nothing_behind(model, expected):
    step = embed(model, TOKENS, 0, 50)
    step.embeddings[:] = np.nan
    with opened(model) as backend:
        assert np.isnan(backend.prefill(step)()).all()
        assert decode_logits(backend, model, TOKENS).tobytes() == expected.tobytes()


def test_a_step_that_would_overrun_a_buffer_is_refused(model):
    with opened(model, max_context=20, prefill=10) as backend:
        with pytest.raises(ValueError, match="do not fit 20 tokens"):
            backend.decode(embed(model, TOKENS, 19, 21))
        with pytest.raises(ValueError, match="more than the 10"):
            backend.prefill(embed(model, TOKENS, 0, 11))
        with pytest.raises(ValueError, match="more than the 8"):
            backend.decode(embed(model, TOKENS, 0, 9))
