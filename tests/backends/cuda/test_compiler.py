"""Every kernel compiles for the GPUs that users have. This needs NVRTC, and no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from greenroom.backends.cuda import compiler
from greenroom.backends.cuda.backend import CudaBackend
from greenroom.backends.cuda.compiler import cached_kernel, compile_kernel
from greenroom.backends.cuda.launch import Kernel
from greenroom.native.cuda_sources import source_folder
from greenroom.settings import Settings
from greenroom.weights.types import TYPES
from tests.support.emulator import EmulatedGpu
from tests.support.feeding import load
from tests.support.tiny import PUBLISHED_SIZES, write_hollow, write_tiny, write_tiny_mtp

FLASH_NEXT_HEADS = {"heads": 24, "head_size": 256, "rope_dims": 64, "index_size": 128, "index_budget": 2048}
FLASH_NEXT_HEADS |= {"delta_size": 128, "rank": 320, "used": 10, "layers": 2, "attention_interval": 2}
LATENT_FILES = "sinkhorn", "heads", "indexer", "attention"


class ListingGpu(EmulatedGpu):
    """Runs nothing, and notes the kernels that it is asked for."""

    multiprocessors = 48

    def __init__(self):
        super().__init__(None)
        self.kernels = set()

    def load(self, kernels, progress):
        self.kernels.update(kernels)

    def launch(self, launch):
        self.kernels.add(launch.kernel)

    def capture(self, launches):
        return lambda: None

    def multiply(self, x, weights):
        return torch.zeros(*x.shape[:-1], weights.shape[-2])


def launched_by(model, **chosen):
    gpu, settings = ListingGpu(), Settings(device="cuda", expert_cache=8, ram_mode="pinned", pcie_frac=0.5, **chosen)
    with closing(CudaBackend(model, settings, gpu)):
        return gpu.kernels


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """All that a model with Flash-Next's heads launches, and each kernel that unpacks weights with every type."""
    folder = tmp_path_factory.mktemp("heads")
    draft = write_tiny_mtp(folder / "draft.gguf", **FLASH_NEXT_HEADS)
    model = load(write_tiny(folder / "heads.gguf", "qwen4exp", **FLASH_NEXT_HEADS), draft)
    ids = [kind.id for kind in TYPES.values()]
    parts = ", ".join(f"Part<{kind}, 64, 16>" for kind in ids)
    of_types = {Kernel("project", f"project<2560, {rows}, {parts}>") for rows in (1, 8)}
    pairs = zip(ids[::2], [*ids, ids[0]][1::2], strict=True)
    of_types |= {Kernel("experts_prefill", f"expand_prefill<{gate}, {up}, 2560, 640, 10>") for gate, up in pairs}
    of_types |= {Kernel("requantize", f"requantize_q2_0<{TYPES[name].id}>") for name in ("Q4_K", "Q8_0")}
    launched = launched_by(model, kv="int8", kv_resident=64)
    rare = {Kernel("fetch", "pace_link"), Kernel("elementwise", "add_bias")}
    rare |= {Kernel("elementwise", "gate_input<35, 256>"), Kernel("routing", "choose_with_bias<128, 8>")}
    rare |= {Kernel("depth", name) for name in ("mix_depth<2304, 7, 768>", "add_message<2304, 768>")}
    rare |= {Kernel("relative", name) for name in ("short_conv<1024, 4, 8, 1024>", "relative_query<24, 8, 128>")}
    rare |= {Kernel("elementwise", "soft_cap"), Kernel("residual", "normalize_parts<2816, 704>")}
    rare |= {
        Kernel("feed_forward", f"{step}_dense<4096, Expert<12, 12, 14, 14336>, 1>") for step in ("expand", "contract")
    }
    glm = load(write_hollow(folder / "glm.gguf", "glm5-next", "Q8_0", layers=2, **PUBLISHED_SIZES["glm5-next"]))
    own = re.compile(r"stage_heads<.*, 8>|project_heads<64, 256, 8,|concatenate<8192|channel_decays|delta_net|recur_")
    rare |= {kernel for kernel in launched_by(glm, spec=1) if own.match(kernel.name) or kernel.file in LATENT_FILES}
    return launched | of_types | rare


def test_the_list_holds_every_kernel_in_the_sources(kernels):
    sources = "".join(path.read_text() for path in source_folder().glob("*.cuh"))
    defined = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", sources)
    assert len(defined) == sources.count("__global__")
    assert set(defined) == {kernel.name.split("<")[0] for kernel in kernels}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_120"])
def test_every_kernel_compiles(kernels, architecture):
    with ThreadPoolExecutor(2) as threads:
        for cubin in threads.map(lambda kernel: compile_kernel(kernel, architecture), kernels):
            assert cubin.image.startswith(b"\x7fELF") and cubin.symbol in cubin.image


@pytest.mark.parametrize(
    ("family", "files"),
    [
        ("gpt-oss", ("attention", "heads", "project", "experts_decode", "experts_prefill")),
        ("qwen35moe", ("delta_net",)),
    ],
)
def test_the_other_families_options_compile_in_the_published_shapes(family, files, tmp_path):
    model = load(write_hollow(tmp_path / "model.gguf", family, {"_exps": "MXFP4"}, layers=1, **PUBLISHED_SIZES[family]))
    wanted = [kernel for kernel in launched_by(model) if kernel.file in files]
    with ThreadPoolExecutor(2) as threads:
        cubins = list(threads.map(lambda kernel: compile_kernel(kernel, "sm_86"), wanted))
    assert len(cubins) >= len(files) and all(cubin.symbol in cubin.image for cubin in cubins)


def test_a_kernel_is_compiled_once_and_again_when_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    compiled = []
    monkeypatch.setattr(compiler, "compile_kernel", lambda *given: compiled.append(given) or compile_kernel(*given))
    kernel = Kernel("elementwise", "stage_rows")
    first = cached_kernel(kernel, "sm_86")
    assert (cached_kernel(kernel, "sm_86"), len(compiled)) == (first, 1)
    (stored,) = (tmp_path / "kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert (cached_kernel(kernel, "sm_86"), len(compiled)) == (first, 2)
    assert cached_kernel(kernel, "sm_75") != first
