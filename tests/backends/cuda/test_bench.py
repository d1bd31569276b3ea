"""`greenroom bench` from its probe to its report, with a described GPU that the emulator stands in for."""

import json
import weakref

from greenroom.backends.cuda import compiler, driver, startup
from greenroom.backends.cuda.launch import Kernel
from greenroom.cli.bench import run_bench
from greenroom.hardware import host, nvidia
from greenroom.hardware.description import Gpu, SelfCheck
from greenroom.hardware.self_check_record import store_verdict
from tests.support.emulator import EmulatedGpu
from tests.support.tiny import write_tiny_mtp

RTX_5070 = Gpu("RTX 5070", 12 << 30, 11 << 30, 50.0, True, compute_capability="12.0", driver="580.1", uuid="aaaa")


def test_bench_times_a_gpu_with_a_small_cache_a_long_prompt_and_an_mtp_layer(
    builder, tiny_qwen, tmp_path, monkeypatch, capsys
):
    alive, opened_with = weakref.WeakSet(), []

    def open_gpu(link_limit, graphs, pdl, index, again):
        assert not alive  # or the second load would find the first one's memory taken
        opened_with.append((graphs, pdl))
        compiler.cached_kernel(Kernel("elementwise", "stage_rows"), "sm_120")  # as a real GPU's loading does
        alive.add(gpu := EmulatedGpu(builder, link_limit))
        return gpu

    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    monkeypatch.setattr(host, "SAMPLE_BYTES", 1 << 20)
    monkeypatch.setattr(nvidia, "find_gpus", lambda measure: nvidia.Gpus((RTX_5070,)))
    monkeypatch.setattr(startup, "_create_contexts", lambda driver, indices: None)
    monkeypatch.setattr(driver, "CudaGpu", open_gpu)
    monkeypatch.setattr(compiler, "compile_kernel", lambda kernel, architecture: compiler.Cubin(b"symbol", b"image"))
    store_verdict(RTX_5070, SelfCheck(cuda_pdl="wrong numbers"))
    settings = {"expert_cache": 24, "short_read": 8, "draft": str(write_tiny_mtp(tmp_path / "mtp.gguf")), "spec": 2}
    run_bench(str(tiny_qwen), settings, 20, 4, 40, 1, as_json=True, as_lines=False)

    out, err = capsys.readouterr()
    report = json.loads(out)
    (plain,), (drafted,) = report["runs"], report["drafted"]["runs"]
    assert opened_with == [(True, False)] * 2 and 0 < report["hit_rate"] < 1
    assert plain["token_ids"] == drafted["token_ids"] and drafted["counters"]["drafts_offered"]
    for words in "- GPU: RTX 5070", "24 of them cached", "| Decode with the MTP layer", "| Prefill of 40 tokens":
        assert words in report["markdown"]
    assert (report["compiled_kernels"], report["drafted"]["compiled_kernels"]) == (True, False)
    assert "with compiling the kernels" in report["markdown"] and "| Start to first token" not in report["markdown"]
    for text in err.partition("Run 1")[0], report["markdown"]:
        assert text.count("failed the self-check of programmatic dependent launch") == 1
