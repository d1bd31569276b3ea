"""Finds the native library, and declares the functions of native/cpu/greenroom.h."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from ctypes import c_double, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from greenroom.errors import EngineFault, UserError
from greenroom.installation import from_checkout, reinstall_remedy

ABI = 13
FILE_NAME = "greenroom_cpu.dll" if sys.platform == "win32" else "greenroom_cpu.so"

_REBUILD = "In Greenroom's source folder, run `python installer/bootstrap.py` to build it."
_NO_BYTES = ctypes.c_char * 0
_FAULTS = {
    1: "The CPU pool ran out of memory. Close other programs, or lower --prefill.",
    2: "The CPU pool stalled: a thread did not finish its work. Check the disk that holds the model, and free RAM.",
    3: "The CPU pool is still busy with earlier work.",
    4: "The CPU pool was asked for a layer or an expert that the model does not have.",
    5: "An expert could not be read from disk.",
}

# The result's type, then the arguments'.
_SIGNATURES = {
    "gr_supported_isas": (c_int,),
    "gr_dequantize": (c_int, c_int, c_void_p, c_int64, c_int, c_void_p, c_int64, c_void_p),
    "gr_hash_ngrams": (None, c_void_p, c_void_p, c_int64, c_void_p),
    "gr_copy_pieces": (None, c_void_p, c_int64),
    "gr_compare_pieces": (None, c_void_p, c_int64, c_void_p),
    "gr_queue_copies": (c_int, c_void_p, c_void_p, c_int, c_void_p),
    "gr_poll": (c_int, c_void_p, c_void_p, c_int, c_double),
    "gr_disk_open": (c_void_p, c_void_p, c_int, c_double, c_void_p),
    "gr_disk_read": (c_int, c_void_p, c_void_p),
    "gr_disk_await": (c_int, c_void_p, c_double),
    "gr_disk_unmap": (c_int, c_void_p),
    "gr_disk_reopen": (None, c_void_p),
    "gr_disk_progress": (c_int, c_void_p),
    "gr_disk_close": (c_int, c_void_p),
    "gr_misses_open": (c_void_p, c_void_p, c_void_p),
    "gr_misses_begin": (None, c_void_p),
    "gr_misses_predict": (None, c_void_p, c_int, c_void_p, c_int, c_int),
    "gr_misses_end": (c_int, c_void_p),
    "gr_misses_close": (None, c_void_p),
    "gr_pool_open": (c_void_p, c_int, c_int, c_double),
    "gr_pool_close": (c_int, c_void_p),
    "gr_pool_read_ahead_bytes": (c_int64, c_void_p),
    "gr_project": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_int, c_int),
    "gr_project_heads": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_int, c_int),
    "gr_run_experts": (c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p),
    "gr_mailbox_bytes": (c_int64, c_int, c_int),
    "gr_service_open": (c_void_p, c_void_p, c_void_p, c_int, c_int, c_void_p),
    "gr_service_watch": (c_int, c_void_p),
    "gr_service_rest": (c_int, c_void_p),
    "gr_service_close": (c_int, c_void_p),
    "gr_rms_norm": (c_int, *[c_void_p] * 3, *[c_int] * 3, c_float, c_void_p),
    "gr_silu_in_place": (c_int, c_void_p, c_int, c_float),
    "gr_geglu_in_place": (c_int, *[c_void_p] * 3, *[c_int] * 3),
    "gr_cap_in_place": (c_int, c_void_p, c_void_p, c_int, c_float),
    "gr_read_streams": (c_int, *[c_void_p] * 3, *[c_int] * 3, c_void_p),
    "gr_write_streams": (c_int, *[c_void_p] * 4, c_float, *[c_int] * 3),
    "gr_gate_ngram": (c_int, *[c_void_p] * 4, *[c_int] * 3, c_void_p),
    "gr_sinkhorn_mix": (c_int, *[c_void_p] * 5, c_int, c_float, c_int, c_int, c_void_p, c_void_p),
    "gr_mix_depth": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_float, *[c_int] * 3, c_void_p, c_int),
    "gr_add_message": (c_int, *[c_void_p] * 4, c_int, c_int, c_void_p),
    "gr_choose_with_bias": (c_int, *[c_void_p] * 3, *[c_int] * 3),
    "gr_short_conv": (c_int, *[c_void_p] * 2, c_int, c_int, *[c_void_p] * 2, c_int, c_float, c_void_p, c_int, c_int),
    "gr_relative_query": (c_int, c_void_p, c_void_p, c_int, c_int, *[c_void_p] * 7),
    "gr_route": (c_int, *[c_void_p] * 2, *[c_int] * 4, *[c_void_p] * 2),
    "gr_weigh_experts": (c_int, *[c_void_p] * 5, c_float, *[c_int] * 3, c_void_p),
    "gr_convolve": (c_int, c_void_p, c_void_p, c_int, c_int, *[c_void_p] * 2),
    "gr_run_delta_net": (c_int, c_void_p, c_void_p, *[c_int] * 4, *[c_void_p] * 5),
    "gr_select_blocks": (c_int, c_void_p, c_void_p, c_int, c_int, *[c_void_p] * 3),
    "gr_attend": (c_int, c_void_p, c_void_p, c_int, c_int, *[c_void_p] * 6),
    "gr_tower_linear": (c_int, *[c_void_p] * 3, c_int, c_void_p, *[c_int] * 3, c_void_p),
    "gr_tower_attend": (c_int, *[c_void_p] * 4, *[c_int] * 3, c_void_p),
}


@cache
def library() -> ctypes.CDLL:
    # An editable install keeps built files apart from the sources, and gives the top package both folders.
    return load_library(Path(folder) / "native" for folder in sys.modules["greenroom"].__path__)


def load_library(folders: Iterable[Path]) -> ctypes.CDLL:
    remedy = _REBUILD if from_checkout() else reinstall_remedy()
    path = next((folder / FILE_NAME for folder in folders if (folder / FILE_NAME).is_file()), None)
    if path is None:
        raise UserError(f"Greenroom's CPU library, {FILE_NAME}, is missing. {remedy}")
    try:
        loaded = ctypes.CDLL(str(path))
        if loaded.gr_abi() != ABI:
            raise UserError(f"The CPU library {path} belongs to another version of Greenroom. {remedy}")
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise UserError(f"The CPU library {path} cannot be loaded ({error}). {remedy}") from error
    return loaded


def address_of(array: Any) -> int:
    """Of a writable array without gaps. `array.ctypes.data` takes three times as long, which a decode step notices."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))


def converted_call(function: Any, arguments: Iterable[object]) -> tuple[Callable[..., int], list[object]]:
    """For a call that is made many times: its arguments as ctypes passes them, and a function that takes them as they
    are. An instance of a ctypes type stays itself, so each call sees its value."""
    converted = [kind.from_param(argument) for kind, argument in zip(function.argtypes, arguments, strict=True)]
    return _without_argtypes(function.__name__), converted


@cache
def _without_argtypes(name: str) -> Callable[..., int]:
    function = library()[name]  # a new object, unlike the attribute
    function.restype = _SIGNATURES[name][0]
    return function


def fault(status: int) -> EngineFault:
    """What a `gr_status` other than GR_OK means."""
    return EngineFault(_FAULTS[status])
