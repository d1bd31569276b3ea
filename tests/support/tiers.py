"""Drives an expert tier with no model running: steps with made-up routing, and copies that complete when told to."""

import ctypes
from concurrent.futures import Executor, Future

import numpy as np

from greenroom.backends.cpu.dispatch import decide
from greenroom.experts import prefill
from greenroom.experts.layout import ExpertLayout
from greenroom.experts.slot_memory import RamSlots
from greenroom.experts.tier import ExpertTier
from greenroom.settings import Settings
from tests.support.feeding import load
from tests.support.tiny import write_tiny

LAYERS, EXPERTS, USED = 3, 16, 2


def mixed_model(folder, layers=LAYERS):
    """Every third layer's experts, from the second on, are smaller than the others."""
    types = {f"blk.{layer}.ffn_up_exps": "Q4_0" for layer in range(1, layers, 3)}
    sizes = {"layers": layers, "experts": EXPERTS, "used": USED, "hidden": 64, "width": 32}
    return load(write_tiny(folder / "mixed.gguf", "granitemoe", types, **sizes))


def tier_for(model, memory=None, executor=None, **chosen):
    tier = ExpertTier(model, Settings(**chosen), memory or SpoilingSlots(), executor=executor)
    tier.load()
    return tier


class LateCopies(Executor):
    """A copy runs when the test says so, or else at the last moment: when the tier waits for it."""

    def __init__(self):
        self.queued = []

    def submit(self, work, *arguments):
        self.queued.append(_LateCopy(self.queued, lambda: work(*arguments)))
        return self.queued[-1]


class _LateCopy(Future):
    def __init__(self, queue, work):
        super().__init__()
        self.queue, self.work = queue, work

    def run(self):
        self.queue.remove(self)
        self.set_result(self.work())

    def result(self, timeout=None):
        if not self.done():
            self.run()
        return super().result()


class Cancelled(Exception):
    pass


def ask(tier, model, routed, predicted=None, cancel_at=None):
    """One step of one row. It checks the bytes of each expert that it is to compute, and says where each ran."""
    layers = len(model.layers)
    routed = np.broadcast_to(routed, (layers, USED))[:, None]
    predicted = routed if predicted is None else np.broadcast_to(predicted, (layers, USED))[:, None]
    with tier.step(1) as dispatch:
        for layer in range(layers):
            if layer == cancel_at:
                raise Cancelled
            copies = decide(dispatch, layer, routed[layer], predicted[layer + 1] if layer + 1 < layers else None)
            for of_layer, slots in (layer, copies.fetched), (layer + 1, copies.prefetched):
                for expert, slot in slots.items():
                    RamSlots().copy(tier.host_copies.pieces(np.array([of_layer * EXPERTS + expert]), np.array([slot])))
            for expert in routed[layer, 0].tolist():
                if slot := copies.fetched.get(expert) or dispatch.table[layer, expert]:
                    assert_slot_holds(model, layer, expert, slot)
        return dispatch.placement[:, 0].copy()


def stream(tier, model, layer, routed, tokens=20):
    """One layer of a prefill whose tokens all ask for `routed`. Says how many of the streamed experts were kept."""
    tier.synchronize()
    size, before = ExpertLayout.of(model.layers[layer].moe.experts).nbytes, tier.counters.swaps
    bank = RamSlots()
    absent = layer * EXPERTS + np.flatnonzero(tier.table[layer] == 0)
    addresses = bank.allocate(size * len(absent)) + size * np.arange(len(absent))
    bank.copy(tier.host_copies.pieces(absent, addresses))
    prefill.note_routing(tier, np.broadcast_to(routed, (1, tokens, USED)), layer)
    if len(absent):
        prefill.keep(tier, absent, addresses, tokens, bank.copy)
    return tier.counters.swaps - before


class SpoilingSlots(RamSlots):
    """Memory that the cache gives up gets other bytes."""

    def __init__(self, link_limit=None):
        super().__init__(link_limit)
        self.sizes = {}

    def allocate_elastic(self, size):
        address = self.allocate(size)
        self.sizes[address] = size
        return address

    def resize(self, address, size):
        ctypes.memset(address + size, 0xFF, max(self.sizes[address] - size, 0))
        self.sizes[address] = size
        return size


def resize(tier, share):
    """To this share of the cache's full size."""
    most = sum(size * len(size_class.slots) for size, size_class in tier.cache.by_size.items())
    tier.resize(int(share * most), RamSlots().copy)


def assert_slot_holds(model, layer, expert, slot):
    _assert_holds(model, layer, expert, slot + np.array(ExpertLayout.of(model.layers[layer].moe.experts).offsets))


def assert_all_is_as_named(model, tier):
    for layer, expert in np.ndindex(tier.table.shape):
        _assert_holds(model, layer, expert, tier.host_copies.addresses[layer, expert])
        if slot := tier.table[layer, expert]:
            assert_slot_holds(model, layer, expert, slot)


def _assert_holds(model, layer, expert, addresses):
    for matrix, address in zip(model.layers[layer].moe.experts.matrices, addresses.tolist(), strict=True):
        size = matrix.matrix_bytes
        if ctypes.string_at(address, size) != matrix.stack[expert].tobytes():
            raise AssertionError(f"other bytes than those of expert {expert} in layer {layer}")
