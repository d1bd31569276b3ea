"""Waiting for an ended engine's memory. A driver can go on freeing VRAM for seconds after the process has ended."""

import time
from contextlib import suppress

LIMIT_SECONDS = 15.0
STEP_SECONDS = 0.25
NOISE_BYTES = 16 * 2**20


def wait_until_freed(process_id: int | None) -> None:
    """Blocks until no GPU lists the process and free VRAM has stopped rising. Not for the UI thread.

    `process_id` is the engine's own word: on Windows the app's child is only a launcher in front of it.
    """
    import psutil
    import pynvml

    deadline = time.monotonic() + LIMIT_SECONDS
    while process_id and psutil.pid_exists(process_id) and time.monotonic() < deadline:
        time.sleep(STEP_SECONDS)
    with suppress(pynvml.NVMLError):  # no driver, or one that will not say
        pynvml.nvmlInit()
        try:
            gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            before = None
            while time.monotonic() < deadline:
                free = sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).free for gpu in gpus)
                holders = [each.pid for gpu in gpus for each in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
                if process_id not in holders and before is not None and free - before < NOISE_BYTES:
                    return
                before = free
                time.sleep(STEP_SECONDS)
        finally:
            pynvml.nvmlShutdown()
