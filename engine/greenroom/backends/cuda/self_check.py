"""The self-check's trials: a small model on one GPU, against the CPU. `runtime/self_check.py` runs them in a process
of their own.

`python -m greenroom.backends.cuda.self_check FOLDER INDEX TRIALS FAILED` takes two lists with commas, of the fields of
`SelfCheck`. It prints a JSON line for its start, and then for each trial up to the first that fails.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from greenroom.backends import open_backend
from greenroom.backends.base import Backend, Floats, ModelInput, SamplingMetadata, StepInput, finished
from greenroom.errors import UserError
from greenroom.hub.self_check_model import write_self_check_model
from greenroom.models import load_model
from greenroom.progress import silent
from greenroom.settings import NO_PREFILL, Settings
from greenroom.weights.gguf import GgufFile

if TYPE_CHECKING:
    from greenroom.backends.cuda.gpu import Gpu

TOLERANCE = 0.1
"""Of a token's logits, as the norm of their difference from the CPU's over the norm of those. Rounding gives
up to 0.025."""

_STEPS = 0, 8, 16, 19, *range(20, 33)  # where each begins or ends
_CHUNKS = 0, 27, 31  # the first is for the tensor cores. The second has too few rows for them
_ON_CPU = Settings(max_context=64, prefill=32)
# Experts come by every way: from the cache, by a fetch, by a prefetch on a second branch, and from the CPU.
_ON_GPU = replace(
    _ON_CPU, device="cuda", expert_cache=12, ram_mode="pinned", pcie_frac=0.5, foresight_slots=2, foresight_budget=2,
    adapt_swaps=0, cuda_graphs="off", cuda_pdl="off",
)  # fmt: skip
_BUSY = re.compile("out.of.memory|unavailable|paging file|no space left|can't start new thread", re.IGNORECASE)

OpenGpu = Callable[[Settings], "Gpu"]


class _WrongNumbers(Exception):
    pass


class Trials:
    """Each adds one thing to the plainest path, so that a failure says what to do without."""

    def __init__(self, folder: Path, open_gpu: OpenGpu, failed: Collection[str]) -> None:
        self._folder, self._open_gpu, self._failed = folder, open_gpu, failed

    def start(self) -> None:
        """Compiles every kernel, side by side."""
        from greenroom.backends.cuda.kernel_list import kernels_of

        self._model = load_model(GgufFile(write_self_check_model(self._folder / "self-check.gguf")))
        self._embeddings = self._model.read_rows(self._model.embedding, range(_STEPS[-1]), 1)
        with closing(open_backend(self._model, _ON_CPU)) as cpu:
            self._truth = self._logits(cpu, (), _STEPS)
        kernels = kernels_of(self._model, _ON_GPU, self._open_gpu(_ON_GPU))
        with closing(self._open_gpu(_ON_GPU)) as gpu, gpu.working():
            gpu.load(kernels, silent)

    def decode(self) -> None:
        _compare(self._plain, self._truth)

    def prefill(self) -> None:
        logits = self._on_gpu(_ON_GPU, _CHUNKS, (_CHUNKS[-1], _STEPS[-1]))
        _compare(logits, self._truth[[*(end - 1 for end in _CHUNKS[1:]), *range(_CHUNKS[-1], _STEPS[-1])]])

    def cuda_graphs(self) -> None:
        self._expect_plain_bits(cuda_graphs="on")

    def cuda_pdl(self) -> None:
        self._expect_plain_bits(cuda_graphs="off" if "cuda_graphs" in self._failed else "on", cuda_pdl="on")

    @cached_property
    def _plain(self) -> Floats:
        return self._on_gpu(replace(_ON_GPU, short_read=NO_PREFILL), (), _STEPS)

    def _expect_plain_bits(self, **changes: Any) -> None:
        plain, logits = self._plain, self._on_gpu(replace(_ON_GPU, short_read=NO_PREFILL, **changes), (), _STEPS)
        if logits.tobytes() != plain.tobytes():
            raise _WrongNumbers("the results changed")

    def _on_gpu(self, settings: Settings, chunks: Sequence[int], steps: Sequence[int]) -> Floats:
        from greenroom.backends.cuda.backend import CudaBackend

        backend = CudaBackend(self._model, settings, self._open_gpu(settings))
        logits = self._logits(backend, chunks, steps)
        backend.close()  # not after a failure: it could wait for a hung GPU, and the process is about to end
        return logits

    def _logits(self, backend: Backend[Any], chunks: Sequence[int], steps: Sequence[int]) -> Floats:
        """Those of each chunk's last token, and of all the steps' tokens."""
        sequence, rows = backend.new_sequence(), []
        for inputs in self._inputs(chunks):
            rows.append(finished(backend.prefill(sequence, inputs))()[None].copy())
            backend.end_prefill()
        for inputs in self._inputs(steps):
            (output,) = backend.decode([StepInput(sequence, inputs, SamplingMetadata([0.0] * inputs.rows))])
            rows.append(logits := output.logits().copy())
            if any(token not in (None, row.argmax()) for token, row in zip(output.sampled, logits, strict=True)):
                raise _WrongNumbers("it sampled the wrong token")
            backend.commit(sequence, inputs.rows)
        sequence.close()
        return np.concatenate(rows)

    def _inputs(self, edges: Sequence[int]) -> list[ModelInput]:
        return [ModelInput(start, self._embeddings[start:stop], None) for start, stop in pairwise(edges)]


def _compare(logits: Floats, truth: Floats) -> None:
    if not np.isfinite(logits).all():
        raise _WrongNumbers("its results were not finite")
    error = (np.linalg.norm(logits.astype(np.float64) - truth, axis=1) / np.linalg.norm(truth, axis=1)).max()
    if error > TOLERANCE:
        raise _WrongNumbers(f"its results were {min(error, 9.99):.0%} off the CPU's")


def reports(trials: Trials, names: Sequence[str]) -> Iterator[dict[str, str]]:
    """A UserError is for what a user can put right, such as full memory, and so says nothing about the card."""
    for name in "start", *names:
        try:
            getattr(trials, name)()
        except Exception as error:  # a broken driver or library raises anything from OSError to AssertionError
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0][:200].rstrip(".")
            is_busy = isinstance(error, UserError | MemoryError) or _BUSY.search(str(error))
            outcome = "wrong" if isinstance(error, _WrongNumbers) else "busy" if is_busy else "error"
            yield {"step": name, "outcome": outcome, "cause": cause}
            return
        yield {"step": name, "outcome": "passed"}


def open_gpu(index: int, settings: Settings) -> "Gpu":
    import torch

    from greenroom.backends.cuda.driver import CudaGpu

    torch.cuda.init()  # type: ignore[no-untyped-call]  # its error names the cause
    return CudaGpu(graphs=settings.cuda_graphs == "on", pdl=settings.cuda_pdl == "on", index=index)


def main(folder: str, index: str, names: str, failed: str) -> None:
    trials = Trials(Path(folder), partial(open_gpu, int(index)), failed.split(","))
    try:
        for report in reports(trials, names.split(",")):
            print("\n" + json.dumps(report), flush=True)
    finally:
        os._exit(0)  # Python's own exit would wait for threads that wait for the GPU


if __name__ == "__main__":
    main(*sys.argv[1:])
