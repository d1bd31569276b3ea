"""An NVIDIA GPU, through torch for memory and events, and the driver for streams, kernels, CUDA graphs and copies."""

import ctypes
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from math import prod
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import DTypeLike, NDArray

from greenroom.backends.cuda.compiler import cached_kernel
from greenroom.backends.cuda.gpu import QUAD, paced_link
from greenroom.backends.cuda.launch import Branch, Kernel, Launch, ceil_div
from greenroom.backends.cuda.pinned_staging import PinnedStaging, Wait
from greenroom.backends.cuda.status import OUT_OF_VRAM, checked
from greenroom.backends.cuda.virtual_memory import PIECE_BYTES, VirtualMemory
from greenroom.errors import EngineFault, LastingFault, UserError
from greenroom.experts.copy_thread import CopyThread
from greenroom.hardware.vram_budget import open_vram_budget
from greenroom.native.library import library
from greenroom.planner.cuda_memory import PINNED_STAGING_BYTES
from greenroom.progress import Progress, silent
from greenroom.timeouts import has_ended, wait_awake

TIMEOUT_S = 120.0

_PACE = Kernel("fetch", "pace_link")
_PAGE = 4096
_SHARED_BYTES = 64 * 2**20
_MOST_INLINE_COPIES = 64  # queueing so many takes about as long as trading the GIL with the thread that would

_OPENED: "weakref.WeakSet[CudaGpu]" = weakref.WeakSet()

_STUCK: list["CudaGpu"] = []
"""Kept for good, with their memory: the GPU may yet use it, and freeing it would wait for the GPU."""


class Context(NamedTuple):
    handle: Any
    stream: Any  # for kernels and torch's operations
    multiprocessors: int
    starts_early: bool  # programmatic dependent launch: see await_inputs in intrinsics.cuh


def primary_context(index: int = 0) -> Context:
    """Makes it current."""
    gpu = torch.cuda.get_device_properties(index)
    handle = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
    checked(driver.cuCtxSetCurrent(handle))
    # The driver keeps 1 KiB of stack in VRAM for every thread that the GPU can hold, but grows a smaller one on demand.
    checked(driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, 0))
    return Context(handle, torch.cuda.default_stream(index), gpu.multi_processor_count, gpu.major >= 9)


class CudaGpu:
    reaches_pageable_ram = False

    def __init__(
        self,
        link_limit: float | None = None,
        graphs: bool = True,
        pdl: bool = True,
        index: int = 0,
        again: bool = False,
    ) -> None:
        """`again` says that an earlier stage has the same GPU, and with it the default stream."""
        if not torch.cuda.is_available():
            raise UserError(
                "torch cannot use an NVIDIA GPU here. Run `greenroom probe` to see why, or use --device cpu."
            )
        if index >= (count := torch.cuda.device_count()):
            raise UserError(f"There is no cuda:{index}: torch finds {count} GPU(s). `greenroom probe` lists them.")
        if _OPENED:  # an earlier engine's pinned RAM must not be freed in the middle of a CUDA graph's capture
            gc.collect()
        _OPENED.add(self)
        self.device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(self.device)
        self.name, self.uuid = properties.name, f"GPU-{properties.uuid}"
        self._architecture = f"sm_{properties.major}{properties.minor}"
        self._context, self._default, self.multiprocessors, has_pdl = self.open_context()
        self._uses_graphs, self._starts_early = graphs, pdl and has_pdl
        checked(driver.cuCtxSetCurrent(self._context))
        new_stream = partial(_new_stream, self)
        self._main = new_stream(0) if again else self._default
        # Copies have priority only for the sake of the kernel that paces them.
        self._copies, self._copies_back, self._captured = map(new_stream, (-1, -1, 0))
        self._branches = {branch: new_stream(0) for branch in Branch}
        self._budget = open_vram_budget(self.uuid, _luid(index) if sys.platform == "win32" else None)
        self._virtual = VirtualMemory(index)
        self.mapping_bytes = self._virtual.granularity
        self._copier = CopyThread("prefill-copies", TIMEOUT_S)
        self._last_queued: Future[Any] | None = None
        self._event_query = _function(b"cuEventQuery")
        self._to_gpu, self._to_host = _function(b"cuMemcpyHtoDAsync"), _function(b"cuMemcpyDtoHAsync")
        self._functions: dict[Kernel, Any] = {}
        self._graphs: list[Any] = []
        self._held: list[torch.Tensor] = []
        self._registered: list[NDArray[np.uint8]] = []
        self._shared: list[NDArray[np.uint8]] = []  # launches hold only addresses
        self._pinned_edges = np.empty(0, np.int64)  # sorted starts and ends of the arrays in those two lists
        self._noting = Lock()
        with self.working():
            # A step cannot do without shared RAM, so it is pinned before the host copies use up the system's limit.
            self._spare = self._allocate_pinned(_SHARED_BYTES)
            self.staging = PinnedStaging(self._allocate_pinned(PINNED_STAGING_BYTES), TIMEOUT_S)
            self.link, self.link_back = (paced_link(link_limit, self.device) for _ in range(2))
            if link_limit:
                self.load([_PACE], silent)
                self.synchronize()  # the clocks are used on other streams

    def open_context(self) -> Context:
        return primary_context(self.device.index)

    @property
    def is_stuck(self) -> bool:
        return self in _STUCK

    @contextmanager
    def working(self) -> Iterator[None]:
        self._refuse_if_stuck()
        checked(driver.cuCtxSetCurrent(self._context))
        try:
            torch.cuda.set_stream(self._main)  # second, or torch would make the device's primary context current
            yield
        except RuntimeError as error:  # torch has no class for cuBLAS's errors
            summary = str(error).partition("\n")[0]
            if isinstance(error, torch.OutOfMemoryError) or "CUBLAS_STATUS_ALLOC_FAILED" in summary:
                raise UserError(OUT_OF_VRAM) from error
            if isinstance(error, torch.AcceleratorError) or summary.startswith("CUDA error"):
                raise LastingFault(f"{summary}. Restart the engine.") from error
            raise

    def allocate(self, size: int) -> int:
        self._held.append(torch.empty(size + QUAD, dtype=torch.uint8, device=self.device))
        self.synchronize()  # torch may hand out memory that a queued kernel still uses, and copies would not wait
        return self._held[-1].data_ptr()

    def allocate_elastic(self, size: int) -> int:
        address = self.reserve_addresses(size + QUAD)
        if self.resize(address, size) < size:
            raise UserError(OUT_OF_VRAM)
        return address

    def resize(self, address: int, size: int) -> int:
        in_whole_pieces = min(ceil_div(size + QUAD, PIECE_BYTES) * PIECE_BYTES, self._virtual.reserved[address])
        return max(self.map(address, in_whole_pieces) - QUAD, 0)

    def reserve_addresses(self, size: int) -> int:
        return self._virtual.reserve(size)

    def map(self, address: int, size: int) -> int:
        return self._virtual.map(address, size)

    def spare_vram(self) -> int | None:
        return self._budget() if self._budget else None

    def set_aside(self, size: int) -> None:
        torch.cuda.empty_cache()
        if size:
            # cuBLAS takes a workspace for good on each thread's first product. It must not be cut from this block.
            self.multiply(*torch.empty(2, 16, 16, dtype=torch.float16, device=self.device))
            torch.empty(size, dtype=torch.uint8, device=self.device)

    def shared(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Kernels reach pinned memory from the driver at its own address."""
        size = prod(shape) * np.dtype(dtype).itemsize
        taken = ceil_div(size + QUAD, _PAGE) * _PAGE
        if taken > len(self._spare):
            return self._allocate_pinned(taken)[:size].view(dtype).reshape(shape)
        part, self._spare = self._spare[:size], self._spare[taken:]
        return part.view(dtype).reshape(shape)

    def pin(self, store: NDArray[np.uint8]) -> int | None:
        """On Windows and in WSL the GPU finds registered RAM at another address than the CPU does."""
        checked(driver.cuCtxSetCurrent(self._context))  # it has a thread of its own
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        if driver.cuMemHostRegister(store.ctypes.data, store.nbytes, flags)[0]:
            return None
        self._registered.append(store)
        self._note_pinned(store)
        return int(checked(driver.cuMemHostGetDevicePointer(store.ctypes.data, 0)))

    def load(self, kernels: Iterable[Kernel], progress: Progress) -> None:
        wanted = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            cubins = threads.map(lambda kernel: cached_kernel(kernel, self._architecture), wanted)
            for done, (kernel, cubin) in enumerate(zip(wanted, cubins, strict=True), 1):
                module = checked(driver.cuModuleLoadData(cubin.image))
                self._functions[kernel] = checked(driver.cuModuleGetFunction(module, cubin.symbol))
                progress("Compiling kernels", done, len(wanted))

    def launch(self, launch: Launch) -> None:
        self._launch_on(self._main, launch)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        self.load((launch.kernel for launch in launches), silent)
        if not self._uses_graphs:
            return partial(self._launch_all, self._main, launches)
        stream, mode = self._captured.cuda_stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(driver.cuStreamBeginCapture(stream, mode))
        try:
            self._launch_all(self._captured, launches)
        finally:
            ended = driver.cuStreamEndCapture(stream)
        graph = checked(ended)
        self._graphs.append(executable := checked(driver.cuGraphInstantiate(graph, 0)))
        checked(driver.cuGraphDestroy(graph))
        main = driver.CUstream(self._main.cuda_stream)

        def start() -> None:
            checked(driver.cuGraphLaunch(executable, main))
            self._main.query()  # Windows' driver may hold work back until it is asked about it

        return start

    def multiply(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (torch.mm if x.ndim == 2 else torch.bmm)(x, weights.mT, out_dtype=torch.float32)

    def mark(self) -> Any:
        return self._main.record_event()

    def mark_for_others(self) -> Any:
        (event := self.mark()).query()  # as in `capture`
        return event

    def await_mark(self, mark: Any) -> None:
        self._main.wait_event(mark)

    def copy_ahead(self, pieces: NDArray[np.int64], after: Any) -> Future[Any]:
        """A thread queues them if they are many, or if pageable RAM must first be copied to pinned RAM."""

        def queue() -> Any:
            with self.working():
                if after is not None:
                    self._copies.wait_event(after)
                self._queue_to_gpu(pieces, is_prefill=True)
                (landed := self._copies.record_event()).query()  # as in `capture`
                return landed

        is_idle = not self._last_queued or self._last_queued.done()  # copies must land in order
        if is_idle and len(pieces) <= _MOST_INLINE_COPIES and self._are_pinned(pieces[:, 1]).all():
            queued: Future[Any] = Future()
            queued.set_result(queue())
            return queued
        self._last_queued = self._copier.submit(queue)
        return self._last_queued

    def await_copies(self, landed: Future[Any]) -> None:
        self._wait(partial(has_ended, landed))
        self._main.wait_event(landed.result())

    def has_landed(self, landed: Future[Any]) -> bool:
        return landed.done() and bool(landed.result().query())

    def copy(self, pieces: NDArray[np.int64]) -> None:
        with self.working():
            self._queue_to_gpu(pieces, is_prefill=False)
            _wait_for_end_of(self._copies)()

    def copy_back(self, pieces: NDArray[np.int64], after: Any = None) -> None:
        """The driver's call for a pageable target blocks until that copy is done, so those go last."""
        is_pinned = self._are_pinned(pieces[:, 0])
        with self.working():
            if after is not None:
                self._copies_back.wait_event(after)
            for some in [pieces] if is_pinned.all() else [pieces[is_pinned], pieces[~is_pinned]]:
                self._queue_copies(some, paced_together=2, back=True)
                _wait_for_end_of(self._copies_back)()

    def synchronize(self, mark: Any = None) -> None:
        """The driver's own wait has no limit, and polling in Python would keep the copy threads from running."""
        self._refuse_if_stuck()
        event, pending = mark or self.mark(), driver.CUresult.CUDA_ERROR_NOT_READY

        def has_passed(timeout: float) -> bool:
            status = driver.CUresult(library().gr_poll(self._event_query, event.cuda_event, pending, timeout))
            if status != pending:
                checked((status,))
            return bool(status != pending)

        self._wait(has_passed)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "architecture": self._architecture,
            "reserved_bytes": torch.cuda.memory_reserved(self.device),
            "spare_bytes": self.spare_vram(),
            "locked_bytes": sum(store.nbytes for store in self._registered),
        }

    def close(self) -> None:
        self._copier.shutdown(wait=not self.is_stuck, cancel_futures=True)
        self.staging.close()
        with suppress(EngineFault), self.working():  # after a CUDA error only the process's end frees anything
            for stream in self._main, self._copies, self._copies_back:
                self.synchronize(stream.record_event())
            while self._graphs:
                driver.cuGraphExecDestroy(self._graphs.pop())
            for store in self._registered:
                driver.cuMemHostUnregister(store.ctypes.data)
            self._virtual.free()
            self._registered.clear()
            self._held.clear()
            self._shared.clear()
            torch.cuda.empty_cache()
            torch.cuda.set_stream(self._default)
            self._main = self._default  # torch must never be left with a stream that has been destroyed

    def _allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        self._shared.append(store := _pinned(size))
        self._note_pinned(store)
        return store

    def _note_pinned(self, store: NDArray[np.uint8]) -> None:
        with self._noting:
            self._pinned_edges = np.sort([*self._pinned_edges, store.ctypes.data, store.ctypes.data + store.nbytes])

    def _are_pinned(self, addresses: NDArray[np.int64]) -> NDArray[np.bool_]:
        inside: NDArray[np.bool_] = np.searchsorted(self._pinned_edges, addresses, "right") % 2 == 1
        return inside

    def _wait(self, wait: Callable[[float], bool]) -> None:
        self._refuse_if_stuck()
        if not wait_awake(TIMEOUT_S, wait):
            _STUCK.append(self)
            self._refuse_if_stuck()

    def _refuse_if_stuck(self) -> None:
        """Work that was given up on may yet write to any slot."""
        if self.is_stuck:
            raise LastingFault(f"The graphics card did not finish its work in {TIMEOUT_S:.0f} s. Restart the engine.")

    def _launch_all(self, main: Any, launches: Sequence[Launch]) -> None:
        forked: dict[Branch | None, Any] = {}
        for before, launch in zip([None, *launches], launches, strict=False):
            if launch.joins in forked:
                main.wait_stream(forked.pop(launch.joins))
            early = self._starts_early and launch.may_start_early and before is not None
            if launch.branch and not (before and before.branch is launch.branch):
                forked[launch.branch], early = self._branches[launch.branch], False
                forked[launch.branch].wait_stream(main)
            self._launch_on(forked.get(launch.branch, main), launch, early)
        for branch in forked.values():
            main.wait_stream(branch)

    def _launch_on(self, stream: Any, launch: Launch, early: bool = False) -> None:
        if launch.kernel not in self._functions:
            self.load([launch.kernel], silent)
        function = self._functions[launch.kernel]
        if early:
            config = _early_start(launch.grid, launch.threads, stream.cuda_stream)
            checked(driver.cuLaunchKernelEx(config, function, launch.parameters, 0))
        else:
            shape, handle = (*launch.grid, launch.threads, 1, 1), driver.CUstream(stream.cuda_stream)
            checked(driver.cuLaunchKernel(function, *shape, 0, handle, launch.parameters, 0))

    def _queue_to_gpu(self, pieces: NDArray[np.int64], is_prefill: bool) -> None:
        """Pinned sources go first, and the others are staged meanwhile. In decoding, the other cores are busy."""

        paced_together = 16 if is_prefill else 2

        def queue(pinned: NDArray[np.int64]) -> Wait:
            self._queue_copies(pinned, paced_together)
            return _wait_for_end_of(self._copies)

        is_pinned = self._are_pinned(pieces[:, 1])
        self._queue_copies(pieces[is_pinned], paced_together)
        if not is_pinned.all():
            self.staging.copy(pieces[~is_pinned], queue, parallel=is_prefill)

    def _queue_copies(self, pieces: NDArray[np.int64], paced_together: int, back: bool = False) -> None:
        stream, link = (self._copies_back, self.link_back) if back else (self._copies, self.link)
        copy, clock = self._to_host if back else self._to_gpu, 0 if link[0] is None else link[0].data_ptr()
        at_once = paced_together if link[1] else max(len(pieces), 1)
        for first in range(0, len(pieces), at_once):
            group = np.ascontiguousarray(pieces[first : first + at_once], np.int64)
            if link[1]:
                self._launch_on(stream, _pace(clock, link[1], sum(group[:, 2].tolist()), first > 0))
            status = library().gr_queue_copies(copy, group.ctypes.data, len(group), stream.cuda_stream)
            checked((driver.CUresult(status),))
        if link[1] and len(pieces):
            self._launch_on(stream, _pace(clock, link[1], 0, True))


@lru_cache(256)
def _pace(clock: int, picoseconds_a_byte: int, size: int, follows: bool) -> Launch:
    return Launch(_PACE, (1,), 32, (clock, picoseconds_a_byte), size, follows)


def _new_stream(owner: CudaGpu, priority: int) -> Any:
    """torch's own come from a pool of over a hundred, which takes 70 MiB of VRAM."""
    handle = checked(driver.cuStreamCreateWithPriority(driver.CUstream_flags.CU_STREAM_NON_BLOCKING, priority))
    stream = torch.cuda.ExternalStream(int(handle), owner.device)  # type: ignore[no-untyped-call]
    weakref.finalize(owner, driver.cuStreamDestroy, handle).atexit = False  # torch leaves weak references dangling
    return stream


def _function(name: bytes) -> int:
    """The address of one of the driver's."""
    return int(checked(driver.cuGetProcAddress(name, 12000, 0)[:2]))


def _luid(index: int) -> bytes:
    """Windows' name for the GPU. The bindings' own call cuts it at its first zero byte."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    query = signature(_function(b"cuDeviceGetLuid"))
    luid, nodes = ctypes.create_string_buffer(8), ctypes.c_uint()
    return b"" if query(luid, ctypes.byref(nodes), index) else luid.raw


@lru_cache(256)
def _early_start(grid: tuple[int, ...], threads: int, stream: int) -> Any:
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.hStream, config.attrs, config.numAttrs = driver.CUstream(stream), [attribute], 1
    return config


def _pinned(size: int) -> NDArray[np.uint8]:
    """Zeroed, and freed with its last view. torch would round the size up to a power of two."""
    status, address = driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise UserError(
            f"The system would not pin {size / 2**20:,.0f} MiB of RAM. "
            "Close other programs, or choose a smaller --max-context."
        )
    pages = (ctypes.c_uint8 * size).from_address(int(checked((status, address))))
    weakref.finalize(pages, driver.cuMemFreeHost, address).atexit = False
    ctypes.memset(pages, 0, size)
    return np.frombuffer(memoryview(pages), np.uint8)


def _wait_for_end_of(stream: Any) -> Wait:
    """Of what it holds now. Waiting for the stream itself would spin, on a core that the CPU's experts could use."""
    wait: Wait = stream.record_event(torch.cuda.Event(blocking=True)).synchronize  # type: ignore[no-untyped-call]
    return wait
