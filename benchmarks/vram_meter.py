"""The VRAM that an engine holds, as NVML sees it. The GPU's use is counted, since a container hides process ids."""

import pynvml


class Vram:
    """Make it before the engine starts, on a GPU that nothing else uses."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        self._free = pynvml.nvmlDeviceGetMemoryInfo(self._gpu).free

    def held_bytes(self) -> int:
        return self._free - pynvml.nvmlDeviceGetMemoryInfo(self._gpu).free

    def held_gib(self) -> float:
        return round(self.held_bytes() / 2**30, 2)
