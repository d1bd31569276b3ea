"""The VRAM that an engine holds, as NVML sees it. The card's use is counted, since a container hides process ids."""

import pynvml


class Vram:
    """Make it before the engine starts, on a card that nothing else uses."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._card = pynvml.nvmlDeviceGetHandleByIndex(0)
        self._free = pynvml.nvmlDeviceGetMemoryInfo(self._card).free

    def held_gib(self) -> float:
        return round((self._free - pynvml.nvmlDeviceGetMemoryInfo(self._card).free) / 2**30, 2)
