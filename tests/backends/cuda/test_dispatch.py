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

LAYERS, EXPERTS, USED, HIDDEN, OFFERS = 3, 40, 10, 32, 30
ORDERS = ("table", "sources", "reserved", "slot_ranges", "fetch_rule", "placement", "filled", "fetches", "timeline")


def random_window(rng):
    model = SimpleNamespace(layers=range(LAYERS), experts_per_layer=EXPERTS, experts_used=USED)
    dispatch = Dispatch(model, OFFERS, np.zeros)
    dispatch.table[:] = rng.integers(1, 2**40, dispatch.table.shape) * (rng.random(dispatch.table.shape) < rng.random())
    dispatch.sources[:] = rng.integers(1, 2**40, dispatch.table.shape) * (rng.random(dispatch.table.shape) < 0.8)
    dispatch.reserved[:] = rng.integers(1, 2**40, OFFERS)
    dispatch.filled[:] = -1
    landing = rng.integers(0, 20)
    dispatch.slot_ranges[:] = [(0, landing, 20 + 3 * layer, rng.integers(0, 4)) for layer in range(LAYERS)]
    dispatch.fetch_rule[:] = rng.choice([0, 0.3, 0.55, 1]), rng.integers(2), rng.random(), rng.integers(2)
    return dispatch


def test_the_kernel_decides_as_the_rules_say(new_gpu):
    rng, kernel = np.random.default_rng(0), Kernel("dispatch", f"dispatch_experts<{EXPERTS}, {USED}, {HIDDEN}>")
    with closing(new_gpu()) as gpu, gpu.working():
        mailbox = gpu.shared((mailbox_bytes(HIDDEN, USED),), np.uint8)
        for _ in range(60):
            dispatch, rows = random_window(rng), int(rng.choice([1, 1, 3, 8]))
            card = {name: torch.from_numpy(copy.copy(getattr(dispatch, name))).to(gpu.device) for name in ORDERS}
            lists = torch.zeros(2, 257, dtype=torch.int64, device=gpu.device)
            experts, weights, landed, doorbell = torch.zeros(4, 8 * USED, dtype=torch.int32, device=gpu.device)
            slots = torch.zeros(8 * USED, dtype=torch.int64, device=gpu.device)
            for layer in range(LAYERS):
                logits = rng.integers(-9, 9, (2, rows, EXPERTS)).astype(np.float32)  # with many ties
                routed, foreseen = np.argsort(-logits, kind="stable")[..., :USED]
                foresees = layer + 1 < LAYERS
                this, following = torch.from_numpy(logits).to(gpu.device)
                routing, orders = (experts, weights, slots), (*card.values(), landed)
                arguments = this, following if foresees else None, rows, layer, routing, orders, *lists, Activation()
                gpu.launch(Launch(kernel, (1,), 512, *arguments, doorbell, mailbox.ctypes.data))

                copies = decide(dispatch, layer, routed, foreseen if foresees else None)
                assert experts[: rows * USED].tolist() == routed.ravel().tolist()
                expected = [copies.fetched.get(e, dispatch.table[layer, e]) for e in routed.ravel().tolist()]
                assert slots[: rows * USED].tolist() == expected
                for which, chosen in enumerate([copies.fetched, copies.prefetched][: 1 + foresees]):
                    words = [word for e, slot in chosen.items() for word in (slot, dispatch.sources[layer + which, e])]
                    assert lists[which, : 1 + len(words)].tolist() == [len(chosen), *words]
            for name in "table", "placement", "filled", "fetches":
                assert card[name].tolist() == getattr(dispatch, name).tolist(), name
