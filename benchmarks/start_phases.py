"""`greenroom`, with the stacks of its threads sampled up to the first token. `first_token` runs it, for its timeline.

Sampling imports nothing of the engine, and so leaves the order of the start as it is.
"""

import os
import sys
import threading
import time
from collections import Counter, defaultdict

INTERVAL_S = 0.005
BAR = 50

PHASES = {
    "GgufFile.__init__": "header",
    "load_model": "model",
    "Tokenizer.__init__": "tokenizer",
    "Tokenizer._bpe": "tokenizer",
    "ChatFormat.__init__": "chat template",
    "probe": "probe",
    "plan": "plan",
    "_create_contexts": "CUDA context",
    "CudaGpu.__init__": "opening the GPU",
    "CudaGpu.load": "kernels",
    "cached_kernel": "kernels",
    "Weights.__init__": "dense weights",
    "Weights.await_copies": "dense weights",
    "CudaGpu.copy_ahead.<locals>.queue": "copies to VRAM",
    "HostCopies.await_loading": "host copies: waiting",
    "HostLoader._start_filling.<locals>.fill": "host copies: filling",
    "CudaGpu.pin": "pinning",
    "ExpertTier._fill_first": "first fill",
    "Decoder._record": "graphs: recording",
    "CudaGpu.capture": "graphs: capture",
    "CudaBackend._warm_up": "warm-up",
    "Engine.__init__": "other loading",
    "Scheduler.step": "prefill",
}
"""By the innermost of these functions in a stack."""


def _frames(frame):
    while frame:
        yield frame
        frame = frame.f_back


def _phase(stack):
    imported = [frame.f_globals["__name__"] for frame in stack if frame.f_code.co_name == "<module>"]
    if "torch" in imported:
        return "import torch"
    for frame in stack:
        if frame.f_code.co_name == "_find_and_load":
            return "other imports"
        if phase := PHASES.get(frame.f_code.co_qualname):
            return phase
    return None


def _line(stack):
    own = next((frame for frame in stack if frame.f_globals.get("__name__", "").startswith("greenroom")), stack[0])
    return f"{own.f_globals.get('__name__', '').removeprefix('greenroom.')}:{own.f_lineno} {own.f_code.co_name}"


def _sample(started_at, slowest_lines):
    last, main = time.time() - started_at, threading.main_thread().ident
    spans, on_main, lines = defaultdict(list, Python=[(0, last)]), Counter(Python=last), Counter()
    while True:
        time.sleep(INTERVAL_S)
        stacks = {thread: list(_frames(frame)) for thread, frame in sys._current_frames().items()}
        if any(frame.f_code.co_qualname in ("speed_line", "Engine.close") for frame in stacks[main]):
            break
        now, own = time.time() - started_at, _phase(stacks[main]) or "other"
        for phase in {own, *filter(None, map(_phase, stacks.values()))}:
            spans[phase].append((last, now))
        on_main[own] += now - last
        lines[f"{own}: {_line(stacks[main])}"] += now - last
        last = now
    _print_timeline(spans, on_main, last)
    for line, seconds in lines.most_common(slowest_lines):
        print(f"{seconds:5.2f} {line}", file=sys.stderr)


def _print_timeline(spans, on_main, end):
    print(f"{'Seconds':22} from    to   any thread, main", file=sys.stderr)
    for phase, times in spans.items():
        cells = {cell for start, stop in times for cell in range(int(start / end * BAR), int(stop / end * BAR) + 1)}
        bar = "".join("#" if cell in cells else "." for cell in range(BAR))
        busy = sum(stop - start for start, stop in times)
        print(
            f"{phase:22}{times[0][0]:5.2f} {times[-1][1]:5.2f} {busy:5.2f} {on_main[phase]:5.2f} {bar}", file=sys.stderr
        )


def main():
    given = float(os.environ["STARTED_AT"]), int(os.environ["SLOWEST_LINES"])
    (sampler := threading.Thread(target=_sample, args=given, daemon=True)).start()
    from greenroom.cli import main as greenroom

    try:
        greenroom()
    finally:
        sampler.join(1)


if __name__ == "__main__":
    main()
