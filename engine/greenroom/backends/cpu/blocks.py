"""A model's blocks as the native library takes them, each with its part of the sequence's state."""

import ctypes
from decimal import Context, Decimal, localcontext
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from greenroom.backends.cpu.memory import reserve
from greenroom.experts.cpu_experts import describe_experts
from greenroom.experts.layout import addresses_in_file
from greenroom.kvcache.device_state import PAGE_TOKENS, Region
from greenroom.models.blocks import GROUP, KV_TILE, Attention, DeltaNet, FeedForward, Indexer, Model, Rope
from greenroom.native import dequantize_rows, structures
from greenroom.settings import MAX_STEP_ROWS, RING_ROWS, Settings
from greenroom.weights.types import Tensor

_REJECTABLE = MAX_STEP_ROWS - 1  # a window's first row always stands


class NativeBlocks:
    """Owns all that its structures point to. Nothing needs resetting: a step at position 0 starts each state afresh."""

    def __init__(
        self, model: Model, settings: Settings, host_copies: NDArray[np.int64], slots: NDArray[np.int64]
    ) -> None:
        self._epsilon, self._max_context, self._prefill = model.epsilon, settings.max_context, settings.prefill
        self._int8 = settings.kv == "int8"
        self.regions: list[Region] = []  # all of the sequence's state
        self._arrays: list[NDArray[Any]] = [host_copies, slots]
        self._floats: dict[Tensor, int] = {}
        self._ropes: dict[Rope, structures.Rope] = {}
        self._structures: dict[object, ctypes.Structure] = {}
        for number, layer in enumerate(model.layers):
            self._structures[layer.moe.experts] = describe_experts(
                layer.moe.experts, host_copies[number], slots[number]
            )
            if layer.moe.shared:
                self._add_uncached(layer.moe.shared.expert)
            if layer.ngram:
                self._add_convolution(layer.ngram.conv, layer.ngram.dilation)
            if isinstance(layer.mixer, DeltaNet):
                self._add_delta_net(layer.mixer)
            else:
                self._add_attention(layer.mixer)
        if draft := model.mtp:
            self._add_attention(draft.attention)
            self._add_uncached(draft.layer.moe.experts)
            if draft.layer.moe.shared:
                self._add_uncached(draft.layer.moe.shared.expert)
            self.kept_states = self._state((RING_ROWS, model.streams * model.hidden))  # a ring by position
        # The first and the last position that a running state can go on from. It is saved as part of that state.
        self.starts = self._state((2,), np.int64) if any(not region.page_bytes for region in self.regions) else None

    def __getitem__(self, block: Attention | Indexer | DeltaNet | FeedForward | Tensor) -> ctypes.Structure:
        """A convolution goes by its taps."""
        return self._structures[block]

    def floats(self, vector: Tensor) -> int:
        """The address of a float32 copy."""
        if vector not in self._floats:
            self._floats[vector] = self._keep(_as_floats(vector))
        return self._floats[vector]

    def _keep(self, array: NDArray[Any]) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def _state(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, row_tokens: int = 0) -> NDArray[Any]:
        """With `row_tokens`, each row stands for that many positions. It is paged if no row lies in two pages."""
        array = reserve(shape, dtype)
        page_rows = PAGE_TOKENS // row_tokens if row_tokens and PAGE_TOKENS % row_tokens == 0 else 0
        self.regions.append(Region(self._keep(array), array.nbytes, page_rows * array[0].nbytes))
        return array

    def _add_uncached(self, expert: FeedForward) -> None:
        home = addresses_in_file(expert)
        self._keep(home)
        self._structures[expert] = describe_experts(expert, home)

    def _add_convolution(self, taps: Tensor, dilation: int) -> None:
        ring = (taps.columns - 1) * dilation + _REJECTABLE
        self._structures[taps] = structures.Convolution(
            taps=self._keep(_as_floats(taps).T.copy()),
            history=self._state((ring, taps.rows)).ctypes.data,
            channels=taps.rows,
            tap_count=taps.columns,
            dilation=dilation,
            ring=ring,
        )

    def _add_delta_net(self, block: DeltaNet) -> None:
        self._add_convolution(block.conv, dilation=1)
        self._structures[block] = structures.DeltaNet(
            decay_rate=self.floats(block.decay_rate),
            time_bias=self.floats(block.time_bias),
            norm=self.floats(block.norm),
            memory=self._state((block.value_heads, block.head_size, block.head_size)).ctypes.data,
            journal=self._state((_REJECTABLE, block.value_heads, 2 * block.head_size + 2)).ctypes.data,
            key_heads=block.key_heads,
            value_heads=block.value_heads,
            head_size=block.head_size,
            silu_gate=block.silu_gate,
            epsilon=self._epsilon,
        )

    def _add_attention(self, block: Attention) -> None:
        tokens = block.cached_tokens(self._max_context, self._prefill)
        head_bytes = block.head_size // GROUP * (GROUP + 2) if self._int8 else 2 * block.head_size
        shape = (-(-tokens // KV_TILE), block.kv_heads, head_bytes * KV_TILE)
        keys, values = (self._state(shape, np.uint8, 0 if block.window else KV_TILE) for _ in range(2))
        self._structures[block] = structures.Attention(
            rope=self._rope(block.rope),
            query_norm=block.query_norm and self.floats(block.query_norm),
            key_norm=block.key_norm and self.floats(block.key_norm),
            sinks=block.sinks and self.floats(block.sinks),
            keys=keys.ctypes.data,
            values=values.ctypes.data,
            heads=block.heads,
            kv_heads=block.kv_heads,
            head_size=block.head_size,
            gated=block.gated,
            block_tokens=block.indexer.block_tokens if block.indexer else 0,
            kept_blocks=block.indexer.kept_blocks if block.indexer else 0,
            window=block.window,
            ring=tokens,
            int8=self._int8,
            scale=block.scale,
            epsilon=self._epsilon,
        )
        if block.indexer:
            self._add_indexer(block.indexer, block.rope)

    def _add_indexer(self, block: Indexer, rope: Rope) -> None:
        blocks, ring = -(-self._max_context // block.block_tokens), block.block_tokens + RING_ROWS
        self._structures[block] = structures.Indexer(
            rope=self._rope(rope),
            query_norm=self.floats(block.query_norm),
            key_norm=self.floats(block.key_norm),
            keys=self._state((blocks, block.head_size), row_tokens=block.block_tokens).ctypes.data,
            recent=self._state((ring, block.head_size)).ctypes.data,
            heads=block.heads,
            head_size=block.head_size,
            block_tokens=block.block_tokens,
            kept_blocks=block.kept_blocks,
            ring=ring,
            epsilon=self._epsilon,
        )

    def _rope(self, rope: Rope) -> structures.Rope:
        if rope not in self._ropes:
            pairs = rope.dims // 2
            with localcontext(Context(prec=28)):  # unlike the C library's pow, the same on every platform
                frequencies = [float(Decimal(rope.base) ** (Decimal(-pair) / pairs)) for pair in range(pairs)]
            self._ropes[rope] = structures.Rope(self._keep(np.array(frequencies) * rope.paces), pairs, rope.adjacent)
        return self._ropes[rope]


def _as_floats(tensor: Tensor) -> NDArray[np.float32]:
    return dequantize_rows(tensor, np.arange(prod(tensor.shape[:-1])))
