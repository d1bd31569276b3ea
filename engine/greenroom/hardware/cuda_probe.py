"""Tries CUDA's first GPU and measures its PCIe speed. It is a process of its own, so that its context dies with it.

The last line that it prints is a JSON object: `uuid` and `pcie_gb_s`, or `error`. It asks the driver itself, because
importing torch can take longer than the whole probe may.
"""

import json
import time
from collections.abc import Callable
from typing import Any
from uuid import UUID

SAMPLE_BYTES = 64 << 20
SECONDS = 0.5
"""Idle PCIe drops to a slower generation, and needs some traffic before it is back at full speed."""


def checked(result: tuple[Any, ...], error: Callable[[str], Exception] = RuntimeError) -> Any:
    """What a call to the driver returned, or the `error` of its status's name."""
    if result[0]:
        raise error(result[0].name)
    return result[-1]


def measure() -> dict[str, object]:
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    device = checked(driver.cuDeviceGet(0))
    uuid = UUID(bytes=checked(driver.cuDeviceGetUuid(device)).bytes)
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
    source, target = checked(driver.cuMemHostAlloc(SAMPLE_BYTES, 0)), checked(driver.cuMemAlloc(SAMPLE_BYTES))
    best = float("inf")
    deadline = time.perf_counter() + SECONDS
    while True:
        start = time.perf_counter()
        checked(driver.cuMemcpyHtoD(target, source, SAMPLE_BYTES))
        checked(driver.cuCtxSynchronize())
        end = time.perf_counter()
        best = min(best, end - start)
        if end > deadline:
            return {"uuid": str(uuid), "pcie_gb_s": SAMPLE_BYTES / best / 1e9}


def main() -> None:
    try:
        report = measure()
    except Exception as error:  # a missing or broken driver raises errors of many kinds
        report = {"error": (str(error).strip() or type(error).__name__).splitlines()[0]}
    print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
