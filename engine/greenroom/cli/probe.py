"""`greenroom probe`."""

from pathlib import Path

from greenroom.cli.terminal import show, show_json
from greenroom.errors import UserError
from greenroom.hardware.description import Hardware
from greenroom.hardware.probe import probe
from greenroom.planner.memory import amount
from greenroom.planner.shortfall import holders


def run_probe(path: Path | None, as_json: bool) -> None:
    if path and not path.exists():
        raise UserError(f"There is no file or folder {str(path)[:300]}. Check the path, or leave it out.")
    hardware = probe(path, measure=True)
    if as_json:
        show_json(hardware.to_json())
    else:
        show("\n".join(_hardware_lines(hardware)))


def _hardware_lines(hardware: Hardware) -> list[str]:
    def rate(name: str, gb_s: float) -> str:
        return f"{gb_s:.1f} GB/s ({hardware.sources[name]})"

    def size(value: int | None) -> str:
        return "unavailable" if value is None else amount(value)

    lines = [
        f"OS   {hardware.os}",
        f"CPU  {hardware.physical_cores} cores, {hardware.performance_cores} of them performance cores; "
        f"kernels: {', '.join(hardware.cpu_isas or ('unavailable',))}",
        f"     a thread multiplies {hardware.thread_gb_s} GB/s; Python's test takes {hardware.python_us} microseconds",
        f"RAM  {amount(hardware.ram_free_bytes)} free of {amount(hardware.ram_total_bytes)}, "
        f"{rate('ram_gb_s', hardware.ram_gb_s)}"
        + (f"; left to commit: {size(hardware.commit_free_bytes)}" if hardware.os == "windows" else ""),
        f"Disk free for models: {size(hardware.disk_free_bytes)}",
    ]
    if disk := hardware.disk:
        speed = f"{disk.read_gb_s:g} GB/s, {disk.latency_us:,.0f} microseconds for one read"
        lines.append(f"     {disk.name}, {speed} ({hardware.sources['disk']})")
    for number, gpu in enumerate(hardware.gpus):
        pcie = rate("pcie_gb_s", gpu.pcie_gb_s) if gpu.usable else f"{gpu.pcie_gb_s:.1f} GB/s (estimated)"
        device = (f" (cuda:{number})" if gpu.usable else " (not usable)") * (len(hardware.gpus) > 1)
        lines += [
            f"GPU  {gpu.name}{device}: {amount(gpu.vram_free_bytes)} free of {amount(gpu.vram_total_bytes)}"
            f"{', drives a display' if gpu.drives_display else ''}",
            f"     PCIe {gpu.pcie_link or 'link unavailable'}, {pcie}",
            f"     driver {gpu.driver or 'unavailable'}, compute capability {gpu.compute_capability or 'unavailable'}",
            *([f"     used by {holders(gpu)}"] if gpu.holders else []),
            *(f"     {line}" for line in (gpu.self_check.notices(gpu.name) if gpu.usable and gpu.self_check else ())),
        ]
    return [*lines, *([] if hardware.gpus else ["GPU  none"]), *hardware.notes]
