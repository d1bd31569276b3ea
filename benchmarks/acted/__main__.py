"""Time Greenroom, with the planner's own plan, on a data-centre GPU that acts like each of several gaming PCs.

    python -m benchmarks.acted standin.gguf --draft draft.gguf

Prints a JSON line for each figure. Each PC runs in a process of its own.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks import parallel_requests
from benchmarks.home import fresh_home
from benchmarks.limit import Bandwidths, beside, limit_tok_s
from benchmarks.standin.walk import prompt_from, stretch
from benchmarks.timeline import profile_reply
from greenroom.cli.terminal import counted_since, hit_rate
from greenroom.generation.sampling import GREEDY, Sampling
from greenroom.hardware.cpu_probe import mean_timing, measure_cpu
from greenroom.models import load_model
from greenroom.planner.forecast import reply_speeds
from greenroom.planner.placement import placement_of
from greenroom.planner.search import plan
from greenroom.weights.gguf import GgufFile

from .backend import ActedEngine
from .gpu import Partition
from .pcs import GIB, NVME, PCS

WARM_UP, STARTS = 28000, (1000, 9000, 14000, 19000, 23000)
SHORT_PROMPT, REPLY = 512, 256
USUAL = Sampling(temperature=0.7, top_k=20, top_p=0.95, seed=1)
SAMPLINGS = {"usual": USUAL, "presence": replace(USUAL, presence_penalty=1.5), "no top-k": replace(USUAL, top_k=0)}


def reply(engine, first, prompt, tokens, sampling=GREEDY):
    at_start = engine.counters
    given = prompt_from(first, prompt)
    generated = engine.generate(given, tokens + 1, sampling)
    ids = [next(generated).id]
    before = engine.counters
    ids += [token.id for token in generated]
    counters = counted_since(engine.counters, before)
    steps = max(tokens - counters.drafts_accepted, 1)
    pc, hits, rows = engine.pc, hit_rate(counters), 1 + counters.drafts_offered / steps
    step = Bandwidths(pc.vram_gb_s, pc.ram_gb_s), hits, prompt + tokens // 2, rows, tokens / steps
    return {
        "prompt_tok_s": round(engine.timings.prompt_tok_s),
        "decode_tok_s": round(engine.timings.decode_tok_s, 1),
        **beside(engine.timings.decode_tok_s, limit_tok_s(engine.model, engine.settings, *step)),
        "hits": round(hits, 3),
        "tokens_a_step": round(tokens / steps, 2),
        "rows_a_step": round(rows, 2),
        **{
            name: round(asdict(counters)[name] / steps, 1)
            for name in (
                "cpu_experts",
                "pcie_fetches",
                "foresight_copies",
                "swaps",
                "swap_wait_ms",
                "disk_reads",
                "disk_wait_ms",
            )
        },
        # The share of the time in which the disk was reading. At 1 only fewer reads could be faster.
        "prompt_disk_busy": disk_busy(before.disk_bytes - at_start.disk_bytes, prompt / engine.timings.prompt_tok_s),
        "decode_disk_busy": disk_busy(counters.disk_bytes, tokens / engine.timings.decode_tok_s),
        "counted_right": ids == stretch(given[-1] + 1, tokens + 1),
    }


def disk_busy(nbytes, seconds):
    return round(nbytes / (NVME.read_gb_s * 1e9) / seconds, 2)


def expected(engine, disk_bytes, cpu, prompt, tokens):
    """The planner's speeds for a `reply`. The `cpu` is not acted, but the host's own."""
    placed = placement_of(replace(engine.pc.as_acted(), **cpu), engine.model, engine.settings)
    speeds = reply_speeds(placed, disk_bytes, prompt, tokens)
    return cpu | {
        "expected_decode_tok_s": round(speeds["decode_tok_s"], 1),
        "expected_prompt_tok_s": round(speeds["prompt_tok_s"]),
    }


def digest(engine):
    hashed = hashlib.sha256()
    for token in engine.generate(range(3000, 3200), 24, GREEDY):
        hashed.update(token.logits)
    return hashed.hexdigest()[:16]


def time_plan(partition, file, changes, args):
    def say(what, **figures):
        print(json.dumps({"pc": args.pcs[0], "with": changes, "what": what, **figures}), flush=True)

    pc, began = partition.pc, time.perf_counter()
    device = ",".join(f"cuda:{card}" for card in range(pc.cards)) if pc.cards > 1 else "cuda"
    overrides = {"device": device, "cpu_isa": pc.isa, "link_limit": pc.link_gb_s, "disk_limit": NVME.read_gb_s}
    overrides |= {name: json.loads(value) for name, value in re.findall(r'(\w+)=("[^"]*"|[^,]+)', changes)}
    model = load_model(file, GgufFile(args.draft) if args.draft else None)
    chosen = plan(pc.described(), model, overrides)
    if not chosen.fits:
        return say("plan", problem=chosen.problem)
    if chosen.settings.ram_mode == "mmap" and chosen.settings.expert_cache < model.expert_count:
        return say("plan", problem="The host's page cache would stand in for RAM that the PC does not have.")
    settings = replace(chosen.settings, prompt_cache=0)  # which keeps its RAM in the plan, but must not serve a prompt
    with ActedEngine(file, settings, partition) as engine:
        shown = (
            "tensor_split",
            "per_gpu",
            "expert_cache",
            "ram_mode",
            "ram_cache",
            "lock_limit",
            "max_context",
            "prefill",
            "prefill_span",
            "foresight_slots",
            "adapt_swaps",
        )
        say("plan", draft=bool(settings.draft), **{name: getattr(settings, name) for name in shown})
        load_s = round(time.perf_counter() - began, 1)
        reply(engine, WARM_UP, SHORT_PROMPT, 160)
        runs, cpu = [], [measure_cpu(pc.workers)]
        for first in STARTS[: args.replies]:
            runs.append(reply(engine, first, SHORT_PROMPT, REPLY))
            cpu.append(measure_cpu(pc.workers))
        if runs:
            figures = {name: round(median(run[name] for run in runs), 3) for name in runs[0]}
            figures |= {"counted_right": all(run["counted_right"] for run in runs)}
            figures |= expected(engine, chosen.disk_bytes, mean_timing(cpu), SHORT_PROMPT, REPLY)
            say("decode", **figures, each=[run["decode_tok_s"] for run in runs])
        vram = {"held_gib": partition.vram.held_gib(), "planned_gib": round(chosen.vram_bytes / GIB, 2)}
        for stage in engine.backend.stages:
            tier = stage.tier.describe()
            governor = {name: round(value, 2) for name, value in tier["governor"].items()}
            say("state", load_s=load_s, slots=stage.tier.slots, **vram, **governor, **tier["ram_cache"] or {})
        for prompt in pc.prompts if args.prompts is None else args.prompts:
            prompt, rates = min(prompt, settings.max_context - 64), {}
            for name in ("slowed", "unslowed")[: 1 + args.unslowed]:
                for card in engine.cards:
                    card.pace.slows_prefill = name == "slowed"
                run = reply(engine, 1100, prompt, args.after_prompts)
                shown = "prompt_tok_s", "prompt_disk_busy", "decode_tok_s", "limit_tok_s", "of_limit", "counted_right"
                rates[name] = {key: run[key] for key in shown}
            cpu.append(measure_cpu(pc.workers))
            rates |= expected(engine, chosen.disk_bytes, mean_timing(cpu), prompt, args.after_prompts)
            say("prompt", tokens=prompt, **rates)
        for card in engine.cards:
            card.pace.slows_prefill = True
        if args.parallel:
            say("four replies", **parallel_requests.together(engine), one_by_one=parallel_requests.one_by_one(engine))
            for long in 0, min(30000, settings.max_context - 64):
                say("short requests", during=long, **parallel_requests.first_tokens_during(engine, long, (48, 300)))
        if args.sampling:
            say(
                "sampling",
                **{n: reply(engine, 19000, 64, REPLY, rule)["decode_tok_s"] for n, rule in SAMPLINGS.items()},
            )
        if args.digest:
            say("logits", digest=digest(engine))
        for prompt in args.profile:
            say("profile", tokens=prompt, **profile_reply(engine.generate(prompt_from(23000, prompt), REPLY, GREEDY)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", type=Path, help="the MTP layer that is at hand. The planner decides on its use")
    parser.add_argument("--pcs", nargs="+", choices=PCS, default=list(PCS))
    parser.add_argument("--with", dest="changes", nargs="+", default=[""], metavar="NAME=JSON,...", help="a run each")
    parser.add_argument("--replies", type=int, choices=range(len(STARTS) + 1), default=3)
    parser.add_argument("--prompts", type=int, nargs="*", help="their lengths, instead of the PC's own")
    parser.add_argument("--after-prompts", type=int, default=48, metavar="TOKENS", help="the length of their replies")
    parser.add_argument("--unslowed", action="store_true", help="also time prompts at the host's own arithmetic speed")
    parser.add_argument("--parallel", action="store_true", help="also time several requests at once")
    parser.add_argument("--sampling", action="store_true", help="also time a presence penalty, and no top-k")
    parser.add_argument("--digest", action="store_true", help="also hash a reply's logits")
    parser.add_argument("--profile", type=int, nargs="+", default=[], metavar="PROMPT", help="the time by kernel")
    args = parser.parse_args()
    if len(args.pcs) > 1:
        runs = [subprocess.run([sys.executable, "-m", __package__, *sys.argv[1:], "--pcs", pc]) for pc in args.pcs]
        sys.exit(max(abs(run.returncode) for run in runs))
    partition, file = Partition(PCS[args.pcs[0]]), GgufFile(args.model)
    for context, read_gb_s in zip(partition.contexts, partition.read_gb_s, strict=True):
        print(json.dumps({"multiprocessors": context.multiprocessors, "read_gb_s": round(read_gb_s)}), flush=True)
    for changes in args.changes:
        with fresh_home() as home, patch.dict(os.environ, GREENROOM_HOME=str(home)):
            time_plan(partition, file, changes, args)


if __name__ == "__main__":
    main()
