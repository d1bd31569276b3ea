"""A stand-in for the GPU that runs the real kernel sources on the CPU, so that CI tests the whole CUDA backend.

It knows nothing of speed, of races between blocks or streams, or of the few lines of PTX in intrinsics.cuh.
"""

import contextlib
import ctypes
import platform
import shutil
import subprocess
import sys
import threading
from math import prod
from pathlib import Path

import numpy as np
import torch

from greenroom.backends.cuda.gpu import QUAD, paced_link
from greenroom.native.cuda_sources import source_folder
from tests.support.tiers import SpoilingSlots

HERE = Path(__file__).parent
COMPILE = [
    "g++",
    "-std=c++20",
    "-O1",
    "-mfma",
    "-mf16c",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fPIC",
    "-shared",
]


def is_available():
    return sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("g++") is not None


class KernelBuilder:
    """Builds kernels into shared libraries, once for all the emulated GPUs of a test run."""

    def __init__(self, folder):
        self.folder, self.functions = folder, {}
        self.lock = threading.RLock()  # the runtime runs one kernel at a time
        self.runtime = folder / "threads.so"
        subprocess.run([*COMPILE, "-O2", HERE / "threads.cpp", "-o", self.runtime], check=True)

    def build(self, kernels):
        with self.lock:
            self._build(kernels)

    def _build(self, kernels):
        wanted = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.functions]
        if not wanted:
            return
        lines = [f'#include "{HERE / "cuda.h"}"']
        lines += [f'#include "{source_folder() / file}.cuh"' for file in sorted({kernel.file for kernel in wanted})]
        lines += [f"EXPORT_KERNEL(kernel_{number}, {kernel.name})" for number, kernel in enumerate(wanted)]
        path = self.folder / f"kernels{len(self.functions)}.so"
        command = [*COMPILE, "-w", "-xc++", "-", "-xnone", self.runtime, "-o", path]
        subprocess.run(command, input="\n".join(lines).encode(), check=True)
        library = ctypes.CDLL(str(path))
        self.functions |= {kernel: library[f"kernel_{number}"] for number, kernel in enumerate(wanted)}


class EmulatedGpu(SpoilingSlots):
    device, name, uuid = torch.device("cpu"), "emulated GPU", "GPU-emulated"
    multiprocessors = 5  # so few that small models fill them

    reaches_pageable_ram = False
    mapping_bytes = 256

    def __init__(self, builder, link_limit=None):
        super().__init__(link_limit)
        self.builder, self.held, self.ahead = builder, [], []
        self.link = paced_link(link_limit, self.device)
        self.aside = self.landed = 0
        self.mapped = {}
        self.budget = 2**40
        """For the cache, the sequences and what is set aside. None if it cannot be read."""

    def working(self):
        return contextlib.nullcontext()

    def allocate(self, size):
        return super().allocate(size + QUAD)

    def reserve_addresses(self, size):
        return self.allocate(size)

    def map(self, address, size):
        """What comes or goes is spoilt."""
        before, self.mapped[address] = self.mapped.get(address, 0), size
        ctypes.memset(address + min(before, size), 0xFF, abs(size - before))
        return size

    def spare_vram(self):
        held = sum(self.sizes.values()) + sum(self.mapped.copy().values()) + self.aside
        return None if self.budget is None else self.budget - held

    def set_aside(self, size):
        self.aside = size

    def shared(self, shape, dtype):
        size = prod(shape) * np.dtype(dtype).itemsize
        self.held.append(torch.zeros(size + QUAD, dtype=torch.uint8))
        return self.held[-1].numpy()[:size].view(dtype).reshape(shape)

    def pin(self, store):
        return store.ctypes.data

    def load(self, kernels, progress):
        """A CUDA graph's kernels are built when it first runs, as most tests run few."""

    def launch(self, launch):
        self.builder.build([launch.kernel])
        with self.builder.lock:
            self.builder.functions[launch.kernel](ctypes.c_void_p(launch.parameters), *launch.grid, launch.threads)

    def capture(self, launches):
        """What is forked runs as late as it may, so that a missing join shows."""
        in_order, forked = [], {}
        for launch in launches:
            in_order += forked.pop(launch.joins, [])
            (forked.setdefault(launch.branch, []) if launch.branch else in_order).append(launch)
        in_order += [launch for branch in forked.values() for launch in branch]
        return lambda: (self.builder.build(launch.kernel for launch in in_order), [*map(self.launch, in_order)])

    def multiply(self, x, weights):
        return torch.from_numpy(np.matmul(x.float().numpy(), weights.float().mT.numpy()))

    def mark_for_others(self):
        return self.mark()

    def copy_ahead(self, pieces, after):
        """A copy spoils its target as early as it may and lands as late, so that a wrong order shows."""
        for target, _, size in pieces.tolist():
            ctypes.memset(target, 0xFF, size)
        self.ahead.append(pieces)
        return self.landed + len(self.ahead)

    def await_copies(self, landed):
        while self.landed < landed:
            self.copy(self.ahead.pop(0))
            self.landed += 1

    def has_landed(self, event):
        return event <= self.landed

    def synchronize(self, mark=None):
        pass

    def describe(self):
        return {}

    def close(self):
        self.held.clear()
