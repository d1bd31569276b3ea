import ctypes
import struct
from ctypes import CFUNCTYPE, POINTER, Structure, c_int32, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

import pynvml
import pytest

from greenroom.hardware import vram_budget
from greenroom.hardware.vram_budget import has_vram_budget, open_vram_budget
from greenroom.hardware.vram_reserve import ELASTIC_RESERVE_BYTES

GIB = 1 << 30
LUID = struct.pack("<Ii", 0x0001_A2B3, 7)
FAILED = -0x7785_FFFE  # DXGI_ERROR_NOT_FOUND
# As DEFINE_GUID spells them in dxgi1_4.h.
FACTORY4 = struct.pack("<IHH8B", 0x1BC6EA02, 0xEF36, 0x464F, 0xBF, 0x0C, 0x21, 0xCA, 0x39, 0xE5, 0x16, 0x8A)
ADAPTER3 = struct.pack("<IHH8B", 0x645967A4, 0x1392, 0x4310, 0xA7, 0x98, 0x80, 0x53, 0xCE, 0x3E, 0x93, 0xFD)


class Luid(Structure):
    _fields_ = ("low", c_uint32), ("high", c_int32)


class ComObject:
    """A pointer to a vtable, in which every method but Release and the given one fails."""

    def __init__(self, index, method):
        self.references = 0
        self.methods = [CFUNCTYPE(c_int32)(lambda: FAILED)] * 32
        self.methods[2], self.methods[index] = CFUNCTYPE(c_uint32, c_void_p)(self.release), method
        self.vtable = (c_void_p * 32)(*(ctypes.cast(each, c_void_p) for each in self.methods))
        self.body = ctypes.pointer(self.vtable)

    def hand_out(self, target):
        self.references += 1
        target[0] = ctypes.addressof(self.body)
        return 0

    def release(self, this):
        self.references -= this == ctypes.addressof(self.body)
        return self.references


@pytest.fixture
def nvml(monkeypatch):
    state = SimpleNamespace(
        free=5 * GIB, total=12 * GIB, display=1, opened=0, driver=True, model=pynvml.NVML_DRIVER_WDDM
    )

    def answer(holds, value=None):
        if not holds:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return value

    def count(step):
        state.opened += answer(state.driver, step)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: count(1))
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: count(-1))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: answer(uuid == "GPU-aaaa", state))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda gpu: answer(gpu.free is not None, gpu))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentDriverModel", lambda gpu: gpu.model)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDisplayActive", lambda gpu: gpu.display)
    monkeypatch.setattr(vram_budget, "_is_windows", lambda: False)
    monkeypatch.setattr(vram_budget.platform, "release", lambda: "6.8.0-45-generic")
    return state


@pytest.fixture
def dxgi(monkeypatch, nvml):
    state = SimpleNamespace(budget=11 * GIB, usage=9 * GIB, newest=FACTORY4)

    @CFUNCTYPE(c_int32, c_void_p, c_uint32, c_int32, POINTER(c_uint64))
    def query(this, node, segment_group, info):
        if (this, node, segment_group) != (ctypes.addressof(state.adapter.body), 0, 0) or state.budget is None:
            return FAILED
        info[0], info[1], info[2], info[3] = state.budget, state.usage, GIB, 0
        return 0

    @CFUNCTYPE(c_int32, c_void_p, Luid, c_void_p, POINTER(c_void_p))
    def find(this, luid, iid, target):
        return (
            state.adapter.hand_out(target) if (bytes(luid), ctypes.string_at(iid, 16)) == (LUID, ADAPTER3) else FAILED
        )

    @CFUNCTYPE(c_int32, c_void_p, POINTER(c_void_p))
    def create(iid, target):
        return state.factory.hand_out(target) if ctypes.string_at(iid, 16) == state.newest else FAILED

    state.factory, state.adapter = ComObject(26, find), ComObject(14, query)
    monkeypatch.setattr(vram_budget, "_is_windows", lambda: True)
    monkeypatch.setattr(vram_budget, "_dxgi", lambda: SimpleNamespace(CreateDXGIFactory1=create))
    return state


def test_linux_follows_the_free_memory_and_outlasts_a_failed_reading(nvml):
    read, readings = open_vram_budget("GPU-aaaa", None), []
    for free in GIB, None, 0:
        nvml.free = free
        readings.append(read())
    assert (readings, nvml.opened, has_vram_budget(nvml)) == ([GIB, None, 0], 1, True)
    del read
    assert nvml.opened == 0


@pytest.mark.parametrize(
    ("uuid", "change"), [("GPU-b", {}), ("GPU-aaaa", {"driver": False}), ("GPU-aaaa", {"free": None})]
)
def test_there_is_no_budget_where_nvml_does_not_answer(nvml, uuid, change):
    vars(nvml).update(change)
    assert (open_vram_budget(uuid, None), nvml.opened) == (None, 0)


def test_wsl_has_no_budget(nvml, monkeypatch):
    monkeypatch.setattr(vram_budget.platform, "release", lambda: "5.15.153.1-microsoft-standard-WSL2")
    assert (open_vram_budget("GPU-aaaa", None), has_vram_budget(nvml)) == (None, False)


def test_windows_follows_the_dxgi_budget_below_zero_and_releases_what_it_took(dxgi, nvml):
    read, readings = open_vram_budget("GPU-aaaa", LUID), []
    for budget in 11 * GIB, None, 6 * GIB:
        dxgi.budget = budget
        readings.append(read())
    assert (readings, has_vram_budget(nvml)) == ([2 * GIB, None, -3 * GIB], True)
    assert (dxgi.factory.references, dxgi.adapter.references) == (0, 1)
    del read
    assert dxgi.adapter.references == 0


@pytest.mark.parametrize(
    ("luid", "change"), [(None, {}), (bytes(8), {}), (LUID, {"newest": b""}), (LUID, {"budget": None})]
)
@pytest.mark.parametrize(("display", "reserve"), [(1, 3 * GIB // 2), (0, GIB // 2)])
def test_where_dxgi_fails_after_the_probe_the_large_reserve_is_kept_and_that_is_said(
    dxgi, nvml, caplog, luid, change, display, reserve
):
    assert has_vram_budget(nvml)
    vars(dxgi).update(change)
    nvml.display = display
    read = open_vram_budget("GPU-aaaa", luid)
    nvml.free = reserve
    assert read() == ELASTIC_RESERVE_BYTES, "which the elastic cache leaves free"
    assert "leaves more VRAM free" in caplog.text
    assert (dxgi.factory.references, dxgi.adapter.references) == (0, 0)


def test_where_dxgi_and_nvml_both_fail_the_remedy_is_named(dxgi, nvml, caplog):
    nvml.driver = False
    assert open_vram_budget("GPU-aaaa", None) is None and "--vram-limit" in caplog.text


def test_the_probe_expects_no_budget_without_wddm_or_dxgi_1_4(dxgi, nvml, monkeypatch):
    assert not has_vram_budget(SimpleNamespace(model=pynvml.NVML_DRIVER_WDM))
    dxgi.newest = b""
    assert not has_vram_budget(nvml)
    monkeypatch.setattr(vram_budget, "_dxgi", lambda: ctypes.CDLL("no-such-dxgi.dll"))
    assert not has_vram_budget(nvml)
