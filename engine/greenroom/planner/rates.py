"""The speeds of a PC's parts, as the decode and the prefill estimates both take them."""

from typing import NamedTuple

from greenroom.hardware.description import Disk, Gpu, Hardware
from greenroom.models.blocks import Model
from greenroom.models.per_model import per_model
from greenroom.planner.memory import GIB
from greenroom.planner.placement import Part
from greenroom.weights.types import QuantType

VRAM_EFFICIENCY = 0.9  # of the rated peak
MULTIPROCESSOR_WEIGHTS = 34.5e9  # that one unpacks and multiplies in a second of a decode step
WORKER_WEIGHTS = 23.8e9  # that one thread multiplies in a second with AVX2, much the same in most types
K_QUANT_WORKER_WEIGHTS = 19e9  # except the K-quants, whose packed scales take longer
CODEBOOK_WORKER_WEIGHTS = 8.2e9  # and IQ1, IQ2 and IQ3, which table look-ups bound however few their bytes
AVX512_SPEEDUP = 1.5
WORKER_GB_S, CORE_SHARES = 7.0, 1.05  # a thread reads that fast, or so many of a core's shares of the RAM's bandwidth
RAM_EFFICIENCY = 0.9  # what the threads together get of it by those shares, at most
WAITING_SHARE = 0.5  # of the time at WORKER_GB_S, what a thread waits for RAM, and so a faster core does not shorten
POOL_ROW_COST = 0.3  # what each further row adds to a thread's time for an expert
ATTENTION_GFLOPS = 50, 65  # for `pool_flops`
THREADS_WEIGHT = 0.6  # of their timing, in `host_slowdown`. From Granite's prefill in eight runs
REFERENCE_GB_S = 0.1  # the reference backend unpacks every matrix to floats
PAGING_SHARE, PAGING_GB_S = 0.5, 1.0  # what page faults get of a disk's speed, and at most


class Cpu(NamedTuple):
    """One that constants were fitted on, as the probe finds it. An untimed CPU is taken to be as fast."""

    python_us: float
    thread_gb_s: float


XEON, ZEN_5 = Cpu(16.0, 12.0), Cpu(10.0, 19.5)  # the GPUs' hosts, and that of the CPU backend's own constants


def python_slowdown(hardware: Hardware, fitted: Cpu = XEON) -> float:
    return (hardware.python_us or fitted.python_us) / fitted.python_us


def host_slowdown(hardware: Hardware) -> float:
    """Of the Python that drives a GPU. Its own timing is of one core, and misses much of a busy CPU's load."""
    is_comparable = hardware.thread_gb_s and "avx2" in (hardware.cpu_isas or ("avx2",))  # or it timed the scalar kernel
    weight = THREADS_WEIGHT if is_comparable else 0
    return float(python_slowdown(hardware) ** (1 - weight) / thread_speedup(hardware) ** weight)


def thread_speedup(hardware: Hardware, fitted: Cpu = XEON) -> float:
    return (hardware.thread_gb_s or fitted.thread_gb_s) / fitted.thread_gb_s


def vram_gb_s(gpu: Gpu) -> float:
    return gpu.vram_gb_s or min(1000, 50 * gpu.vram_total_bytes / GIB)  # typical of GeForce cards


def multiprocessors(gpu: Gpu) -> float:
    return gpu.multiprocessors or min(132, vram_gb_s(gpu) / 10)  # typical of GeForce cards


def product_s(gpu: Gpu, nbytes: float, weights: float) -> float:
    """Of a decode step's matrices. The fastest VRAM delivers them faster than they can be unpacked."""
    reading_s = nbytes / (VRAM_EFFICIENCY * vram_gb_s(gpu) * 1e9)
    return max(reading_s, weights / (MULTIPROCESSOR_WEIGHTS * multiprocessors(gpu)))


def pool_gb_s(part: Part, rows: float = 1) -> float:
    """Of the CPU threads together, with so many rows for each expert."""
    unpacks = thread_speedup(part.hardware) * _avx2_gb_s(part.model) * (AVX512_SPEEDUP if has_avx512(part) else 1)
    each = min(_thread_read_gb_s(part), unpacks)
    return min(part.hardware.ram_gb_s, _threads(part) * each / (1 + POOL_ROW_COST * (rows - 1)))


def pool_read_gb_s(part: Part) -> float:
    """The same for bytes that need no unpacking."""
    return min(part.hardware.ram_gb_s, _threads(part) * _thread_read_gb_s(part))


def pool_flops(part: Part, gflops: tuple[int, int]) -> float:
    """`gflops` are those of one thread of the CPU backend: with AVX2, and with AVX-512."""
    return _threads(part) * gflops[has_avx512(part)] * thread_speedup(part.hardware, ZEN_5) * 1e9


def has_avx512(part: Part) -> bool:
    """A CPU that is not known is taken to have AVX2."""
    return (part.settings.cpu_isa or (part.hardware.cpu_isas or ("avx2",))[-1]) == "avx512"


def paging_gb_s(disk: Disk) -> float:
    return min(PAGING_SHARE * disk.read_gb_s, PAGING_GB_S)


def _threads(part: Part) -> int:
    return min(part.settings.pool_workers, part.hardware.physical_cores)


def _thread_read_gb_s(part: Part) -> float:
    hardware, speedup = part.hardware, thread_speedup(part.hardware)
    share = min(CORE_SHARES / hardware.physical_cores, RAM_EFFICIENCY / _threads(part))
    of_ram = min(speedup, 1) * share * hardware.ram_gb_s
    return max(WORKER_GB_S / (WAITING_SHARE + (1 - WAITING_SHARE) / speedup), of_ram)


@per_model
def _avx2_gb_s(model: Model) -> float:
    matrices = [matrix for layer in model.layers for matrix in layer.moe.experts.matrices]
    seconds = sum(matrix.rows * matrix.columns / _worker_weights(matrix.type) for matrix in matrices)
    return sum(matrix.matrix_bytes for matrix in matrices) / seconds / 1e9


def _worker_weights(kind: QuantType) -> float:
    if kind.has_codebook:
        return CODEBOOK_WORKER_WEIGHTS
    return K_QUANT_WORKER_WEIGHTS if kind.name.endswith("_K") else WORKER_WEIGHTS
