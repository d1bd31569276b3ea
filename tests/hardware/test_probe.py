import json
import os
import struct
import subprocess
import sys
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from greenroom.hardware import cgroups, cpu_probe, host, nvidia
from greenroom.hardware.description import Holder, load_hardware
from greenroom.hardware.probe import probe

GIB = 1 << 30
RTX_4090 = {
    "UUID": "GPU-aaaa",
    "Name": "NVIDIA GeForce RTX 4090",
    "MemoryInfo": SimpleNamespace(total=24 * GIB, free=22 * GIB),
    "CudaComputeCapability": (8, 9),
    "MaxPcieLinkGeneration": 4,
    "CurrPcieLinkWidth": 16,
    "MemoryBusWidth": 384,
    "MaxClockInfo": {pynvml.NVML_CLOCK_MEM: 10501, pynvml.NVML_CLOCK_SM: 3105},
    "NumGpuCores": 16384,
    "CurrentDriverModel": pynvml.NVML_DRIVER_WDDM,
    "DisplayActive": 0,
    "ComputeRunningProcesses": [],
    "GraphicsRunningProcesses": [],
}
GTX_1080 = RTX_4090 | {"UUID": "GPU-bbbb", "Name": "NVIDIA GeForce GTX 1080", "CudaComputeCapability": (6, 1)}


@pytest.fixture
def pc(monkeypatch, tmp_path):
    """NVML, torch's build and the CUDA child, answering from this object. A query that a GPU lacks is unsupported."""
    state = SimpleNamespace(devices=[RTX_4090], init_error=None, driver_cuda=13000, torch_cuda=13, children=0)
    state.report = {"gpus": [{"uuid": "aaaa", "pcie_gb_s": 23.46}]}

    def init():
        if state.init_error:
            raise pynvml.NVMLError(state.init_error)

    def query(name):
        def answer(device, *which):
            if name not in device:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return device[name][which[0]] if which else device[name]

        return answer

    def child(seconds, measure):
        state.children += 1
        return state.report

    for name in RTX_4090:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", query(name))
    monkeypatch.setattr(pynvml, "nvmlInit", init)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(state.devices))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: state.devices[index])
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.1")
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion_v2", lambda: state.driver_cuda)
    monkeypatch.setattr(nvidia, "torch_cuda_major", lambda: state.torch_cuda)
    monkeypatch.setattr(nvidia, "run_cuda_probe", child)
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return state


def test_the_quick_probe_estimates_and_starts_no_child(pc):
    hardware = probe()
    gpu = hardware.usable_gpu
    assert (gpu.vram_free_bytes, gpu.drives_display, gpu.pcie_link) == (22 * GIB, False, "4.0 x16")
    assert (round(gpu.pcie_gb_s), round(gpu.vram_gb_s)) == (25, 1008)
    assert (hardware.estimated, hardware.notes, pc.children) == (("ram_gb_s", "pcie_gb_s", "disk"), (), 0)


@pytest.mark.parametrize(
    ("capability", "cores", "mhz", "multiprocessors", "rated"),
    [((7, 5), 2176, 2100, 34, 28.7), ((8, 9), 16384, 3105, 128, 165), ((12, 0), 6144, 3090, 48, 61.7)],
)
def test_the_tensor_cores_speed_is_near_the_rated_one(pc, capability, cores, mhz, multiprocessors, rated):
    clocks = RTX_4090["MaxClockInfo"] | {pynvml.NVML_CLOCK_SM: mhz}
    pc.devices = [RTX_4090 | {"CudaComputeCapability": capability, "NumGpuCores": cores, "MaxClockInfo": clocks}]
    gpu = probe().usable_gpu
    assert (gpu.multiprocessors, gpu.tensor_tflops) == (multiprocessors, pytest.approx(rated, rel=0.05))


@pytest.mark.parametrize("readable", [True, False])
def test_the_probe_records_whether_the_vram_budget_can_be_read(pc, monkeypatch, readable):
    monkeypatch.setattr(nvidia, "has_vram_budget", lambda GPU: readable)
    assert probe().usable_gpu.has_vram_budget is readable


def test_the_full_probe_measures_and_can_be_read_back(pc, tmp_path):
    hardware = probe(measure=True)
    assert (hardware.usable_gpu.pcie_gb_s, hardware.estimated) == (23.5, ())
    (tmp_path / "pc.json").write_text(json.dumps(hardware.to_json()))
    assert load_hardware(tmp_path / "pc.json") == hardware


def test_measured_speeds_are_remembered_for_the_same_parts_and_free_memory_is_not(pc):
    measured = probe(measure=True)
    pc.devices = [RTX_4090 | {"MemoryInfo": SimpleNamespace(total=24 * GIB, free=5 * GIB)}]
    later = probe()
    assert (later.ram_gb_s, later.gpus[0].pcie_gb_s, later.estimated) == (measured.ram_gb_s, 23.5, ())
    assert (later.gpus[0].vram_free_bytes, pc.children) == (5 * GIB, 1)

    pc.devices = [RTX_4090 | {"CurrPcieLinkWidth": 4}]
    assert (round(probe().gpus[0].pcie_gb_s), probe().estimated) == (6, ("pcie_gb_s",))


def test_a_cpus_speeds_are_remembered_until_it_is_replaced(pc, monkeypatch):
    assert probe().sources["python_us"] == probe().sources["thread_gb_s"] == "unavailable"
    measured, later = probe(measure=True), probe()
    assert measured.sources["python_us"] == measured.sources["thread_gb_s"] == "measured"
    assert (later.python_us, later.thread_gb_s) == (measured.python_us, measured.thread_gb_s)
    monkeypatch.setattr(host, "cpu_name", lambda: "Another CPU")
    assert (probe().python_us, probe().thread_gb_s, probe().ram_gb_s) == (None, None, measured.ram_gb_s)


def test_a_cpu_that_is_timed_while_busy_is_reported_so_and_remembered_at_its_best(pc, monkeypatch):
    def speeds(hardware):
        return hardware.python_us, hardware.thread_gb_s

    for timed, best in ((9.0, 20.0), (9.0, 20.0)), ((18.0, 10.0), (9.0, 20.0)), ((8.0, 21.0), (8.0, 21.0)):
        cpu = {"python_us": timed[0], "thread_gb_s": timed[1]}
        monkeypatch.setattr("greenroom.hardware.cpu_probe.measure_cpu", lambda cores, cpu=cpu: cpu)
        assert (speeds(probe(measure=True)), speeds(probe())) == (timed, best)


@pytest.mark.parametrize("cores", [1, 2, 16])
def test_the_cpus_speeds_are_those_of_one_round_and_of_one_thread(monkeypatch, cores):
    monkeypatch.setattr(cpu_probe, "perf_counter", count(step=1e-4).__next__)
    monkeypatch.setattr(cpu_probe, "SECONDS", 1e-3)
    assert cpu_probe.measure_cpu(cores) == {"python_us": 1.0, "thread_gb_s": 11.8}  # 1024 rows of 1152 bytes


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace("23.5", "-1.0")])
def test_damaged_speeds_are_not_believed(pc, tmp_path, damage):
    probe(measure=True)
    file = tmp_path / "home" / "speeds.json"
    file.write_text(damage(file.read_text()))
    assert probe().sources["pcie_gb_s"] == "estimated"


def test_a_data_folder_that_cannot_be_written_does_not_stop_the_probe(pc, tmp_path):
    (tmp_path / "home").touch()
    assert probe(measure=True).estimated == ("disk",)


def test_a_child_that_is_too_slow_leaves_pcie_estimated_and_the_gpu_usable(pc):
    pc.report = None
    hardware = probe(measure=True)
    assert hardware.usable_gpu and hardware.estimated == ("pcie_gb_s",)


def test_a_real_child_that_is_too_slow_is_ended():
    assert nvidia.run_cuda_probe(0.001, measure=True) is None


def test_every_value_says_where_it_comes_from(pc):
    pc.devices = [{name: value for name, value in RTX_4090.items() if name != "MemoryBusWidth"}]
    document = probe().to_json()
    sources = document["sources"]
    assert [sources[name] for name in ("vram_free_bytes", "disk_free_bytes")] == ["measured", "measured"]
    assert [sources[name] for name in ("pcie_gb_s", "vram_gb_s")] == ["estimated", "unavailable"]
    assert document["disk_free_bytes"] > 0
    pc.devices = []
    assert probe().sources.keys() == sources.keys() and probe().sources["vram_free_bytes"] == "unavailable"


def test_the_programs_on_the_gpu_are_named_largest_first(pc, tmp_path):
    def user(pid, size):
        return SimpleNamespace(pid=pid, usedGpuMemory=size)

    waiting = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with ExitStack() as stack:
        first, second, engine = (
            stack.enter_context(subprocess.Popen([*waiting, *more], stdin=subprocess.PIPE)).pid
            for more in ([], [], ["greenroom"])
        )
        compute = [user(engine, 2 * GIB), user(first, GIB), user(os.getpid(), 9 * GIB)]
        graphics = [user(first, GIB), user(second, 2 * GIB), user(2**30, None)]
        pc.devices = [RTX_4090 | {"ComputeRunningProcesses": compute, "GraphicsRunningProcesses": graphics}]
        hardware, python = probe(), psutil.Process(first).name()
    expected = Holder(python, 3 * GIB), Holder("another Greenroom", 2 * GIB), Holder(f"process {2**30}")
    assert hardware.gpus[0].holders == expected
    (tmp_path / "pc.json").write_text(json.dumps(hardware.to_json()))
    assert load_hardware(tmp_path / "pc.json") == hardware


def test_a_gpu_that_answers_little_is_still_used_with_the_larger_reserve(pc):
    pc.devices = [{name: RTX_4090[name] for name in ("UUID", "Name", "MemoryInfo")}]
    gpu = probe().usable_gpu
    assert (gpu.drives_display, gpu.vram_gb_s, gpu.pcie_link, gpu.tensor_tflops) == (True, None, None, None)


def test_of_two_gpus_the_one_that_cuda_takes_comes_first(pc):
    pc.devices = [GTX_1080, RTX_4090]
    hardware = probe()
    assert [(gpu.name[-4:], gpu.usable) for gpu in hardware.gpus] == [("4090", True), ("1080", False)]
    assert hardware.notes == ()


def test_each_card_is_measured_and_remembered_in_cudas_order(pc):
    pc.devices = [RTX_4090 | {"UUID": f"GPU-{name}"} for name in ("hidden", "slow", "full", "fast")]
    cards = [{"uuid": "fast", "pcie_gb_s": 24.0}, {"uuid": "slow", "pcie_gb_s": 3.1}, {"uuid": "full", "error": "OOM"}]
    pc.report = {"gpus": cards}
    hardware = probe(measure=True)
    assert [(gpu.pcie_gb_s, gpu.usable) for gpu in hardware.gpus] == [(24, True), (3.1, True), (25, False), (25, False)]
    pc.report = {"gpus": [{"uuid": "fast"}, {"uuid": "slow"}]}
    assert probe().gpus == hardware.gpus and probe().estimated == hardware.estimated == ()


@pytest.mark.parametrize(
    ("first", "card", "words"),
    [
        (RTX_4090 | {"UUID": "GPU-bbbb"}, {"error": "CUDA_ERROR_OUT_OF_MEMORY"}, "Close other programs"),
        (GTX_1080, {}, "GTX 1080 is too old"),
    ],
)
def test_a_first_gpu_that_cannot_be_used_does_not_cost_the_second(pc, first, card, words):
    pc.devices, pc.report = [first, RTX_4090], {"gpus": [{"uuid": "bbbb"} | card, {"uuid": "aaaa", "pcie_gb_s": 9.0}]}
    hardware = probe(measure=True)
    assert (hardware.usable_gpus, hardware.usable_gpu.pcie_gb_s, hardware.estimated) == ((1,), 9.0, ())
    assert words in hardware.notes[0] and "CPU" not in hardware.notes[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"init_error": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND}, "No NVIDIA driver"),
        ({"init_error": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}, "does not answer"),
        ({"devices": []}, "no GPU"),
        ({"devices": [GTX_1080]}, "GTX 1080 is too old"),
        ({"driver_cuda": 12080}, "Update the driver"),
        ({"driver_cuda": 12080, "torch_cuda": None}, "Update the driver"),
        ({"torch_cuda": None}, "not a CUDA build"),
        ({"report": {"error": "no kernel image"}}, "no kernel image"),
        ({"report": {"gpus": [{"uuid": "aaaa", "error": "no context"}]}}, "RTX 4090 (no context)"),
    ],
)
def test_an_unusable_gpu_is_explained(pc, change, words):
    vars(pc).update(change)
    hardware = probe(measure="report" in change)
    assert hardware.usable_gpu is None
    assert words in hardware.notes[0]


def test_a_hidden_gpu_is_not_used(pc, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    hardware = probe()
    assert hardware.usable_gpu is None
    assert "CUDA_VISIBLE_DEVICES" in hardware.notes[0]


def test_the_real_child_agrees_with_torch():
    import torch

    assert nvidia.torch_cuda_major() == (int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None)
    report = nvidia.run_cuda_probe(600, measure=True)
    assert report.keys() == ({"gpus"} if torch.cuda.is_available() else {"error"})
    assert "status" not in report.get("error", "")


@pytest.mark.gpu
def test_a_real_gpu_is_measured_without_torch_in_the_probing_process():
    code = (
        "import sys, json; from greenroom.hardware.probe import probe; found = probe(measure=True)\n"
        "assert 'torch' not in sys.modules; print(json.dumps(found.to_json()))"
    )
    found = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert (found["notes"], found["estimated"], found["gpus"][0]["usable"]) == ([], [], True)
    assert (
        nvidia.run_cuda_probe(600, measure=False)["gpus"][0]["uuid"]
        in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    )


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="reads a copy of Linux's /sys")
@pytest.mark.parametrize(
    ("affinity", "quota", "expected"),
    [
        (range(24), "max", (16, 8)),
        ([0, 1, 2, 16], "max", (3, 2)),
        ([16, 17], "max", (2, 2)),
        (range(24), 350_000, (3, 3)),
    ],
)
def test_cores_of_a_hybrid_cpu_under_limits(tmp_path, monkeypatch, affinity, quota, expected):
    """An i7-13700K: 8 performance cores of two threads, then 8 efficient ones."""
    siblings = {cpu: f"{cpu & ~1}-{cpu | 1}" if cpu < 16 else str(cpu) for cpu in range(24)}
    files = {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in siblings.items()}
    files |= {
        "sys/devices/cpu_core/cpus": "0-15",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": f"{quota} 100000",
    }
    monkeypatch.setattr(host.psutil.Process, "cpu_affinity", lambda self: list(affinity))
    assert host.count_cores(lay_out(tmp_path, files)) == expected


def test_windows_core_records():
    def record(efficiency_class, mask, group):
        processor = struct.pack("<BB20sH", 1, efficiency_class, b"", 1) + struct.pack("<QH6s", mask, group, b"")
        return struct.pack("<II", 0, 8 + len(processor)) + processor

    cores = host.windows_cores(record(1, 0b11, 0) + record(0, 0b100, 0) + record(0, 0b1, 1))
    assert {(tuple(sorted(core.cpus)), core.rank) for core in cores} == {((0, 1), 1), ((2,), 0), ((64,), 0)}


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/outer/inner",
            "sys/fs/cgroup/outer/inner/memory.max": "max",
            "sys/fs/cgroup/outer/memory.max": "8000",
            "sys/fs/cgroup/outer/memory.current": "5000",
            "sys/fs/cgroup/outer/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000",
            "sys/fs/cgroup/outer/cpu.max": "200000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "8000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000",
            "sys/fs/cgroup/memory/memory.stat": "total_active_file 1000\ntotal_inactive_file 2000",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_container_limits_memory_and_cores(tmp_path, files):
    root = lay_out(tmp_path, files)
    assert host.ram_bytes(root) == (8000, 6000)
    assert list(cgroups.cpu_quotas(root)) == [2]
