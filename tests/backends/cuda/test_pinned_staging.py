import ctypes
from contextlib import closing

import numpy as np
import pytest

from greenroom.backends.cuda.pinned_staging import PinnedStaging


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
