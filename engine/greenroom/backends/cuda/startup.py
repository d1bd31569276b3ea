"""Opens the CUDA backend. RAM is filled and the CUDA contexts are made while torch is imported."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from greenroom.backends.base import Backend
from greenroom.backends.cuda.placements import first_placements
from greenroom.gc_pause import gc_paused
from greenroom.models.blocks import Model
from greenroom.planner.stages import split_stages
from greenroom.progress import Progress
from greenroom.settings import Settings


def open_cuda_backend(model: Model, settings: Settings, progress: Progress) -> Backend[Any]:
    with gc_paused(), ExitStack() as loading:
        placements = first_placements(model, settings, loading)
        from cuda.bindings import driver

        with ThreadPoolExecutor(1) as thread:
            thread.submit(_create_contexts, driver, settings.gpus)
            from greenroom.backends.cuda.backend import CudaBackend
            from greenroom.backends.cuda.driver import CudaGpu

        graphs, pdl = settings.cuda_graphs == "on", settings.cuda_pdl == "on"
        gpus: list[CudaGpu] = []
        with ExitStack() as opened:
            for number, (index, _, own) in enumerate(split_stages(model, settings)):
                gpus.append(CudaGpu(own.link_limit, graphs, pdl, index, again=index in settings.gpus[:number]))
                opened.callback(gpus[-1].close)
            opened.pop_all()
        return CudaBackend(model, settings, *gpus, progress=progress, placements=placements)


def _create_contexts(driver: Any, indices: Iterable[int]) -> None:
    """Whatever fails here fails again in `CudaGpu`, which explains it."""
    driver.cuInit(0)
    for index in indices:
        status, device = driver.cuDeviceGet(index)
        if not status:
            driver.cuDevicePrimaryCtxRetain(device)
