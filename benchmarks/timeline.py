"""Where the GPU's time goes. Kernels overlap, so each is charged from the end of the one before it to its own end."""

import re
from collections import Counter

import torch

COPIES = "Mem", "pace_link"  # on streams of their own: a wait for them counts as idle


def time_by_kernel(run, count, shown=22):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(count):
            run()
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = sorted((e.time_range.end, e.time_range.start, e.name) for e in events if not e.name.startswith(COPIES))
    total, calls, last = Counter(), Counter(), kernels[0][1]
    for end, start, name in kernels:
        name = re.sub(r"^void |\(.*|Heads<.*|Part| ", "", name)[:72]
        if start > last + 8:
            total["(idle)"] += start - last
            calls["(idle)"] += 1
            last = start
        total[name] += end - last
        calls[name] += 1
        last = end
    print(f"{total.total() / count:9.0f} us. In all, calls, each:")
    for name, time in total.most_common(shown):
        print(f"{time / count:9.0f} {calls[name] / count:6.1f} {time / calls[name]:8.1f}  {name}")
