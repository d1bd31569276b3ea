"""How much more VRAM this process may take, as other programs come and go. The elastic expert cache follows it."""

import ctypes
import logging
import platform
import sys
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any
from uuid import UUID

import pynvml

from greenroom.hardware.vram_reserve import ELASTIC_RESERVE_BYTES, large_reserve

BudgetReader = Callable[[], int | None]
"""The bytes that may still be allocated: less than 0 over budget, and None if a reading fails. Any thread may ask."""

# From dxgi1_4.h: two interfaces, and the places of three methods in their vtables.
_IID_FACTORY4 = UUID("1bc6ea02-ef36-464f-bf0c-21ca39e5168a").bytes_le
_IID_ADAPTER3 = UUID("645967a4-1392-4310-a798-8053ce3e93fd").bytes_le
_RELEASE, _ENUM_ADAPTER_BY_LUID, _QUERY_VIDEO_MEMORY_INFO = 2, 26, 14
_SEGMENT_GROUP_LOCAL = 0


def open_vram_budget(uuid: str, luid: bytes | None) -> BudgetReader | None:
    """None where the budget cannot be read. `uuid` is NVML's "GPU-...", and `luid` the 8 bytes of cuDeviceGetLuid.

    Windows pages a process that exceeds its DXGI budget, whatever NVML calls free. WSL does too, and has no DXGI.

    DXGI can fail for this adapter although the probe found it, and the plan then has only the elastic reserve. So
    without DXGI, Windows gets NVML's free memory less the rest of the large reserve, and the cache shrinks to leave it.
    """
    if not _is_windows():
        return None if _is_wsl() else _open_nvml(uuid)
    if luid and (budget := _open_dxgi(luid)):
        return budget
    free = _open_nvml(uuid, keeps_large_reserve=True)
    remedy = "the engine leaves more VRAM free" if free else "the cache cannot shrink. If it slows, give --vram-limit"
    logging.getLogger(__name__).warning("Windows does not report this GPU's VRAM budget, so %s.", remedy)
    return free


def drives_display(handle: object) -> bool:
    """Of an NVML device. True if the driver does not tell."""
    try:
        return bool(pynvml.nvmlDeviceGetDisplayActive(handle) != pynvml.NVML_FEATURE_DISABLED)
    except pynvml.NVMLError:
        return True


def has_vram_budget(handle: object) -> bool:
    """Whether an engine on this NVML device will be able to open it. The probe has no CUDA, and so no LUID to try."""
    if not _is_windows():
        return not _is_wsl()
    try:
        is_wddm = pynvml.nvmlDeviceGetCurrentDriverModel(handle) == pynvml.NVML_DRIVER_WDDM  # DXGI sees no other GPU
    except pynvml.NVMLError:
        return False
    if factory := _create_factory():
        _release(factory)
    return bool(is_wddm and factory)


def _is_windows() -> bool:
    return sys.platform == "win32"


def _is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def _open_nvml(uuid: str, keeps_large_reserve: bool = False) -> BudgetReader | None:
    def read() -> int | None:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free) - withheld
        except pynvml.NVMLError:
            return None

    try:
        pynvml.nvmlInit()  # counted, so a probe's shutdown leaves this one open
        weakref.finalize(read, pynvml.nvmlShutdown).atexit = False
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        withheld = 0
        if keeps_large_reserve:
            total = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            withheld = large_reserve(total, drives_display(handle)) - ELASTIC_RESERVE_BYTES
    except pynvml.NVMLError:
        return None
    return None if read() is None else read


def _open_dxgi(luid: bytes) -> BudgetReader | None:
    if not (factory := _create_factory()):
        return None
    adapter = c_void_p()
    find = _method(factory, _ENUM_ADAPTER_BY_LUID, c_uint64, c_char_p, c_void_p)  # a LUID is passed in one register
    status = find(factory, int.from_bytes(luid[:8], "little"), _IID_ADAPTER3, byref(adapter))
    _release(factory)
    if status < 0:
        return None
    query = _method(adapter, _QUERY_VIDEO_MEMORY_INFO, c_uint32, c_int32, c_void_p)

    def read() -> int | None:
        info = (c_uint64 * 4)()  # DXGI_QUERY_VIDEO_MEMORY_INFO, which starts with Budget and CurrentUsage
        return None if query(adapter, 0, _SEGMENT_GROUP_LOCAL, info) < 0 else int(info[0] - info[1])

    weakref.finalize(read, _release, adapter).atexit = False
    return None if read() is None else read


def _dxgi() -> Any:
    return ctypes.CDLL("dxgi.dll")


def _create_factory() -> c_void_p | None:
    factory = c_void_p()
    try:
        return None if _dxgi().CreateDXGIFactory1(_IID_FACTORY4, byref(factory)) < 0 else factory
    except OSError:
        return None


def _method(interface: c_void_p, index: int, *argument_types: Any) -> Any:
    """Takes the interface first, and returns an HRESULT. 64-bit Windows has only one calling convention."""
    vtable = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    return ctypes.CFUNCTYPE(c_int32, c_void_p, *argument_types)(vtable[index])


def _release(interface: c_void_p) -> None:
    _method(interface, _RELEASE)(interface)
