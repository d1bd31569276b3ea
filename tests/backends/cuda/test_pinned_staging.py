import ctypes
from contextlib import closing

import numpy as np
import pytest

from greenroom.backends.cuda.driver import CudaGpu
from greenroom.backends.cuda.pinned_staging import PinnedStaging
from greenroom.experts.copy_thread import CopyThread


@pytest.mark.parametrize("parallel", [False, True])
def test_every_byte_arrives_though_each_copy_runs_only_when_it_is_waited_for(parallel):
    """So a buffer that is filled again too early sends wrong bytes. Some pieces are larger than a buffer."""
    rng, ring, waits = np.random.default_rng(0), np.zeros(8 * 1000, np.uint8), []
    sizes = rng.integers(1, 2500, 200)
    source = rng.integers(0, 256, sizes.sum(), np.uint8)
    target, starts = np.zeros_like(source), np.cumsum(sizes) - sizes

    def queue(pieces):
        assert (pieces[:, 1] >= ring.ctypes.data).all() and (pieces[:, 1:].sum(1) <= ring.ctypes.data + 8000).all()
        waiting = pieces.tolist()

        def wait():
            while waiting:
                ctypes.memmove(*waiting.pop())

        waits.append(wait)
        return wait

    pieces = rng.permutation(np.stack([target.ctypes.data + starts, source.ctypes.data + starts, sizes], -1))
    with closing(PinnedStaging(ring, 5)) as staging:
        for some in np.array_split(pieces, 7):
            staging.copy(some, queue, parallel)
    for wait in waits:
        wait()
    assert target.tobytes() == source.tobytes() and staging.staged_bytes == len(source)


def test_a_copy_back_reaches_pinned_and_pageable_targets_in_any_order(new_gpu):
    source = np.random.default_rng(0).integers(1, 256, (6, 4096), np.uint8)
    with closing(new_gpu()) as gpu, gpu.working():
        slots = gpu.allocate(source.nbytes)
        gpu.copy(np.array([[slots, source.ctypes.data, source.nbytes]]))
        pageable, pinned = np.zeros((3, 4096), np.uint8), gpu.shared((3, 4096), np.uint8)
        targets = [pageable[0], *pinned[:2], *pageable[1:], pinned[2]]
        pieces = [[row.ctypes.data, slots + 4096 * at, 4096] for at, row in enumerate(targets)]
        gpu.copy_back(np.array(pieces), gpu.mark())
        assert np.array_equal(targets, source)


@pytest.mark.parametrize("pinned_first", [False, True])
def test_copies_ahead_land_in_order_whether_their_sources_are_pinned_or_not(new_gpu, pinned_first):
    with closing(new_gpu()) as gpu, gpu.working():
        pageable, pinned, seen = np.full(2**25, 1, np.uint8), gpu.shared((4096,), np.uint8), np.zeros(4096, np.uint8)
        pinned[:], end = 2, gpu.allocate(pageable.nbytes) + pageable.nbytes
        sources = (pinned, pageable) if pinned_first else (pageable, pinned)
        events = [gpu.copy_ahead(np.array([[end - len(each), each.ctypes.data, len(each)]]), None) for each in sources]
        for landed in events:
            gpu.await_copies(landed)
        gpu.copy_back(np.array([[seen.ctypes.data, end - len(seen), len(seen)]]), gpu.mark())
        assert (seen == sources[-1][0]).all()


@pytest.mark.gpu
def test_a_few_pinned_copies_need_no_other_thread(monkeypatch):
    with closing(CudaGpu()) as gpu, gpu.working():
        monkeypatch.delattr(CopyThread, "submit")
        source = gpu.shared((4096,), np.uint8)
        gpu.await_copies(gpu.copy_ahead(np.array([[gpu.allocate(4096), source.ctypes.data, 4096]]), None))
