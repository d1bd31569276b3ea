"""Ends a graph by drawing its tokens on the card. Its logits cross the link only if someone asks for them."""

from collections.abc import Callable

import numpy as np
import torch

from greenroom.backends.base import Draws, Floats
from greenroom.backends.cuda.gpu import Gpu
from greenroom.backends.cuda.launch import template
from greenroom.backends.cuda.links import Mirror
from greenroom.backends.cuda.ops import Activation
from greenroom.backends.cuda.transfer import to_host, twin_of
from greenroom.backends.cuda.window import WindowOps
from greenroom.settings import WINDOW_ROWS

_SURVEY_THREADS, _DRAW_THREADS = 256, 1024
_GREEDY = Draws(())


class Drawing:
    def __init__(self, vocab: int, gpu: Gpu) -> None:
        self._gpu, self._vocab = gpu, vocab
        self._rule = gpu.shared((len(_rule(_GREEDY)) + WINDOW_ROWS,), np.float32)
        self.inbound: Mirror = self._rule, twin_of(gpu, self._rule)
        self._drawn = gpu.shared((WINDOW_ROWS, 2), np.int32)  # its Drawn
        self._logits = gpu.shared((WINDOW_ROWS, vocab), np.float32)
        self._on_card: torch.Tensor | None = None

    def record(self, ops: WindowOps, logits: Activation) -> None:
        """Every graph leaves its logits in the same buffer."""
        self._on_card, surveys = logits.values, ops.buffer("surveys", 2 * _DRAW_THREADS)
        grid = (32 * _DRAW_THREADS // _SURVEY_THREADS, ops.rows)
        ops.run("sampling", template("survey_logits", self._vocab), grid, _SURVEY_THREADS, logits.values, surveys)
        arguments = (logits.values, surveys, self.inbound[1], self._drawn.ctypes.data)
        ops.run("sampling", template("draw_tokens", self._vocab), (ops.rows,), _DRAW_THREADS, *arguments)

    def prepare(self, draws: Draws | None) -> None:
        rule = _rule(draws if draws and draws.temperature else _GREEDY)
        self._rule[: len(rule)] = rule

    def tokens(self, rows: int) -> list[int | None]:
        return [None if token < 0 else token for token in self._drawn[:rows, 0].tolist()]

    def best_probability(self) -> float:
        """Of the first row."""
        return float(self._drawn.view(np.float32)[0, 1])

    def logits(self, rows: int) -> Callable[[], Floats]:
        """Fetches them at its first call."""
        fetched: list[Floats] = []

        def fetch() -> Floats:
            if not fetched:
                assert self._on_card is not None
                with self._gpu.working():
                    self._gpu.launch(to_host((self._logits[:rows], self._on_card)))
                    self._gpu.synchronize()
                fetched.append(self._logits[:rows])
            return fetched[0]

        return fetch


def _rule(draws: Draws) -> tuple[float, ...]:
    """As sampling.cuh's Draws."""
    return draws.temperature, draws.top_k, draws.top_p, draws.min_p, *draws.uniforms
