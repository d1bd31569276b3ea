"""Flash-Next's real widths and types, on four layers of the stand-in."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from greenroom.experts.layout import cache_bytes
from greenroom.generation.inputs import embed
from greenroom.planner.cuda_memory import fixed_vram_bytes
from greenroom.settings import Settings
from tests.support.feeding import ACCURACY_BAR, decode_logits, load, mean_kl, opened, prefill_logits

pytestmark = pytest.mark.gpu

PROMPT = 2100  # past the indexer's budget
TOKENS = list(range(1000, 1000 + PROMPT + 24))


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    path = tmp_path_factory.mktemp("standin") / "standin.gguf"
    command = [sys.executable, "-m", "benchmarks.standin", path, "--layers", "4", "--experts", "40"]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    yield load(path)
    if sys.platform != "win32":  # which cannot delete a mapped file
        path.unlink()


def prefill_and_decode(backend, model, rows):
    prefilled = prefill_logits(backend, model, TOKENS, [2048, PROMPT])
    return np.vstack([prefilled, decode_logits(backend, model, TOKENS, rows, start=PROMPT)])


def on_the_gpu(model, slots, **chosen):
    common = {"device": "cuda", "max_context": 4096, "prefill": 2048, "ram_mode": "pinned", "pool_workers": 3}
    return opened(model, expert_cache=slots, **common | chosen)


def test_logits_are_the_same_bytes_wherever_the_experts_are(standin):
    """After a short prompt and after a prefilled one."""
    fifth, half = standin.expert_count // 5, standin.expert_count // 2
    foresight = {"foresight_slots": 4, "foresight_budget": 16, "verify": True}
    placements = [
        (standin.expert_count, {"ram_mode": "mmap"}),
        (0, {"pool_workers": 6, "cpu_isa": "avx2"}),
        (fifth, {"adapt_lag": 1, "pool_workers": 8, "cpu_isa": "scalar"}),
        (fifth, {"adapt_lag": "nowait", "pcie_frac": 1.0, "link_limit": 6}),
        (half, {"ram_mode": "mmap", "adapt_lag": 4, "pool_workers": 1, **foresight}),
        (half, {"ram_mode": "resident", "pcie_frac": 0.5, **foresight}),
        (half, {"pcie_frac": None, "foresight_slots": 2}),
        (half, {"pcie_frac": 0.5, "foresight_slots": 2, "cuda_graphs": "off", "lock_limit": 0.1}),
        (half, {"pcie_frac": 0.5, "foresight_slots": 2, "cuda_pdl": "off"}),
    ]
    results, counters = [], []
    for slots, chosen in placements:
        with on_the_gpu(standin, slots, **chosen) as backend:
            results.append(
                np.vstack([decode_logits(backend, standin, TOKENS[:20]), prefill_and_decode(backend, standin, 1)])
            )
            counters.append(backend.counters)
    assert [result.tobytes() == results[0].tobytes() for result in results] == [True] * len(placements)
    assert results[0][-24:].argmax(-1).tolist() == [token + 1 for token in TOKENS[PROMPT:]]
    every, none, waiting, fetching, mapped, resident, governed, *_ = counters
    assert (every.cache_hits, none.cpu_experts) == (every.expert_lookups, none.expert_lookups)
    assert min(waiting.swaps, waiting.swap_wait_ms, fetching.pcie_fetches, mapped.foresight_copies) > 0
    assert min(resident.foresight_hits, resident.pcie_fetches, resident.verified_ok, governed.foresight_copies) > 0


def test_no_size_of_step_and_no_kv_offload_changes_a_bit(standin):
    with on_the_gpu(standin, 32, spec=None) as backend:
        results = [prefill_and_decode(backend, standin, rows).tobytes() for rows in range(1, 9)]
    with on_the_gpu(standin, 32, kv_resident=1024) as backend:
        results += [prefill_and_decode(backend, standin, rows).tobytes() for rows in (1, 8)]
    assert [result == results[0] for result in results] == [True] * 10


def test_logits_match_the_reference(standin):
    threads = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        with opened(standin, backend="reference", max_context=4096, prefill=2048) as backend:
            every_row = backend.prefill_all(backend.sequence, embed(standin, TOKENS, 0, len(TOKENS)))
    finally:
        torch.set_num_threads(threads)
    truth = every_row[[2047, *range(PROMPT - 1, len(TOKENS))]]
    with on_the_gpu(standin, 32) as backend:
        logits = prefill_and_decode(backend, standin, 1)
    assert mean_kl(truth, logits) <= ACCURACY_BAR
    # The stand-in counts even with a wrong layer, so that KL says little.
    assert np.median(np.linalg.norm(logits - truth, axis=1) / np.linalg.norm(truth, axis=1)) < 0.015


def test_a_full_prefill_chunk_stays_within_the_planned_memory(standin):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with on_the_gpu(standin, 32) as backend:
        backend.prefill(embed(standin, TOKENS, 0, 2048))
        backend.end_prefill()
    planned = fixed_vram_bytes(standin, Settings(max_context=4096, prefill=2048))
    outside_torch = planned["runtime"] * 3 // 4
    assert torch.cuda.max_memory_reserved() - before <= sum(planned.values()) - outside_torch + cache_bytes(standin, 32)
