"""The kernels that choose: the next token, against the host's sampler, and the indexer's blocks, against a sort."""

from contextlib import closing

import numpy as np
import pytest
import torch

from greenroom.backends.cuda.launch import Kernel, Launch
from greenroom.generation.sampling import Sampling, candidates


def drawn(gpu, logits, rule, uniforms):
    rows, vocab = logits.shape
    given, draws = (torch.tensor(np.float32(values), device=gpu.device) for values in (logits, [*rule, *uniforms]))
    surveys, out = torch.zeros(rows, 2048, device=gpu.device), torch.zeros(rows, 2, device=gpu.device)
    survey = Launch(Kernel("sampling", f"survey_logits<{vocab}>"), (128, rows), 256, given, surveys)
    draw = Launch(Kernel("sampling", f"draw_tokens<{vocab}>"), (rows,), 1024, given, surveys, draws, out)
    gpu.capture([survey, draw])()
    return out.view(torch.int32)[:, 0].tolist()


@pytest.mark.parametrize("vocab", [301, 70_001])
def test_the_card_draws_what_the_host_would(new_gpu, vocab):
    rng, seen = np.random.default_rng(0), set()
    with closing(new_gpu()) as gpu, gpu.working():
        for rule in (0.7, 40, 0.95, 0), (1, 128, 1, 0), (1.5, 20, 0.5, 0), (1, 60, 1, 0.3), (1, 1, 1, 0), (2, 5, 0, 1):
            logits, uniforms = np.float32(rng.standard_normal((3, vocab)) * 2 - 20), rng.random(3)
            logits[2] = logits[2].round(1)  # with ties, also at the k-th
            expected = []
            for row, uniform in zip(logits, uniforms, strict=True):
                ids, weights = candidates(row, row.max(), Sampling(*rule))
                seen.add(place := int(np.searchsorted(weights.cumsum(), uniform * weights.sum(), side="right")))
                expected.append(ids[place])
            assert drawn(gpu, logits, rule, uniforms) == expected
    assert len(seen) > 6


def test_greedy_takes_the_first_of_equals_and_leaves_bad_logits_to_the_host(new_gpu):
    logits = np.random.default_rng(0).standard_normal((5, 70_001), np.float32)
    logits[0, [69_000, 500, 70_000]] = 9
    logits[1:4, 7] = np.nan, np.inf, -np.inf
    logits[4] = 0
    with closing(new_gpu()) as gpu, gpu.working():
        assert drawn(gpu, logits, (0, 1, 1, 0), []) == [500, -1, -1, -1, -1]


@pytest.mark.parametrize("blocks", [513, 20_001])
def test_the_best_blocks_are_kept_and_of_equals_the_earliest(new_gpu, blocks):
    rng, stride = np.random.default_rng(0), 20_004
    spread = rng.integers(0, 2**30, stride)
    scores = np.int32([spread, spread >> 22, spread * (rng.random(stride) < 0.01), spread * 0])
    kernel = Kernel("indexer", "select_blocks<Heads<1, 1, 64, 0, 16, 0, 4, 32, 4, 512, 0, 0, 0, 0>>")
    with closing(new_gpu()) as gpu, gpu.working():
        given, place = (torch.tensor(np.int32(v), device=gpu.device) for v in (scores, [4 * blocks - 1, 0, 0, 0]))
        selected = torch.zeros(4, 512, dtype=torch.int32, device=gpu.device)
        gpu.launch(Launch(kernel, (4,), 1024, given, stride, place, 0, selected))
        expected = np.argsort(-scores[:, :blocks], kind="stable")[:, :512]
        assert np.sort(selected.cpu().numpy()).tolist() == np.sort(expected).tolist()
