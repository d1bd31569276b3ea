"""The emulator runs a CUDA graph's branches as late as it may. Here the prefetches run as early, so that a slot that
is overwritten before its last reader shows."""

import numpy as np

from greenroom.backends.cuda.dispatch import DeviceDispatch
from greenroom.backends.cuda.launch import Branch
from greenroom.experts.reserved_slots import ReservedSlots
from greenroom.planner import cuda_memory
from tests.backends.cuda.test_backend import small
from tests.backends.cuda.test_batches import opened
from tests.support.batches import check_batches
from tests.support.emulator import EmulatedGpu


class EarlyPrefetches(EmulatedGpu):
    def capture(self, launches):
        for launch in launches:
            if launch.branch is Branch.PREFETCH:
                launch.branch = None
        return super().capture(launches)


def test_second_uses_change_no_bit_among_prefills_and_steps_that_fail(builder, tmp_path, monkeypatch):
    model, rng = small(tmp_path, "granitemoe", "F32", layers=6, experts=24, width=32), np.random.default_rng(0)
    used_again, collect, take_stall = [], ReservedSlots.collect, DeviceDispatch.take_stall

    def counting(reserved, dispatch):
        firsts = np.arange(len(model.layers))[:, None, None] * model.experts_per_layer
        used_again.extend(np.intersect1d(reserved.used_again, dispatch.routing[:, : dispatch.rows] + firsts))
        return collect(reserved, dispatch)

    monkeypatch.setattr(ReservedSlots, "collect", counting)
    monkeypatch.setattr(DeviceDispatch, "take_stall", lambda dispatch: take_stall(dispatch) or rng.random() < 0.1)
    monkeypatch.setattr(cuda_memory, "_chunk_bytes", lambda *_: 1000)
    copies = {"ram_mode": "resident", "pcie_frac": 0.5, "foresight_slots": 4, "foresight_budget": 24, "spec": 1}
    with opened(EarlyPrefetches(builder), model, expert_cache=72, prefill=12, **copies) as backend:
        check_batches(backend, model, 12, [0, 0, 24, 5])
    assert len(used_again) > 10
