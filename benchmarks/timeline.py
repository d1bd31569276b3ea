"""Where the GPU's time goes. Kernels overlap, so each is charged from the end of the one before it to its own end."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

import torch

COPIES = "Mem", "pace_link"  # on streams of their own: a wait for them counts as idle
IDLE, LEAST_IDLE_US = "(idle)", 8


def charged(kernels: Iterable[tuple[str, float, float]]) -> Counter[str]:
    """By name, without template arguments. Each kernel is its name, its start and its end."""
    ordered = sorted((end, start, name) for name, start, end in kernels if not name.startswith(COPIES))
    total, last = Counter(), min(start for _, start, _ in ordered)
    for end, start, name in ordered:
        if start > last + LEAST_IDLE_US:
            total[IDLE] += start - last
            last = start
        total[re.sub(r"^void |[<(].*", "", name)[:40]] += end - last
        last = end
    return total


def us_by_kernel(run: Callable[[], object], count: int) -> dict[str, float]:
    """The mean of `count` runs, the longest first. The process stays slower afterwards."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(count):
            run()
        torch.cuda.synchronize()
    events = [e for e in trace.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA]
    first = min(event.start_ns() for event in events)
    total = charged((e.name(), (e.start_ns() - first) / 1e3, (e.end_ns() - first) / 1e3) for e in events)
    return {name: round(us / count, 1) for name, us in total.most_common()}


def profile_reply(tokens) -> dict[str, dict[str, float]]:
    """Of the prompt, and of a token of a reply that has at least 80. The first ones still change the cache much."""
    prefill = us_by_kernel(tokens.__next__, 1)
    for _ in range(40):
        next(tokens)
    decode = us_by_kernel(tokens.__next__, 36)
    tokens.close()
    return {"prefill": prefill, "decode": decode}
