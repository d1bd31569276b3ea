"""A GPU that holds no bytes and runs no kernel, for going through the launches of a model of any size."""

import torch

from tests.support.emulator import EmulatedGpu


class HollowGpu(EmulatedGpu):
    def __init__(self, multiprocessors=48):
        super().__init__(None)
        self.multiprocessors, self._end = multiprocessors, 1 << 60

    def allocate(self, size):
        address, self._end = self._end, self._end + -(-size // 4096) * 4096 + 4096
        return address

    allocate_elastic = allocate

    def map(self, address, size):
        return size

    resize = map

    def spare_vram(self):
        return None

    def copy(self, pieces, after=None):
        pass

    copy_back = copy

    def copy_ahead(self, pieces, after):
        return 0

    def launch(self, launch):
        pass

    def capture(self, launches):
        return lambda: None

    def multiply(self, x, weights):
        return torch.empty(*x.shape[:-1], weights.shape[-2])
