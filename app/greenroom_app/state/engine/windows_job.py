"""A Windows job object, which ends the app's child processes when the app ends, however that happens.

An engine also watches its stdin, but one that hangs in a driver would never look.
"""

import ctypes
import struct
import sys
from ctypes import c_int, c_ulong, c_void_p
from functools import cache

_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE = 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101

if sys.platform == "win32":

    @cache
    def _system() -> ctypes.CDLL:
        system = ctypes.WinDLL("kernel32")
        system.CreateJobObjectW.restype = system.OpenProcess.restype = c_void_p
        system.SetInformationJobObject.argtypes = [c_void_p, c_int, c_void_p, c_ulong]
        system.AssignProcessToJobObject.argtypes = [c_void_p, c_void_p]
        system.CloseHandle.argtypes = [c_void_p]
        return system

    @cache
    def _job() -> int:
        """Its only handle stays open for as long as this process lives."""
        job: int = _system().CreateJobObjectW(None, None)
        limits = struct.pack("<16xI124x", _KILL_ON_CLOSE)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        _system().SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
        return job


def end_with_app(process_id: int) -> None:
    """The app itself stays out of the job, or a browser that it has opened would end with it too."""
    if sys.platform == "win32" and (process := _system().OpenProcess(_SET_QUOTA_AND_TERMINATE, False, process_id)):
        _system().AssignProcessToJobObject(_job(), process)
        _system().CloseHandle(process)
