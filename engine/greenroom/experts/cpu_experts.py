"""Computes experts on the CPU: for a caller, or for a GPU step that rings the doorbell."""

import ctypes
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from greenroom.errors import EngineFault
from greenroom.experts.layout import ExpertLayout
from greenroom.experts.misses import MissReader
from greenroom.models.blocks import FeedForward, Model
from greenroom.native.dequantize import dequantize_rows
from greenroom.native.library import library
from greenroom.native.pool import Pool
from greenroom.native.structures import Experts

_BUSY_NS_OFFSET = 248  # in gr_mailbox


def describe_experts(
    experts: FeedForward,
    host_copies: NDArray[np.int64],
    slots: NDArray[np.int64] | None = None,
    misses: MissReader | None = None,
    layer: int = 0,
) -> Experts:
    """`host_copies` is (experts, 3) and `slots` (experts,). Both are read at each use, so the caller keeps them.
    `misses` reads the experts that have neither, as those of this `layer`."""
    # Copies, so that a rare expert's biases are not paged out while its matrices are pinned.
    biases = [dequantize_rows(m.bias, np.arange(m.bias.rows)) if m.bias else None for m in experts.matrices]
    scales = experts.scales() if experts.is_scaled else None
    described = Experts(
        host_copies=_address_of(host_copies, (len(host_copies), 3)),
        slots=None if slots is None else _address_of(slots, (len(host_copies),)),
        slot_offsets=ExpertLayout.of(experts).offsets,
        file_start=experts.gate.address,
        file_end=byte_bounds(experts.gate.data)[1],
        biases=tuple(None if bias is None else bias.ctypes.data for bias in biases),
        scales=None if scales is None else scales.ctypes.data,
        types=tuple(matrix.type.id for matrix in experts.matrices),
        count=len(host_copies),
        hidden=experts.gate.columns,
        width=experts.width,
        gating=experts.gating,
        layer=layer,
        misses=misses.handle if misses else None,
    )
    described.owned = biases, scales, misses
    return described


def _address_of(table: NDArray[np.int64], shape: tuple[int, ...]) -> int:
    if table.dtype != np.int64 or table.shape != shape or not table.flags.c_contiguous:
        raise ValueError(f"Expected contiguous int64 addresses of shape {shape}")
    return table.ctypes.data


def run_experts(
    pool: Pool, experts: Experts, x: NDArray[np.float32], chosen: NDArray[np.int32], out: NDArray[np.float32]
) -> None:
    """`out[i]` is expert `chosen[i]` of `x[i]`. All three are contiguous."""
    arguments = ctypes.byref(experts), x.ctypes.data, len(chosen), chosen.ctypes.data, 1, out.ctypes.data
    with pool.turn:
        pool.check(library().gr_run_experts(pool.handle, *arguments), experts, x, chosen, out)


def mailbox_bytes(hidden: int, used: int) -> int:
    """The size of native/quant/mailbox.h's header and arrays."""
    return int(library().gr_mailbox_bytes(hidden, used))


class ExpertService:
    """Has the pool answer a GPU's requests, from `watch` until `rest`. The pool takes no other work meanwhile.

    `host_addresses` is int64 (layers, experts, 3), and may be changed in place: at rest, or for experts that no request
    will name. The mailbox starts zeroed, and must stay allocated until the service or its pool is closed.
    """

    def __init__(
        self,
        pool: Pool,
        model: Model,
        host_addresses: NDArray[np.int64],
        mailbox_address: int,
        misses: MissReader | None = None,
    ) -> None:
        described = [
            describe_experts(layer.moe.experts, host_addresses[number], None, misses, number)
            for number, layer in enumerate(model.layers)
        ]
        layers = (Experts * len(described))(*described)
        self._pool = pool
        self._library = library()
        self._busy_ns = ctypes.c_int64.from_address(mailbox_address + _BUSY_NS_OFFSET)
        self._handle = self._library.gr_service_open(
            pool.handle, layers, len(layers), model.experts_used, mailbox_address
        )
        if not self._handle:
            raise EngineFault("The CPU pool cannot serve the GPU: it is busy, or out of memory.")
        self._close = weakref.finalize(self, _close, self._handle, (layers, described, host_addresses, model))
        pool.before_closing(self._close)

    @property
    def busy_ns(self) -> int:
        """The mailbox's total of the time from picking a request up to answering it. Read it while at rest."""
        self._open_handle()
        return self._busy_ns.value

    def watch(self) -> None:
        """Returns at once. The workers poll the bell from now on."""
        self._pool.check(self._library.gr_service_watch(self._open_handle()))

    def rest(self) -> None:
        """Waits until every request has been answered."""
        self._pool.check(self._library.gr_service_rest(self._open_handle()), self)

    def close(self) -> None:
        self._close()

    def _open_handle(self) -> int:
        if not self._close.alive:
            raise EngineFault("The CPU pool has been closed.")
        return int(self._handle)


def _close(handle: int, in_use: object) -> None:
    library().gr_service_close(handle)
