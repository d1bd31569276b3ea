"""Samples tokens on the GPU. The logits cross PCIe only if someone asks for them."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch

from greenroom.backends.base import Floats, Penalties, SamplingMetadata
from greenroom.backends.cuda.dispatch import Mirror
from greenroom.backends.cuda.gpu import QUAD, Gpu
from greenroom.backends.cuda.launch import Argument, Kernel, Launch, ceil_div, template
from greenroom.backends.cuda.ops import Activation
from greenroom.backends.cuda.transfer import copy_now, to_host, twin_of
from greenroom.settings import MAX_STEP_ROWS

_SURVEY_THREADS, _SAMPLE_THREADS, _SEGMENTS = 256, 1024, 32
_SMALL_TOP_K = 128  # beyond it, the radix select
_GREEDY = SamplingMetadata(())


class GpuSampler:
    """A step's kernels depend on its sampling parameters and may wait for a grammar, so they are in no CUDA graph."""

    def __init__(self, vocab: int, gpu: Gpu) -> None:
        self._gpu, self._vocab = gpu, vocab
        self.inbound = _mirror(gpu, (len(_parameters(_GREEDY)),), np.float32)
        """The sampling parameters. They must reach the GPU between `prepare` and `sample`."""
        self._counts = _mirror(gpu, (vocab,), np.int32)  # as in sampling.cuh's Logits
        self._masks = _mirror(gpu, (MAX_STEP_ROWS, ceil_div(vocab, 32)), np.int32)
        self._sampled = gpu.shared((MAX_STEP_ROWS, 2), np.int32)  # its Sampled
        self._logits = gpu.shared((MAX_STEP_ROWS * vocab,), np.float32)
        self._surveys, self._bins, self._entries = (
            torch.zeros(MAX_STEP_ROWS, words, dtype=torch.int32, device=gpu.device)
            for words in (2 * _SAMPLE_THREADS, 4 * _SEGMENTS * _SAMPLE_THREADS, vocab)
        )
        self._on_gpu: dict[int, torch.Tensor] = {}  # the logits, by their width
        self._launches: dict[tuple[int, bool, bool, bool], list[Launch]] = {}
        self._penalties: Penalties | None = None
        self._counted = 0  # tokens of their reply
        self._rows = 0  # that the last `sample` has served

    def record(self, rows: int, logits: Activation) -> None:
        """Every step leaves its logits in the same buffer."""
        for binned, penalised, masked in product((False, True), repeat=3):
            changes = (self._counts[1] if penalised else None, self._masks[1] if masked else None)
            self._launches[rows, binned, penalised, masked] = self._record(logits, rows, binned, changes)

    def kernels(self) -> set[Kernel]:
        return {launch.kernel for launches in self._launches.values() for launch in launches}

    def record_draft(self, logits: Activation) -> list[Launch]:
        """The end of a draft's graph."""
        return self._record(logits, 1, False, (None, None))

    def prepare(self, sampling: SamplingMetadata | None) -> None:
        self.inbound[0][:] = _parameters(sampling or _GREEDY)
        self._rows = 0

    def sample(self, rows: int, sampling: SamplingMetadata) -> None:
        """Launches the kernels, behind those of the head."""
        pieces = self._count(sampling.penalties) if sampling.penalties else []
        self._rows = rows
        if sampling.fill_masks:
            masks = self._masks[0][:rows]
            self._rows = sampling.fill_masks(masks)
            pieces.append(_piece(self._masks, 0, masks[: self._rows].nbytes))
        copy_now(self._gpu, pieces)
        if self._rows:
            binned = sampling.temperature > 0 and not 1 <= sampling.top_k <= _SMALL_TOP_K
            for launch in self._launches[self._rows, binned, bool(sampling.penalties), bool(sampling.fill_masks)]:
                self._gpu.launch(launch)

    def tokens(self, rows: int) -> list[int | None]:
        sampled = [None if token < 0 else token for token in self._sampled[: self._rows, 0].tolist()]
        return sampled + [None] * (rows - self._rows)

    def draft_token(self) -> tuple[int, float]:
        """A draft's token and its probability."""
        return max(self._sampled.item(0, 0), 0), self._sampled.view(np.float32).item(0, 1)

    def logits(self, rows: int, vocab: int | None = None) -> Callable[[], Floats]:
        """Fetches them at its first call. `vocab` is that of a shortened head."""
        fetched: list[Floats] = []
        width = vocab or self._vocab

        def fetch() -> Floats:
            if not fetched:
                logits = self._logits[: rows * width].reshape(rows, width)
                with self._gpu.working():
                    self._gpu.launch(to_host((logits, self._on_gpu[width])))
                    self._gpu.synchronize()
                fetched.append(logits)
            return fetched[0]

        return fetch

    def _record(self, head: Activation, rows: int, binned: bool, changes: tuple[Argument, Argument]) -> list[Launch]:
        raw = head.values
        assert raw is not None
        vocab, parameters, surveys, sampled = raw.shape[1], self.inbound[1], self._surveys, self._sampled.ctypes.data
        logits, segments = (raw, *changes, parameters), (self._bins, self._entries)
        self._on_gpu[vocab] = raw

        def launch(name: str, grid: tuple[int, ...], threads: int, *arguments: Argument) -> Launch:
            return Launch(Kernel("sampling", template(name, vocab)), grid, threads, *arguments)

        grid = (32 * _SAMPLE_THREADS // _SURVEY_THREADS, rows)
        survey = launch("survey_logits", grid, _SURVEY_THREADS, logits, surveys)
        if not binned:
            return [survey, launch("sample_top_k", (rows,), _SAMPLE_THREADS, logits, surveys, sampled)]
        grid = (ceil_div(vocab, ceil_div(vocab, _SEGMENTS * _SAMPLE_THREADS) * _SAMPLE_THREADS), rows)
        binning = launch("bin_logits", grid, _SAMPLE_THREADS, logits, surveys, segments)
        return [
            survey,
            binning,
            launch("sample_from_bins", (rows,), _SAMPLE_THREADS, parameters, surveys, segments, sampled),
        ]

    def _count(self, penalties: Penalties) -> list[tuple[int, int, int]]:
        """Brings the host's counts up to date. Returns the copies that do the same for the GPU's."""
        counts, is_new = self._counts[0], penalties is not self._penalties
        if is_new:
            self._penalties, self._counted = penalties, 0
            counts[:] = 0
            counts[penalties.prompt] = 1
        gained, self._counted = penalties.reply[self._counted :], len(penalties.reply)
        for token in gained:
            counts[token] = max(counts.item(token), 1) + 1
        if is_new:
            return [_piece(self._counts, 0, counts.nbytes)]
        return [_piece(self._counts, start, QUAD) for start in {4 * token // QUAD * QUAD for token in gained}]


def _mirror(gpu: Gpu, shape: tuple[int, ...], dtype: type[np.generic]) -> Mirror:
    array = gpu.shared(shape, dtype)
    return array, twin_of(gpu, array)


def _piece(mirror: Mirror, start: int, size: int) -> tuple[int, int, int]:
    """A copy of these bytes to the GPU."""
    return mirror[1].data_ptr() + start, mirror[0].ctypes.data + start, size


def _parameters(sampling: SamplingMetadata) -> list[float]:
    """As sampling.cuh's Sampling."""
    given = sampling.penalties
    filters = (sampling.top_k, sampling.top_p, sampling.min_p) if sampling.temperature else (1, 1, 0)
    penalties = (given.repetition, given.presence, given.frequency) if given else (1, 0, 0)
    uniforms = (*sampling.uniforms, *[0] * (MAX_STEP_ROWS - len(sampling.uniforms)))
    drafts = (*sampling.drafts, *[-1] * (MAX_STEP_ROWS - 1 - len(sampling.drafts)))
    return [sampling.temperature, *filters, *penalties, *uniforms, *drafts]
