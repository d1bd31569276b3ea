"""Half a million copies, each read back and compared with the file, while everything that can move experts does."""

import numpy as np
import pytest

from tests.support.feeding import decode_logits, load, opened, prefill_logits
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.gpu


def test_no_copy_goes_wrong_in_resident_mode_with_heavy_swapping_and_foresight(tmp_path):
    sizes = {"layers": 48, "experts": 64, "used": 8, "hidden": 64, "width": 64, "heads": 1, "kv_heads": 1}
    model = load(write_tiny(tmp_path / "many.gguf", "granitemoe", **sizes))
    heavy = {
        "expert_cache": 1100,
        "ram_mode": "resident",
        "adapt_swaps": 500,
        "adapt_decay": 0.3,
        "adapt_lag": "nowait",
    }
    heavy |= {"foresight_slots": 4, "foresight_budget": 192, "pcie_frac": 0.4, "verify": True, "pool_workers": 2}
    rng = np.random.default_rng(0)
    with (
        opened(model, device="cuda", **heavy) as backend,
        opened(model, device="cuda", **heavy | {"verify": False}) as unchecked,  # which reuses its staging slots
        opened(model, device="cuda", expert_cache=model.expert_count) as full,
    ):
        for _ in range(40):
            tokens = rng.integers(0, model.vocab, 400).tolist()
            logits = []
            for each in backend, unchecked, full:
                prefilled = prefill_logits(each, model, tokens, [30])
                logits.append(prefilled.tobytes() + decode_logits(each, model, tokens, rows=1, start=30).tobytes())
            assert logits[0] == logits[1] == logits[2]
            done = backend.counters
            if done.verified_ok >= 500_000:
                break
    print(done)
    assert done.verified_ok >= 500_000 and done.verified_bad == 0
    assert min(done.swaps, done.foresight_copies, done.foresight_hits, done.pcie_fetches, done.cpu_experts) > 10_000
