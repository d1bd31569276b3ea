"""The kernels compile for the GPUs that users have, without spills. This needs NVRTC, and no GPU."""

import re

import pytest

from benchmarks.kernel_resources import GEFORCE, SHARED_BYTES, STAND_INS, compile_all, hollow_stand_in, kernels_for
from greenroom.backends.cuda import compiler
from greenroom.backends.cuda.compiler import cached_kernel, compile_kernel, compile_together
from greenroom.backends.cuda.launch import Kernel
from greenroom.native.cuda_sources import source_folder
from greenroom.weights.types import TYPES
from tests.support.feeding import decode_logits, load, opened, prefill_logits
from tests.support.tiny import PUBLISHED_SIZES, write_hollow, write_tiny

SOURCES = "".join(path.read_text() for path in source_folder().glob("*.cuh"))


def function_of(kernel):
    return kernel.name.split("<")[0]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """Every family's, at its real sizes and types, for steps of 1 and 8 rows. And every type in two kernels."""
    folder = tmp_path_factory.mktemp("hollow")
    alike = "gpt-oss-120b", "flash-next:Q4_0"
    models = [hollow_stand_in(name, folder) for name in STAND_INS if name not in alike]
    models.append(load(write_hollow(folder / "e.gguf", "gemma4 E", "Q4_0", **PUBLISHED_SIZES["gemma4 E"])))
    found = set().union(*(kernels_for(model, spec=1) for model in models))
    ids = [kind.id for kind in TYPES.values()]
    found |= {Kernel("project", f"project<2560, 1, Part<{kind}, 64, 16>>") for kind in ids}
    pairs = zip(ids[::2], [*ids, ids[0]][1::2], strict=True)
    found |= {Kernel("experts_prefill", f"expand_prefill<{gate}, {up}, 2560, 640, 10>") for gate, up in pairs}
    found |= {Kernel("fetch", "fetch_experts"), Kernel("fetch", "pace_link")}
    return sorted(found, key=str)


def test_the_list_holds_every_kernel_in_the_sources(kernels):
    defined = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", SOURCES)
    assert len(defined) == SOURCES.count("__global__")
    assert set(defined) == set(map(function_of, kernels))


def test_all_shared_memory_is_static_and_so_in_the_compilers_report():
    assert "extern __shared__" not in SOURCES


@pytest.mark.parametrize("architecture", GEFORCE)
def test_kernels_compile_without_spills_and_within_the_shared_memory(kernels, architecture):
    """Each architecture gets every function, and every fourth of their instances: all would take four times as long."""
    one_of_each = {function_of(kernel): kernel for kernel in kernels}.values()
    found = dict(compile_all({*one_of_each, *kernels[GEFORCE.index(architecture) :: len(GEFORCE)]}, architecture))
    assert all(each.registers and each.cubin.symbol in each.cubin.image for each in found.values())
    spilling = [f"{kernel.name}: {each.spilled_bytes} bytes" for kernel, each in found.items() if each.spilled_bytes]
    assert not spilling, "\n".join(spilling)
    assert 0 < max(each.shared_bytes for each in found.values()) <= min(SHARED_BYTES.values())


def test_a_kernel_that_spills_is_compiled_again(monkeypatch):
    kernel = Kernel("experts_prefill", "contract_prefill<8, 256, 256, 0, 0>")
    cramped = "FEWER_LOADS=0", "--maxrregcount=32", "--minnctapersm=1", "--override-directive-values"
    monkeypatch.setattr(compiler, "ATTEMPTS", (cramped, cramped, *compiler.ATTEMPTS))
    again, kept = (compile_together([kernel], architecture)[kernel] for architecture in ("sm_86", "sm_90"))
    assert (again.attempt, again.spilled_bytes, kept.attempt) == (2, 0, 0) and kept.spilled_bytes > 0


@pytest.mark.gpu
def test_no_attempt_changes_a_bit(tmp_path, monkeypatch):
    model = load(write_tiny(tmp_path / "wide.gguf", "qwen3moe", "Q4_K", layers=1, hidden=2048, width=1024))
    tokens, results = list(range(20)), set()
    for attempt in compiler.ATTEMPTS:
        monkeypatch.setattr(compiler, "ATTEMPTS", (attempt,))
        with opened(model, device="cuda", expert_cache=model.expert_count) as backend:
            prefilled = prefill_logits(backend, model, tokens, [11])
            results.add(prefilled.tobytes() + decode_logits(backend, model, tokens, start=11).tobytes())
    assert len(results) == 1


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
