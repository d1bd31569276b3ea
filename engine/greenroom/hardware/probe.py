"""Probes this PC, and remembers the speeds that it measured."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from greenroom.errors import UserError
from greenroom.hardware import host, nvidia
from greenroom.hardware.cpu_probe import measure_cpu_and_ram
from greenroom.hardware.description import Hardware
from greenroom.hardware.disk_probe import with_disk_of
from greenroom.hardware.page_file import commit_free_bytes
from greenroom.hardware.self_check_record import stored_verdict, with_verdict
from greenroom.native import supported_isas
from greenroom.paths import default_models_folder, free_bytes
from greenroom.records import read_record, update_record

_RECORD = "speeds"
_PLAUSIBLE = 0.1, 10_000


def probe(path: Path | None = None, *, measure: bool = False) -> Hardware:
    """Free memory is read afresh every time, and this process never gets a CUDA context.

    `measure` times the CPU, the RAM, PCIe and the disk, which takes seconds, and remembers them. Without it they are
    the remembered speeds, if those are of the same parts, and otherwise estimates. The disk is that of `path`, a
    model's file or a folder for models.
    """
    systems: dict[str, Literal["windows", "macos"]] = {"win32": "windows", "darwin": "macos"}
    physical, performance = host.count_cores(Path("/"))
    ram_total, ram_free = host.ram_bytes(Path("/"))
    commit_free = commit_free_bytes()
    found = nvidia.find_gpus(measure)
    gpus = found.gpus

    ram_part = f"{ram_total / 2**30:.0f} GiB of RAM, {performance} cores"
    pcie_parts = [f"{gpu.name}, PCIe {gpu.pcie_link}" + f", cuda:{at}" * bool(at) for at, gpu in enumerate(gpus)]
    python_part, thread_part = (f"{host.cpu_name()}, {name}" for name in ("Python", "a thread"))
    remembered = _remembered()
    measured = {pcie_parts[at]: gpus[at].pcie_gb_s for at in found.pcie_measured}
    if measure:
        cpu = measure_cpu_and_ram(performance, ram_free)
        measured |= {ram_part: cpu["ram_gb_s"], python_part: cpu["python_us"], thread_part: cpu["thread_gb_s"]}
        # Other programs can only have slowed the CPU, and a busy moment must not decide every later plan.
        best = {
            part: better(measured[part], remembered.get(part, measured[part]))
            for part, better in ((python_part, min), (thread_part, max))
        }
        with suppress(UserError):  # a data folder that cannot be written only costs later starts the measurement
            update_record(_RECORD, measured | best)
    speeds = remembered | measured
    parts = list(zip(gpus, pcie_parts, strict=True))
    gpus = tuple(replace(gpu, pcie_gb_s=speeds.get(part, gpu.pcie_gb_s)) for gpu, part in parts)

    links = [part for gpu, part in parts if gpu.usable] or pcie_parts[:1]
    estimated = {"ram_gb_s": ram_part not in speeds, "pcie_gb_s": any(part not in speeds for part in links)}
    path = path or default_models_folder()
    hardware = Hardware(
        os=systems.get(sys.platform, "linux"),
        gpus=gpus,
        ram_total_bytes=ram_total,
        ram_free_bytes=ram_free,
        ram_gb_s=speeds.get(ram_part, host.typical_ram_gb_s(performance)),
        physical_cores=physical,
        performance_cores=performance,
        cpu_isas=tuple(supported_isas()),
        python_us=speeds.get(python_part),
        thread_gb_s=speeds.get(thread_part),
        disk_free_bytes=free_bytes(path),
        commit_free_bytes=commit_free,
        estimated=tuple(name for name, is_estimate in estimated.items() if is_estimate),
        notes=(f"{found.problem} The engine still runs on the CPU.",) if found.problem else found.left_out,
    )
    for index in hardware.usable_gpus:
        hardware = with_verdict(hardware, index, stored_verdict(gpus[index]))
    return with_disk_of(hardware, path, measure=measure)


def _remembered() -> dict[str, float]:
    """By the part that was measured."""
    low, high = _PLAUSIBLE
    return {part: it for part, it in read_record(_RECORD).items() if type(it) is float and low <= it <= high}
