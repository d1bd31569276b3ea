"""An NVIDIA card, through torch for memory, streams and graphs, and through the driver for kernels and copies."""

import ctypes
import gc
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from math import prod
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import DTypeLike, NDArray

from greenroom.backends.cuda.compiler import cached_kernel
from greenroom.backends.cuda.gpu import QUAD, Link
from greenroom.backends.cuda.launch import Kernel, Launch, ceil_div
from greenroom.errors import EngineFault, LastingFault, UserError
from greenroom.hardware.cuda_child import checked
from greenroom.native.library import library
from greenroom.progress import Progress, silent

TIMEOUT_S = 120.0

_PACE = Kernel("fetch", "pace_link")
_PAGE = 4096
_SHARED_BYTES = 64 * 2**20

_STUCK: list["CudaGpu"] = []
"""Kept for good, with their memory: the card may yet use it, and freeing it would wait for the card."""


def _checked(result: tuple[Any, ...]) -> Any:
    return checked(result, lambda name: LastingFault(f"CUDA reported {name}. Restart the engine."))


class CudaGpu:
    reaches_pageable_ram = False

    def __init__(self, link_limit: float | None = None) -> None:
        if not torch.cuda.is_available():
            raise UserError(
                "torch cannot use an NVIDIA card here. Run `greenroom probe` to see why, or use --device cpu."
            )
        gc.collect()  # an earlier engine's page-locked RAM must not be freed in the middle of a graph's capture
        self.device = torch.device("cuda", 0)
        card = torch.cuda.get_device_properties(self.device)
        self._name, self.multiprocessors, major, minor = card.name, card.multi_processor_count, card.major, card.minor
        self._architecture, self._starts_early = f"sm_{major}{minor}", major >= 9  # see await_inputs in intrinsics.cuh
        self._main = torch.cuda.default_stream(self.device)
        streams: list[Any] = [torch.cuda.Stream(self.device) for _ in range(3)]  # type: ignore[no-untyped-call]
        self._copies, self._copies_back, self._aside = streams
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(0))))
        self._event_query = int(_checked(driver.cuGetProcAddress(b"cuEventQuery", 12000, 0)[:2]))
        self._functions: dict[Kernel, Any] = {}
        self._held: list[torch.Tensor] = []
        self._locked: list[NDArray[np.uint8]] = []
        self.link: Link = (None, 0)
        with self.working():
            # A window cannot do without shared RAM, so it is locked before the homes can use up the system's allowance.
            self._spare = _pinned(_SHARED_BYTES)
            self._shared = [self._spare]  # launches hold only addresses
            if link_limit:
                self.link = (torch.zeros(1, dtype=torch.int64, device=self.device), round(1000 / link_limit))
                self.load([_PACE], silent)

    @contextmanager
    def working(self) -> Iterator[None]:
        self._insist()
        _checked(driver.cuCtxSetCurrent(self._context))
        try:
            yield
        except RuntimeError as error:  # torch has no class for cuBLAS's errors
            summary = str(error).partition("\n")[0]
            if isinstance(error, torch.OutOfMemoryError) or "CUBLAS_STATUS_ALLOC_FAILED" in summary:
                raise UserError(
                    "The graphics card ran out of memory. Close other programs that use it, "
                    "or choose a smaller --expert-cache, --max-context or --prefill."
                ) from error
            if isinstance(error, torch.AcceleratorError) or summary.startswith("CUDA error"):
                raise LastingFault(f"{summary}. Restart the engine.") from error
            raise

    def allocate(self, size: int) -> int:
        self._held.append(torch.empty(size + QUAD, dtype=torch.uint8, device=self.device))
        self.synchronize()  # torch may hand out memory that a queued kernel still uses, and copies would not wait
        return self._held[-1].data_ptr()

    def shared(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Kernels reach page-locked memory from the driver at its own address."""
        size = prod(shape) * np.dtype(dtype).itemsize
        taken = ceil_div(size + QUAD, _PAGE) * _PAGE
        if taken > len(self._spare):
            self._shared.append(own := _pinned(taken))
            return own[:size].view(dtype).reshape(shape)
        part, self._spare = self._spare[:size], self._spare[taken:]
        return part.view(dtype).reshape(shape)

    def lock(self, store: NDArray[np.uint8]) -> int | None:
        """On Windows and in WSL the card finds registered RAM at another address than the CPU does."""
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        if driver.cuMemHostRegister(store.ctypes.data, store.nbytes, flags)[0]:
            return None
        self._locked.append(store)
        return int(_checked(driver.cuMemHostGetDevicePointer(store.ctypes.data, 0)))

    def load(self, kernels: Iterable[Kernel], progress: Progress) -> None:
        wanted = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            cubins = threads.map(lambda kernel: cached_kernel(kernel, self._architecture), wanted)
            for done, (kernel, cubin) in enumerate(zip(wanted, cubins, strict=True), 1):
                module = _checked(driver.cuModuleLoadData(cubin.image))
                self._functions[kernel] = _checked(driver.cuModuleGetFunction(module, cubin.symbol))
                progress("Compiling kernels", done, len(wanted))

    def launch(self, launch: Launch) -> None:
        self._launch_on(self._main, launch)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        self.load((launch.kernel for launch in launches), silent)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            main = torch.cuda.current_stream()
            for number, launch in enumerate(launches):
                if launch.joins:
                    main.wait_stream(self._aside)
                if launch.aside:
                    self._aside.wait_stream(main)
                early = self._starts_early and number > 0 and not launch.aside
                self._launch_on(self._aside if launch.aside else main, launch, early)

        def start() -> None:
            graph.replay()
            self._main.query()  # Windows' driver may hold work back until it is asked about it

        return start

    def multiply(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return torch.mm(x, weights.T, out_dtype=torch.float32)

    def mark(self) -> Any:
        return self._main.record_event()

    def copy_ahead(self, pieces: NDArray[np.int64], after: Any) -> None:
        if after is not None:
            self._copies.wait_event(after)
        self._queue_copies(pieces)

    def await_copies(self) -> None:
        self._main.wait_stream(self._copies)

    def copy(self, pieces: NDArray[np.int64]) -> None:
        with self.working():
            self._queue_copies(pieces)
            _sleep_until_done(self._copies)

    def copy_back(self, pieces: NDArray[np.int64]) -> None:
        with self.working():
            stream = driver.CUstream(self._copies_back.cuda_stream)
            for target, source, size in pieces.tolist():
                _checked(driver.cuMemcpyDtoHAsync(target, source, size, stream))
            _sleep_until_done(self._copies_back)

    def synchronize(self, mark: Any = None) -> None:
        """The driver's own wait has no limit, and polling in Python would keep the copy threads from running."""
        self._insist()
        event, pending = mark or self.mark(), driver.CUresult.CUDA_ERROR_NOT_READY
        status = driver.CUresult(library().gr_poll(self._event_query, event.cuda_event, pending, TIMEOUT_S))
        if status == pending:
            _STUCK.append(self)
        self._insist()
        _checked((status,))

    def describe(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "architecture": self._architecture,
            "reserved_bytes": torch.cuda.memory_reserved(self.device),
            "locked_bytes": sum(store.nbytes for store in self._locked),
        }

    def close(self) -> None:
        with suppress(EngineFault), self.working():  # after a CUDA error only the process's end frees anything
            for stream in self._main, self._copies, self._copies_back:
                self.synchronize(stream.record_event())
            for store in self._locked:
                driver.cuMemHostUnregister(store.ctypes.data)
            self._locked.clear()
            self._held.clear()
            self._shared.clear()
            torch.cuda.empty_cache()

    def _insist(self) -> None:
        """Work that was given up on may yet write to any slot."""
        if self in _STUCK:
            raise LastingFault(f"The graphics card did not finish its work in {TIMEOUT_S:.0f} s. Restart the engine.")

    def _launch_on(self, stream: Any, launch: Launch, early: bool = False) -> None:
        if launch.kernel not in self._functions:
            self.load([launch.kernel], silent)
        function, handle = self._functions[launch.kernel], driver.CUstream(stream.cuda_stream)
        if early:
            _checked(driver.cuLaunchKernelEx(_early_start(launch, handle), function, launch.parameters, 0))
        else:
            shape = (*launch.grid, launch.threads, 1, 1)
            _checked(driver.cuLaunchKernel(function, *shape, 0, handle, launch.parameters, 0))

    def _queue_copies(self, pieces: NDArray[np.int64]) -> None:
        stream = driver.CUstream(self._copies.cuda_stream)
        for target, source, size in pieces.tolist():
            if self.link[1]:
                self._launch_on(self._copies, Launch(_PACE, (1,), 32, self.link, size))
            _checked(driver.cuMemcpyHtoDAsync(target, source, size, stream))


def _early_start(launch: Launch, stream: Any) -> Any:
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.hStream, config.attrs, config.numAttrs = stream, [attribute], 1
    return config


def _pinned(size: int) -> NDArray[np.uint8]:
    """Zeroed, and freed with its last view. torch would round the size up to a power of two."""
    status, address = driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise UserError(
            f"The system would not page-lock {size / 2**20:,.0f} MiB of RAM. "
            "Close other programs, or choose a smaller --max-context."
        )
    pages = (ctypes.c_uint8 * size).from_address(int(_checked((status, address))))
    weakref.finalize(pages, driver.cuMemFreeHost, address).atexit = False
    ctypes.memset(pages, 0, size)
    return np.frombuffer(memoryview(pages), np.uint8)


def _sleep_until_done(stream: Any) -> None:
    """Waiting for the stream itself would spin, on a core that the pool could use."""
    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # type: ignore[no-untyped-call]
