"""A GPU that misbehaves in one trial of the self-check. As a module to run, it is the self-check's child with a real
GPU, and the environment's FAULT says where and how, as in `prefill:hang`."""

import os
import sys

import torch

from greenroom.backends.cuda import self_check
from greenroom.backends.cuda.launch import Kernel, Launch


class FaultyGpu:
    """Without `misbehave` it runs only the first block of one kernel, and so gives wrong numbers."""

    def __init__(self, gpu, settings, trial, misbehave=None):
        self._gpu, self._misbehave, self._in_prefill = gpu, misbehave, trial == "prefill"
        self._in_steps = trial == "decode" or getattr(settings, trial) == "on"

    def __getattr__(self, name):
        return getattr(self._gpu, name)

    def launch(self, launch):
        if self._in_prefill and launch.kernel.name.startswith("contract_prefill"):
            launch.grid = 1, 1, 1
            if self._misbehave:
                self._misbehave(self._gpu)
        self._gpu.launch(launch)

    def capture(self, launches):
        if not self._in_steps:
            return self._gpu.capture(launches)
        for launch in launches:
            if launch.kernel.name.startswith("contract_experts"):
                launch.grid = 1, 1, 1
        replay = self._gpu.capture(launches)
        return (lambda: (self._misbehave(self._gpu), replay())) if self._misbehave else replay


def read_a_bad_address(gpu):
    gpu.launch(Launch(Kernel("elementwise", "add_bias"), (1,), 32, 256, 256, 32, 32))


ON_A_REAL_GPU = {
    "wrong": None,
    "illegal address": read_a_bad_address,
    "crash": lambda gpu: os.abort(),
    "hang": lambda gpu: torch.cuda._sleep(10**11),  # cycles
}

if __name__ == "__main__":
    trial, how = os.environ["FAULT"].split(":")
    open_real = self_check.open_gpu
    self_check.open_gpu = lambda index, chosen: FaultyGpu(open_real(index, chosen), chosen, trial, ON_A_REAL_GPU[how])
    self_check.main(*sys.argv[1:])
