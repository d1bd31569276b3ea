"""Part of the GPU's multiprocessors, and only the PC's share of its VRAM."""

import time

import torch
from cuda.bindings import driver

from benchmarks.vram_meter import Vram
from greenroom.backends.cuda.driver import Context, CudaGpu
from greenroom.backends.cuda.status import checked

from .pcs import GIB


class Partition:
    """A green context. Make one to a process, before CUDA starts: the calling thread works in it from then on."""

    def __init__(self, pc):
        self.pc, self.vram = pc, Vram()
        torch.zeros(1, device="cuda")
        device = checked(driver.cuDeviceGet(0))
        handle, stream = checked(driver.cuDevicePrimaryCtxRetain(device)), torch.cuda.default_stream()
        count = torch.cuda.get_device_properties(0).multi_processor_count
        if pc.multiprocessors:
            handle, stream, count = _green_context(device, pc.multiprocessors)
        self.context = Context(handle, stream, count, float(pc.capability) >= 9)
        self.read_gb_s = _read_gb_s()


class ActedGpu(CudaGpu):
    def __init__(self, partition):
        self.partition = partition
        super().__init__(partition.pc.link_gb_s)

    def open_context(self):
        return self.partition.context

    def spare_vram(self):
        return int(self.partition.pc.free_gib * GIB) - self.partition.vram.held_bytes()


def _green_context(device, count):
    whole = checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    (part,) = checked(driver.cuDevSmResourceSplitByCount(1, whole, 0, count)[:2])
    description = checked(driver.cuDevResourceGenerateDesc([part], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = checked(driver.cuGreenCtxCreate(description, device, flags))
    handle = checked(driver.cuCtxFromGreenCtx(green))
    checked(driver.cuCtxSetCurrent(handle))
    raw = checked(driver.cuGreenCtxStreamCreate(green, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    torch.cuda.set_stream(stream := torch.cuda.ExternalStream(int(raw)))
    return handle, stream, part.sm.smCount


def _read_gb_s():
    """Timed inside a CUDA graph, which also shows that one keeps to the green context."""
    values, graph = torch.randn(2**28, device="cuda"), torch.cuda.CUDAGraph()
    values.sum()
    with torch.cuda.graph(graph):
        values.sum()
    graph.replay()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(20):
        graph.replay()
    torch.cuda.synchronize()
    rate = 20 * values.nbytes / (time.perf_counter() - began) / 1e9
    del values, graph
    torch.cuda.empty_cache()
    return rate
