"""How full the VRAM and the RAM are right now."""

import os
from contextlib import suppress
from typing import Any

import psutil
import pynvml

_OVERFILLED_BYTES = 128 * 2**20
"""With less VRAM free than this, Windows moves allocations to RAM, and Linux fails the next one."""


class MemoryGauge:
    """Keeps NVML open, since starting it takes far longer than a query."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._gpu: object = None
        with suppress(pynvml.NVMLError, IndexError):
            pynvml.nvmlInit()
            gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            self._gpu = next(filter(_runs_this_process, gpus), gpus[0])

    def read(self) -> dict[str, Any]:
        used = total = load = None
        if self._gpu is not None:
            with suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._gpu)
                used, total = memory.total - memory.free, memory.total
                load = pynvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu / 100
        return {
            "vram_used_bytes": used,
            "vram_total_bytes": total,
            "gpu_load": load,
            "vram_overfilled": used is not None and total is not None and total - used < _OVERFILLED_BYTES,
            "ram_used_bytes": self._process.memory_info().rss,
            "ram_total_bytes": psutil.virtual_memory().total,
        }


def _runs_this_process(gpu: object) -> bool:
    try:
        return any(process.pid == os.getpid() for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    except pynvml.NVMLError:
        return False
