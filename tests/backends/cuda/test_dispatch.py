"""The routing kernel against the CPU backend's plain statement of the same rules."""

import copy
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import torch

from greenroom.backends.cpu.dispatch import decide
from greenroom.backends.cuda.launch import Kernel, Launch
from greenroom.backends.cuda.ops import Activation
from greenroom.experts.cpu_experts import mailbox_bytes
from greenroom.experts.dispatch import Dispatch
from greenroom.experts.layout import ALIGNMENT

LAYERS, EXPERTS, USED, HIDDEN, RESERVED = 3, 40, 10, 32, 30
BUFFERS = ("table", "sources", "reserved", "slot_ranges", "fetch_rule", "placement", "filled", "fetches", "timeline")


def random_dispatch(rng):
    model = SimpleNamespace(layers=range(LAYERS), visits=range(LAYERS), experts_per_layer=EXPERTS, experts_used=USED)
    dispatch = Dispatch(model, RESERVED, np.zeros)
    is_cached = rng.random(dispatch.table.shape) < rng.random()
    dispatch.table[:] = ALIGNMENT * rng.integers(1, 2**40, dispatch.table.shape) * is_cached
    dispatch.sources[:] = rng.integers(1, 2**40, dispatch.table.shape) * (rng.random(dispatch.table.shape) < 0.8)
    dispatch.reserved[:] = ALIGNMENT * rng.integers(1, 2**40, RESERVED)
    dispatch.filled[:] = -1
    staging = rng.integers(0, 20)
    dispatch.slot_ranges[:] = [(0, staging, 20 + 3 * layer, rng.integers(0, 4)) for layer in range(LAYERS)]
    dispatch.fetch_rule[:] = rng.choice([0, 0.3, 0.55, 1]), rng.integers(2), rng.random(), rng.integers(2), 0
    return dispatch


def test_the_kernel_decides_as_the_rules_say(new_gpu):
    rng, kernel = np.random.default_rng(0), Kernel("dispatch", f"dispatch_experts<{EXPERTS}, {USED}, {HIDDEN}>")
    with closing(new_gpu()) as gpu, gpu.working():
        mailbox = gpu.shared((mailbox_bytes(HIDDEN, USED),), np.uint8)
        for _ in range(60):
            dispatch, rows = random_dispatch(rng), int(rng.choice([1, 1, 3, 8]))
            on_gpu = {name: torch.from_numpy(copy.copy(getattr(dispatch, name))).to(gpu.device) for name in BUFFERS}
            lists = torch.zeros(2, 257, dtype=torch.int64, device=gpu.device)
            experts, weights, landed, doorbell = torch.zeros(4, 8 * USED, dtype=torch.int32, device=gpu.device)
            slots, *split = torch.zeros(3, 8 * USED, dtype=torch.int64, device=gpu.device)
            cached = dispatch.table.copy()
            for layer in range(LAYERS):
                logits = rng.integers(-9, 9, (2, rows, EXPERTS)).astype(np.float32)  # with many ties
                routed, predicted = np.argsort(-logits, kind="stable")[..., :USED]
                prefetches = layer + 1 < LAYERS
                this, following = torch.from_numpy(logits).to(gpu.device)
                routing, buffers = (experts, weights, slots), (*on_gpu.values(), landed)
                arguments = this, following if prefetches else None, rows, layer, routing, buffers, *lists, Activation()
                gpu.launch(Launch(kernel, (1,), 512, *arguments, doorbell, mailbox.ctypes.data, tuple(split)))

                copies = decide(dispatch, layer, routed, predicted if prefetches else None)
                assert experts[: rows * USED].tolist() == routed.ravel().tolist()
                expected = [copies.fetched.get(e, dispatch.table[layer, e]) for e in routed.ravel().tolist()]
                assert slots[: rows * USED].tolist() == expected
                assert split[0][: rows * USED].tolist() == cached[layer, routed].ravel().tolist()
                assert (split[0] + split[1])[: rows * USED].tolist() == expected
                for which, chosen in enumerate([copies.fetched, copies.prefetched][: 1 + prefetches]):
                    words = [word for e, slot in chosen.items() for word in (slot, dispatch.sources[layer + which, e])]
                    assert lists[which, : 1 + len(words)].tolist() == [len(chosen), *words]
            assert on_gpu["table"].tolist() == (dispatch.table + (dispatch.table != cached)).tolist()  # IN_FLIGHT
            for name in "placement", "filled", "fetches":
                assert on_gpu[name].tolist() == getattr(dispatch, name).tolist(), name
