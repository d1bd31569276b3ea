"""Part of the GPU's multiprocessors, and only the PC's share of its VRAM."""

import torch
from cuda.bindings import driver

from benchmarks.vram_meter import Vram
from greenroom.backends.cuda.driver import Context, CudaGpu, primary_context
from greenroom.backends.cuda.status import checked

from .pcs import GIB


class Partition:
    """A green context. Make one to a process, before CUDA starts: the calling thread works in it from then on."""

    def __init__(self, pc):
        self.pc, self.vram = pc, Vram()
        handle, stream, count, _ = primary_context()
        torch.zeros(1, device="cuda")
        if pc.multiprocessors:
            handle, stream, count = _green_context(checked(driver.cuDeviceGet(0)), pc.multiprocessors)
        self.context = Context(handle, stream, count, float(pc.capability) >= 9)
        self.read_gb_s = _read_gb_s()
        torch.cuda.empty_cache()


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
    values, (began, ended) = torch.randn(2**28, device="cuda"), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    values.sum()
    began.record()
    for _ in range(20):
        values.sum()
    ended.record()
    ended.synchronize()
    return 20 * values.nbytes / began.elapsed_time(ended) / 1e6
