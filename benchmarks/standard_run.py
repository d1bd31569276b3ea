#!/usr/bin/env python3
"""Time Greenroom's standard run on a stand-in. Prints a JSON line a run.

After each cache size's timed runs, one more run hashes every token's logits: the digests of all sizes must agree.
"""

import argparse
import hashlib
import json
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import cycle
from pathlib import Path

import torch

from benchmarks.engines import idle_hardware, load, standard_plan
from benchmarks.limit import MACHINES, beside, limit_tok_s
from benchmarks.timeline import profile_reply
from benchmarks.vram_meter import Vram
from greenroom.cli import bench_runs as bench
from greenroom.cli.terminal import counted_since, hit_rate
from greenroom.experts.layout import cache_bytes
from greenroom.generation.engine import Engine
from greenroom.generation.sampling import GREEDY
from greenroom.hardware.cpu_probe import mean_timing, measure_cpu
from greenroom.planner.forecast import reply_speeds
from greenroom.planner.placement import placement_of
from greenroom.planner.search import Plan
from greenroom.weights.gguf import GgufFile

WARM_UP, STRETCHES, PROFILED = bench.WARM_UP_START, bench.STARTS[:3], 23000
PROMPT, GENERATE = bench.PROMPT_TOKENS, bench.REPLY_TOKENS  # after the token that the prompt itself gives
HALF_WAY = PROMPT + GENERATE // 2
PREFILL_SECONDS = 1.5  # that the timed prefills take together, at least. A shared core's speed changes within that
COUNTERS = (
    "foresight_hits",
    "pcie_fetches",
    "cpu_experts",
    "swaps",
    "swap_wait_ms",
    "drafts_offered",
    "drafts_accepted",
)


def reply(engine: Engine, first: int):
    return engine.generate(range(first, first + PROMPT), GENERATE + 1, GREEDY)


def measure(engine: Engine, first: int) -> dict[str, object]:
    before = engine.counters
    ids = [token.id for token in reply(engine, first)]
    counters = counted_since(engine.counters, before)
    return {
        "prompt_tok_s": round(engine.timings.prompt_tok_s),
        "decode_tok_s": round(engine.timings.decode_tok_s, 1),
        "hit_rate": round(hit_rate(counters), 3),
        "counted_right": ids == list(range(first + PROMPT, first + PROMPT + GENERATE + 1)),
        **{name: round(asdict(counters)[name]) for name in COUNTERS},
    }


def further_prefills(engine: Engine, spent_s: float) -> Iterator[int]:
    """Their speeds, where the replies' own took only `spent_s`. They use no stretch that a later run does."""
    starts = cycle((bench.STARTS[3], WARM_UP))
    while spent_s < PREFILL_SECONDS:
        first = next(starts)
        list(engine.generate(range(first, first + PROMPT), 1, GREEDY))
        spent_s += PROMPT / engine.timings.prompt_tok_s
        yield round(engine.timings.prompt_tok_s)


def expected(engine: Engine, chosen: Plan, cpu: dict[str, float]) -> dict[str, float]:
    placed = placement_of(replace(idle_hardware(), **cpu), engine.model, chosen.settings)
    speeds = reply_speeds(placed, chosen.disk_bytes, PROMPT, GENERATE)
    return cpu | {f"expected_{name}": round(tok_s, 1) for name, tok_s in speeds.items()}


def digest(engine: Engine) -> str:
    hashed = hashlib.sha256()
    for token in reply(engine, STRETCHES[0]):
        hashed.update(token.logits)
    return hashed.hexdigest()[:16]


def idle_core_share() -> float:
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(2)
    return round((time.process_time() - before) / 2, 4)


class RamWatch(threading.Thread):
    """The peak of the process's anonymous pages, pinned or not. The fall in the system's available RAM also counts
    the driver's own pinned buffers."""

    def __enter__(self):
        self.peak, self.stop = 0, threading.Event()
        self.system_before = self.kib("/proc/meminfo", "MemAvailable")
        self.system_peak = 0
        self.start()
        return self

    def __exit__(self, *error):
        self.stop.set()
        self.join()

    def run(self):
        while not self.stop.wait(0.25):
            self.peak = max(self.peak, self.kib("/proc/self/status", "RssAnon"))
            self.system_peak = max(self.system_peak, self.system_before - self.kib("/proc/meminfo", "MemAvailable"))

    @staticmethod
    def kib(path: str, field: str) -> int:
        return int(Path(path).read_text().split(f"{field}:")[1].split()[0])

    def figures(self, engine: Engine) -> dict[str, float]:
        model = engine.model
        uncached = cache_bytes(model, model.expert_count) - cache_bytes(model, engine.settings.expert_cache)
        sizes = {"anonymous_gib": self.peak, "available_fell_gib": self.system_peak, "uncached_gib": uncached / 1024}
        return {name: round(kib / 2**20, 2) for name, kib in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("slots", nargs="+", help="cache sizes: a number, a share such as 25%%, or 'all'")
    parser.add_argument("--repeats", type=int, choices=(1, 2, 3), default=3, help="the timed replies")
    parser.add_argument("--profile", action="store_true", help="also print the time by kernel; it slows later runs")
    parser.add_argument("--ram-mode", help="instead of the planner's")
    parser.add_argument("--link-limit", type=float)
    parser.add_argument("--cpu-isa")
    parser.add_argument("--vram-limit", type=float, help="without it, a prompt's buffers come on top of the slots")
    args = parser.parse_args()
    overrides = {name: getattr(args, name) for name in ("ram_mode", "link_limit", "cpu_isa", "vram_limit")}
    for slots in args.slots:
        start, vram = time.perf_counter(), Vram()
        with RamWatch() as ram, load(GgufFile(args.model), slots, **overrides) as engine:
            load_s = round(time.perf_counter() - start, 1)
            card = MACHINES["h200" if "H200" in torch.cuda.get_device_name() else "h100"]
            chosen = standard_plan(engine.model, slots, **overrides)
            print(json.dumps({"what": "plan", "ram_mode": chosen.settings.ram_mode}), flush=True)
            measure(engine, WARM_UP)
            cpu, prefills_s = [measure_cpu(cores := idle_hardware().performance_cores)], 0.0
            for first in STRETCHES[: args.repeats]:
                run = measure(engine, first)
                limit = limit_tok_s(engine.model, engine.settings, card, run["hit_rate"], HALF_WAY)
                print(json.dumps({"slots": slots, **run, **beside(run["decode_tok_s"], limit)}), flush=True)
                cpu.append(measure_cpu(cores))
                prefills_s += PROMPT / engine.timings.prompt_tok_s
            for tok_s in further_prefills(engine, prefills_s):
                print(json.dumps({"what": "prefill", "prompt_tok_s": tok_s}), flush=True)
                cpu.append(measure_cpu(cores))
            print(json.dumps({"what": "expected", **expected(engine, chosen, mean_timing(cpu))}), flush=True)
            if args.profile:
                print(json.dumps({"what": "profile", **profile_reply(reply(engine, PROFILED))}), flush=True)
            whole = {"load_s": load_s, "logits": digest(engine), "idle_core_share": idle_core_share()}
            whole |= {"vram_gib": vram.held_gib(), "expert_cache": engine.settings.expert_cache}
            print(json.dumps({"slots": slots, **whole, **ram.figures(engine)}), flush=True)
        del engine  # its copy of the experts must go before the next is made


if __name__ == "__main__":
    main()
