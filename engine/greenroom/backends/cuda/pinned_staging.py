"""Takes pageable RAM to the GPU through a ring of pinned buffers."""

from collections import deque
from collections.abc import Callable, Iterator
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from greenroom.experts.copy_thread import CopyThread
from greenroom.experts.slot_memory import Pieces
from greenroom.native.pieces import copy_pieces

_BUFFERS, _HELPERS = 8, 2
_MOST_PIECE_BYTES = 2 * 2**20  # so that the threads can share a large expert

Wait = Callable[[], None]


class PinnedStaging:
    """The driver's own staging is one thread with small buffers. It cannot run ahead of the stream, so PCIe waits for
    it. Here the CPU fills the ring while earlier copies are still crossing."""

    def __init__(self, ring: NDArray[np.uint8], timeout_s: float) -> None:
        self._ring = ring  # a copy that a dead disk has stopped may write to it after the GPU has been closed
        self._buffer_bytes = len(ring) // _BUFFERS
        starts = (ring.ctypes.data + number * self._buffer_bytes for number in range(_BUFFERS))
        self._buffers: deque[tuple[int, Wait | None]] = deque((start, None) for start in starts)
        self._helpers = [CopyThread("staging", timeout_s) for _ in range(_HELPERS)]
        self._lock = Lock()
        self.staged_bytes = 0

    def copy(self, pieces: Pieces, queue: Callable[[Pieces], Wait], parallel: bool) -> None:
        """`queue` starts copies from pinned RAM, and returns a wait for their end. Only `parallel` copies take more
        than the caller's core."""
        for group in _groups(pieces, self._buffer_bytes):
            with self._lock:
                address, wait = self._buffers[0]
                if wait:
                    wait()
                targets, sources, sizes = group.T
                staged = address + np.cumsum(sizes) - sizes
                moves = np.stack([staged, sources, sizes], -1)
                own, *others = np.array_split(moves, min(1 + _HELPERS * parallel, len(moves)))
                shares = zip(self._helpers, others, strict=False)
                helping = [helper.submit(copy_pieces, share) for helper, share in shares]
                copy_pieces(own)
                for future in helping:
                    future.result()
                self.staged_bytes += int(sizes.sum())
                self._buffers[0] = address, queue(np.stack([targets, staged, sizes], -1))
                self._buffers.rotate(-1)

    def close(self) -> None:
        for helper in self._helpers:
            helper.shutdown(wait=False)


def _groups(pieces: Pieces, most: int) -> Iterator[Pieces]:
    """In order, each of at most `most` bytes. Large pieces are cut."""
    group: list[tuple[int, int, int]] = []
    room = most
    for target, source, size in pieces.tolist():
        for done in range(0, size, step := min(most, _MOST_PIECE_BYTES)):
            if (part := min(step, size - done)) > room:
                yield np.array(group, np.int64)
                group, room = [], most
            group.append((target + done, source + done, part))
            room -= part
    if group:
        yield np.array(group, np.int64)
