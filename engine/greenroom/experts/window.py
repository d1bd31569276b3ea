"""What the tier tells one decode window, and what the window reports back. Experts are numbered within a layer."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from greenroom.models.blocks import Model
from greenroom.settings import WINDOW_ROWS


class Ran(IntEnum):
    """Where a (row, choice) pair's expert came from."""

    HOME = 0  # the CPU pool computed it there
    TABLE = 1  # a slot that the table named, perhaps since this window's own look-ahead
    FETCH = 2  # a landing slot, which the window filled for it


class Span(IntEnum):
    """The columns of `Window.spans`: a layer's two stretches of `Window.offers`."""

    LANDING_START = 0  # layers whose experts have one size share their landing slots
    LANDING_COUNT = 1
    AHEAD_START = 2  # slots for this layer's experts, as the layer before foresees them
    AHEAD_COUNT = 3


class Term(IntEnum):
    """The elements of `Window.terms`."""

    SHARE = 0  # of a layer's distinct misses, to be fetched
    BALANCED = 1  # 1: fetch floor(share * (misses + 1)), which lets the link and the pool end together
    CARRY = 2  # if not balanced: fetch floor(share * misses + carry), and carry the fraction to the next layer
    REUSE = 3  # 1: when the landing slots run out, go round them again


class Stamp(IntEnum):
    """The columns of `Window.timeline`, in nanoseconds of any one clock. Those of a copy not made may be stale."""

    ROUTED = 0
    FETCH_BEGAN = 1
    FETCH_ENDED = 2
    AHEAD_BEGAN = 3  # of the copies for this layer
    AHEAD_ENDED = 4


class Window:
    """In each layer, a window takes the distinct routed experts that its table lacks, in (row, choice) order. The
    first of them that have a source are fetched to landing slots, as many as the terms and the slots allow; the CPU
    computes the others. Then, if the next layer is offered slots, that layer's router is run on this layer's input.
    The distinct experts that it names, which the table lacks and which have a source, are copied to those slots in
    the same order and entered in its table. Those copies must land before that layer's experts run.

    Nothing that a window started may still be running when it ends, even by an error.
    """

    def __init__(self, model: Model, offers: int, array: Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]) -> None:
        layers, by_expert = len(model.layers), (len(model.layers), model.experts_per_layer)
        # From the tier. The first two are the ledger's own arrays; a card works on a copy of them.
        self.table = array(by_expert, np.int64)  # a slot's address, or 0
        self.sources = array(by_expert, np.int64)  # the address of a home that the window may copy, or 0
        self.offers = array((offers,), np.int64)  # the addresses of empty slots, leased to this window
        self.spans = array((layers, len(Span)), np.int32)
        self.terms = array((len(Term),), np.float32)
        self.looks_ahead = False  # whether any layer is offered slots for that
        self.is_timed = False  # whether `timeline` and `pool_ns` are wanted, as they are of any window with offers
        # From the window.
        self.rows = 0
        self.routing = array((layers, WINDOW_ROWS, model.experts_used), np.int32)
        self.ran = array(self.routing.shape, np.int32)  # a `Ran` for each pair
        self.filled = array((offers,), np.int32)  # preset to -1: `layer * experts + expert` last put in each offer
        self.fetches = array((layers,), np.int32)  # copies to landing slots
        self.timeline = array((layers, len(Stamp)), np.int64)
        self.pool_ns = 0  # what slots would have saved the misses that ran at home, or 0 if that is unknown
