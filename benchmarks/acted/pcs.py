"""The PCs that are acted, and what is timed on each."""

from dataclasses import replace
from typing import NamedTuple

from greenroom.hardware.description import Disk, Gpu, Hardware

GIB = 2**30
NVME = Disk(read_gb_s=3.5, latency_us=100)


class Pc(NamedTuple):
    title: str
    multiprocessors: int  # the GPU's own, scaled by its clock over the H100's, in steps of 8. 0 is the whole GPU
    vram_gb_s: int
    tensor_tflops: float  # f16 with f32 sums
    capability: str
    vram_gib: float
    free_gib: float
    display: bool
    link_gb_s: float
    ram_gib: int
    ram_gb_s: int
    workers: int  # the host's threads that read RAM about as fast as the PC does
    isa: str
    os: str
    prompts: tuple[int, ...]
    cards: int = 1  # all alike, each with a link of its own

    def described(self):
        """As its own probe would."""
        sizes = int(self.vram_gib * GIB), int(self.free_gib * GIB)
        gpu = Gpu(
            self.title,
            *sizes,
            self.link_gb_s,
            self.display,
            self.vram_gb_s,
            compute_capability=self.capability,
            has_vram_budget=True,
            tensor_tflops=self.tensor_tflops,
            multiprocessors=self.multiprocessors or 128,
        )
        cores = self.workers + 1
        gpus = (gpu,) * self.cards
        ram = self.ram_gib * GIB, (self.ram_gib - 6) * GIB, self.ram_gb_s
        return Hardware(self.os, gpus, *ram, cores, cores, disk=NVME)

    def as_acted(self):
        """For predictions: it follows Windows' plan, but does not pay for Windows' launches."""
        return replace(self.described(), os="linux")


LONG = 1024, 4096, 30000
PCS = {
    "5070": Pc("RTX 5070", 64, 672, 61.7, "12.0", 12, 11, True, 28, 64, 42, 5, "avx512", "windows", LONG),
    "4060ti": Pc("RTX 4060 Ti", 48, 288, 44.1, "8.9", 16, 15.9, False, 6.2, 94, 20, 3, "avx2", "linux", (16000,)),
    "2060s": Pc("RTX 2060 Super", 32, 448, 28.7, "7.5", 8, 7.7, True, 6.2, 64, 35, 4, "avx2", "linux", (4096,)),
    "4090-48": Pc("RTX 4090", 0, 1008, 165, "8.9", 48, 47, True, 25, 64, 70, 7, "avx2", "windows", (4096,)),
}  # fmt: skip
PCS["5070-32"] = PCS["5070"]._replace(ram_gib=32, prompts=(16000,))
PCS["5070-16"] = PCS["5070-32"]._replace(ram_gib=16)
PCS["2x5070"] = PCS["5070-32"]._replace(cards=2)
