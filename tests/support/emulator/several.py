"""Emulated GPUs that, like real ones without peer access, refuse each other's memory and each other's context."""

import threading
import weakref
from contextlib import contextmanager

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.support.emulator import EmulatedGpu


class ForeignAccess(AssertionError):
    pass


class Bus:
    """Knows whose VRAM each address is, and which GPU each thread works with."""

    def __init__(self, builder):
        self.builder, self.gpus, self.thread = builder, [], threading.local()
        self.owners = {}  # by (start, end)

    def new_gpu(self, link_limit=None):
        self.gpus.append(gpu := _OneOfSeveral(self, link_limit))
        return gpu

    @property
    def current(self):
        return getattr(self.thread, "gpu", None)

    def own(self, gpu, tensor):
        storage = tensor.untyped_storage()
        if (
            storage.nbytes()
            and (span := (storage.data_ptr(), storage.data_ptr() + storage.nbytes())) not in self.owners
        ):
            self.owners[span] = gpu
            weakref.finalize(storage, self.owners.pop, span, None)
        return tensor

    def owner_of(self, tensor):
        storage = tensor.untyped_storage()
        return self.owners.get((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))

    def check(self, gpu, addresses, what):
        foreign = np.array([span for span, owner in self.owners.copy().items() if owner is not gpu]).reshape(-1, 2, 1)
        if ((foreign[:, 0] <= addresses) & (addresses < foreign[:, 1])).any():
            raise ForeignAccess(f"{what} on {gpu.name} has an address of another GPU")


class _Tensors(TorchFunctionMode):
    """A tensor belongs to the GPU that it was made for, or whose tensors it was computed from."""

    def __init__(self, bus):
        super().__init__()
        self.bus = bus

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        bus, given = self.bus, tree_leaves((arguments, keywords))
        result = function(*arguments, **(keywords or {}))
        if not (tensors := [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]):
            return result
        gpus = {bus.gpus[each.index] for each in given if isinstance(each, torch.device) and each.index is not None}
        gpus |= {bus.owner_of(each) for each in given if isinstance(each, torch.Tensor)} - {None}
        if gpus - {bus.current}:
            raise ForeignAccess(f"{function.__name__} would run on another GPU's stream")
        if gpus and function is torch.Tensor.to:
            return bus.own(bus.current, result.clone())
        for tensor in tensors if gpus else ():
            bus.own(bus.current, tensor)
        return result


class _OneOfSeveral(EmulatedGpu):
    """CUDA graphs that wait for another GPU run as late as they may: when the host waits for them."""

    def __init__(self, bus, link_limit):
        self.bus, self.device = bus, torch.device("cpu", len(bus.gpus))
        self.uuid = self.name = f"emulated GPU {len(bus.gpus)}"
        self.queued, self.is_waiting = [], False
        super().__init__(bus.builder, link_limit)

    @contextmanager
    def working(self):
        self.bus.thread.gpu = self
        if getattr(self.bus.thread, "is_watched", False):
            yield
            return
        self.bus.thread.is_watched = True
        try:
            with _Tensors(self.bus):
                yield
        finally:
            self.bus.thread.is_watched = False

    def allocate(self, size):
        address = super().allocate(size)
        self.bus.owners[address, address + size] = self
        return address

    def map(self, address, size):
        self._check([address], "a mapping")
        return super().map(address, size)

    def launch(self, launch):
        self._check(launch.cells, launch.kernel.name)
        if self.queued:
            self.queued.append(lambda: EmulatedGpu.launch(self, launch))
        else:
            super().launch(launch)

    def capture(self, launches):
        for launch in launches:
            self._check(launch.cells, launch.kernel.name)
        replay = EmulatedGpu(self.builder).capture(launches)

        def start():
            self._check([], "a CUDA graph")
            self.queued.append(replay) if self.is_waiting else replay()

        return start

    def multiply(self, x, weights):
        self._check([x.data_ptr(), weights.data_ptr()], "a product")
        return self.bus.own(self, super().multiply(x, weights))

    def mark(self):
        self._check([], "an event")
        return self

    def await_mark(self, mark):
        self._check([], "a wait")
        assert mark in self.bus.gpus and mark is not self
        self.is_waiting = True

    def synchronize(self, mark=None):
        assert (mark or self.mark()) is self
        self.is_waiting = False
        while self.queued:
            self.queued.pop(0)()

    def copy(self, pieces):
        self.bus.thread.gpu = self
        self._check(pieces[:, :2].ravel(), "a copy")
        super().copy(pieces)

    def copy_back(self, pieces, after=None):
        assert after in (None, self)
        self.bus.thread.gpu = self
        self._check(pieces[:, :2].ravel(), "a copy")
        super().copy_back(pieces)

    def _check(self, addresses, what):
        if self.bus.current is not self:
            raise ForeignAccess(f"{what} for {self.name} came while another GPU's context was current")
        self.bus.check(self, np.array(addresses, np.int64), what)
