"""Time FreeToken 0.2.1 on the stand-in. Started by peer_freetoken.sh. Prints one JSON line a run."""

import json
import os
import sys
import time
import types
from contextlib import suppress

import psutil
import torch
from freetoken.core import SamplingParams
from freetoken.engine import EngineConfig
from freetoken.llm import LLM
from freetoken.message import DetokenizeMsg
from freetoken.scheduler import scheduler

from benchmarks.vram_meter import Vram

PROMPT, GENERATE, CONTEXT, THREADS = 4096, 256, 32768, 6


class TimedLLM(LLM):
    stamps: list[float]

    def offline_send_result(self, reply: list[object]) -> None:
        self.stamps += [time.perf_counter() for message in reply if isinstance(message, DetokenizeMsg)]
        super().offline_send_result(reply)


@torch.inference_mode()
def measure(llm: TimedLLM, first: int) -> dict[str, object]:
    cache, llm.stamps = llm.engine.moe_offload_cache, []
    if cache:
        cache.reset_stats()
    torch.cuda.synchronize()
    start = time.perf_counter()
    sampling = SamplingParams(ignore_eos=True, max_tokens=GENERATE + 1)
    ids = llm.generate([list(range(first, first + PROMPT))], sampling)[0]["token_ids"]
    return {
        "prompt_tok_s": round(PROMPT / (llm.stamps[0] - start)),
        "decode_tok_s": round(GENERATE / (llm.stamps[GENERATE] - llm.stamps[0]), 1),
        "hit_rate": round(1 - cache.decode_miss_stats()["miss_rate"], 3) if cache else 1,
        "counted_right": ids == list(range(first + PROMPT, first + PROMPT + GENERATE + 1)),
    }


def setting(text: str) -> tuple[str, object]:
    """NAME=VALUE, where the value is JSON or a word."""
    name, value = text.split("=")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def main(model: str, run: str) -> None:
    # Only token ids are used, and one process needs no TCP store.
    scheduler.load_tokenizer = lambda _: types.SimpleNamespace(decode=lambda *_, **__: "", eos_token_id=248046)
    EngineConfig.distributed_addr = f"file:///tmp/freetoken-store-{os.getpid()}"
    slots, *overrides = run.split(",")
    given, vram = dict(map(setting, overrides)), Vram()
    standard = {
        "moe_strategy": "fused",
        "max_running_req": 1,
        "num_token_override": CONTEXT,
        "max_seq_len_override": CONTEXT,
        "decode_log_interval": 10**9,
        "memory_ratio": 0.98,
    }
    if slots != "all":
        standard.update(moe_strategy="offload", moe_cache_size=int(slots), moe_collect_stats=True)
    if given.get("moe_strategy") == "hybrid":
        standard.update(moe_cpu_threads=THREADS)
    llm = TimedLLM(model, **standard | given)
    llm.stamps = []
    llm.generate([list(range(20000, 20016))], SamplingParams(ignore_eos=True, max_tokens=1))
    start_s = round(time.time() - psutil.Process().create_time(), 1)
    print(json.dumps({"slots": slots, **given, "start_s": start_s}), flush=True)
    measure(llm, 28000)  # warm-up. Each run takes another stretch of the walk, so no prefix is reused.
    for first in 1000, 9000, 14000:
        print(json.dumps({"slots": slots, **measure(llm, first), "vram_gib": vram.held_gib()}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
