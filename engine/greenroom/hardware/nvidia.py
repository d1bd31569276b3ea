"""NVIDIA GPUs, and whether the engine can use them. NVML creates no CUDA context, and torch is never imported."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import pynvml

from greenroom.hardware.description import Gpu, Holder
from greenroom.hardware.vram_budget import drives_display, has_vram_budget
from greenroom.installation import NOT_DOWNLOADED, runtime_folder, torch_remedy

OLDEST_CAPABILITY = (7, 5)
MEASURE_SECONDS = 8
"""For each GPU. After this the probe does without a measurement of PCIe."""
START_SECONDS = 60
"""For an engine's start, which has to know how CUDA numbers several GPUs."""
PCIE_3_LANE_GB_S = 0.78
"""What one lane delivers in practice. Each generation doubles it."""
GEFORCE_FLOPS = 512
"""What a multiprocessor's tensor cores do in a clock, in f16 with f32 sums, from RTX 20 to RTX 50."""
DATA_CENTRE_FLOPS = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192}
BOOST_SHARE = 0.82
"""A GeForce GPU's rated boost clock, over the highest that NVML reports."""


@dataclass(frozen=True)
class Gpus:
    gpus: tuple[Gpu, ...] = ()  # in CUDA's order, and then those that are hidden from it
    problem: str | None = None  # why the engine can use none
    pcie_measured: tuple[int, ...] = ()  # indices into `gpus`
    left_out: tuple[str, ...] = ()  # why it cannot use some that CUDA lists, while it can use others


def find_gpus(measure: bool, with_torch: bool = True) -> Gpus:
    """Without torch, it judges only the driver and the best GPU."""
    try:
        pynvml.nvmlInit()
        try:
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            # Free memory is read before the child process takes some.
            gpus = {pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-"): _describe(handle) for handle in handles}
            driver_cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion_v2)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Gpus(problem=_driver_problem(error))
    if not gpus:
        return Gpus(problem="The NVIDIA driver found no GPU.")

    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    if not with_torch:
        best, *others = sorted(gpus.values(), key=lambda each: bool(_gpu_problem(each)))
        listed = best, *(replace(gpu, usable=not _gpu_problem(gpu)) for gpu in others)
        return Gpus(listed, _gpu_problem(best) or _software_problem(best, driver_cuda, visible, with_torch))
    first = next(iter(gpus))
    # Of several GPUs, only CUDA knows how it numbers them.
    ambiguous = len(gpus) > 1 or visible != "0"
    problem = _gpu_problem(gpus[first]) if len(gpus) == 1 else None
    problem = problem or _software_problem(gpus[first], driver_cuda, visible)
    seen: dict[str, dict[str, Any]] = {first: {}}
    if not problem and (ambiguous or measure):
        report = run_cuda_probe(MEASURE_SECONDS * len(gpus), measure=True) if measure else None
        if report is None and ambiguous:
            report = run_cuda_probe(START_SECONDS, measure=False) or {"error": f"no answer in {START_SECONDS} s"}
        if report and (cards := report.get("gpus")):
            # A part of a partitioned GPU has a UUID of its own.
            seen = {card["uuid"]: card for card in cards if card["uuid"] in gpus} or {first: cards[0]}
        problem = _no_start(report["error"]) if report and "error" in report else None
    own_problems = {
        uuid: _gpu_problem(gpus[uuid]) or (_no_start(card["error"], gpus[uuid]) if "error" in card else None)
        for uuid, card in seen.items()
    }
    if not problem and all(own_problems.values()):
        problem = next(iter(own_problems.values()))

    def judged(uuid: str) -> Gpu:
        gpu, card = gpus[uuid], seen.get(uuid, {})
        pcie_gb_s = max(0.1, round(card.get("pcie_gb_s", gpu.pcie_gb_s), 1))
        usable = uuid in seen and not (problem or own_problems[uuid])
        return replace(gpu, pcie_gb_s=pcie_gb_s, usable=usable, uuid=uuid)

    measured = tuple(at for at, card in enumerate(seen.values()) if "pcie_gb_s" in card)
    left_out = () if problem else tuple(filter(None, own_problems.values()))
    return Gpus(tuple(map(judged, {**seen, **gpus})), problem, measured, left_out)


def free_vram_bytes(gpu: Gpu) -> int:
    """Now, or if the driver will not say, when it was probed."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}")).free)
        finally:
            pynvml.nvmlShutdown()
    return gpu.vram_free_bytes


def _describe(handle: object) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    # The highest generation, as idle PCIe slows down; the present width, as a slot may be narrower than the GPU.
    generation = _optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    lanes = _optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    bus_bits = _optional(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    memory_mhz = _optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    name = pynvml.nvmlDeviceGetName(handle)
    cores = _optional(pynvml.nvmlDeviceGetNumGpuCores, handle)
    multiprocessors = cores // (64 if capability <= (8, 0) else 128) if cores and capability else None
    mhz = _optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM)
    return Gpu(
        name=name,
        vram_total_bytes=memory.total,
        vram_free_bytes=memory.free,
        pcie_gb_s=round(PCIE_3_LANE_GB_S * 2 ** ((generation or 3) - 3) * (lanes or 16), 1),
        drives_display=drives_display(handle),
        vram_gb_s=round(bus_bits / 8 * 2 * memory_mhz / 1000, 1) if bus_bits and memory_mhz else None,
        pcie_link=f"{generation}.0 x{lanes}" if generation and lanes else None,
        compute_capability="{}.{}".format(*capability) if capability else None,
        driver=_optional(pynvml.nvmlSystemGetDriverVersion),
        holders=_holders(handle),
        has_vram_budget=has_vram_budget(handle),
        multiprocessors=multiprocessors or None,
        tensor_tflops=_tensor_tflops(name, capability, multiprocessors, mhz) if multiprocessors and mhz else None,
    )


def _tensor_tflops(name: str, capability: tuple[int, int], multiprocessors: int, mhz: int) -> float:
    flops = 128 if "GTX" in name else DATA_CENTRE_FLOPS.get(capability, GEFORCE_FLOPS)  # a GTX has no tensor cores
    return round(multiprocessors * flops * mhz * BOOST_SHARE / 1e6, 2)


def _holders(handle: object) -> tuple[Holder, ...]:
    """By name, as a browser has many processes. Where the driver tells no sizes, the largest in RAM come first."""
    queries = pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses
    used = {user.pid: user.usedGpuMemory or 0 for query in queries for user in _optional(query, handle) or ()}
    sizes: dict[str, tuple[int, int]] = {}
    for pid in used.keys() - {os.getpid()}:
        name, ram = _program(pid)
        before = sizes.get(name, (0, 0))
        sizes[name] = before[0] + used[pid], before[1] + ram
    return tuple(Holder(name, sizes[name][0] or None) for name in sorted(sizes, key=sizes.__getitem__, reverse=True))


def _program(pid: int) -> tuple[str, int]:
    """Its name and its RAM. It may have ended, be another user's, or lie outside this container."""
    name = f"process {pid}"
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        name = process.name() or name
        if any(Path(word).stem == "greenroom" for word in process.cmdline()[:6]):
            name = "another Greenroom"
        return name, process.memory_info().rss
    return name, 0


def _optional(query: Callable[..., Any], *arguments: object) -> Any:
    """The answer to a query that some GPUs and drivers do not support, or None."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _driver_problem(error: Any) -> str:
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        return "No NVIDIA driver was found. If this PC has an NVIDIA graphics card, install its driver."
    return f"The NVIDIA driver does not answer ({error}). Restart the PC, or install the driver again."


def _no_start(cause: str, gpu: Gpu | None = None) -> str:
    remedy = "Close other programs that use it" if "MEMORY" in cause else "Update the NVIDIA driver and restart the PC"
    return f"CUDA did not start{f' on the {gpu.name}' if gpu else ''} ({cause}). {remedy}."


def _gpu_problem(gpu: Gpu) -> str | None:
    if gpu.compute_capability and tuple(map(int, gpu.compute_capability.split("."))) < OLDEST_CAPABILITY:
        return (
            f"The {gpu.name} is too old: its compute capability is {gpu.compute_capability}, "
            "and Greenroom needs 7.5 (GTX 16 or RTX 20 series) or newer."
        )
    return None


def _software_problem(gpu: Gpu, driver_cuda: int | None, visible: str, with_torch: bool = True) -> str | None:
    """`driver_cuda` is the newest CUDA that the driver runs, as NVML gives it: 12080 for 12.8."""
    if visible.strip() in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES hides the {gpu.name}. Unset it to use the GPU."
    built_for = torch_cuda_major()
    needed = built_for or 13
    if driver_cuda and driver_cuda // 1000 < needed:
        return (
            f"The NVIDIA driver ({gpu.driver}) is too old: it runs CUDA {driver_cuda // 1000}, "
            f"and Greenroom needs CUDA {needed}. Update the driver from nvidia.com/drivers."
        )
    if built_for is None and with_torch:
        cause = NOT_DOWNLOADED if runtime_folder() else "The installed torch is not a CUDA build"
        return f"{cause}, so the {gpu.name} cannot be used. {torch_remedy(cuda=True)}"
    return None


def torch_cuda_major() -> int | None:
    """The CUDA that the installed torch was built for, read from its version file. None for a CPU build."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    text = ""
    with suppress(OSError):  # a damaged torch must not stop the CPU engine
        text = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8", errors="replace")
    found = re.search(r"""^cuda\b.*= ['"](\d+)""", text, re.MULTILINE)
    return int(found[1]) if found else None


def run_cuda_probe(seconds: float, measure: bool) -> dict[str, Any] | None:
    """The report of `cuda_probe`, an `error` if it ended without one, or None if it took too long."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "greenroom.hardware.cuda_probe", *["measure"] * measure],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except subprocess.TimeoutExpired:
        return None
    try:
        return dict(json.loads(child.stdout.splitlines()[-1]))
    except (IndexError, TypeError, ValueError):
        return {"error": f"the test process ended with status {child.returncode}"}
