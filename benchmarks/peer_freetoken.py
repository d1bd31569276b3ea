"""Time FreeToken 0.2.1 on a stand-in, in the standard run. Needs a Python that has it. Prints JSON lines.

python -m benchmarks.peer_freetoken standin.gguf 25% [moe_strategy=hybrid ...]
"""

import argparse
import json
import os
import subprocess
import sys
import time
import types
from contextlib import suppress
from tempfile import TemporaryDirectory

import torch
from freetoken.core import SamplingParams
from freetoken.engine import EngineConfig
from freetoken.llm import LLM
from freetoken.message import DetokenizeMsg
from freetoken.models.gguf.config import GGUF_ARCH_TO_REGISTRY
from freetoken.models.gguf.reader import gguf_architecture
from freetoken.scheduler import scheduler

from benchmarks.peer_run import (
    CONTEXT,
    GENERATE,
    PROMPT,
    THREADS,
    WARM_UP,
    Reply,
    add_arguments,
    await_turn,
    measure,
    say,
)
from benchmarks.vram_meter import Vram

STANDARD = {
    "moe_strategy": "fused",
    "max_running_req": 1,
    "num_token_override": CONTEXT,
    "max_seq_len_override": CONTEXT,
    "decode_log_interval": 10**9,
    "memory_ratio": 0.98,
}


class TimedLLM(LLM):
    stamps: list[float]

    def offline_send_result(self, reply: list[object]) -> None:
        self.stamps += [time.perf_counter() for message in reply if isinstance(message, DetokenizeMsg)]
        super().offline_send_result(reply)

    @torch.inference_mode()
    def reply(self, first: int) -> Reply:
        torch.cuda.synchronize()
        self.stamps, start = [], time.perf_counter()
        sampling = SamplingParams(ignore_eos=True, max_tokens=GENERATE + 1)
        ids = self.generate([list(range(first, first + PROMPT))], sampling)[0]["token_ids"]
        return Reply(PROMPT / (self.stamps[0] - start), GENERATE / (self.stamps[GENERATE] - self.stamps[0]), ids)


def setting(text: str) -> tuple[str, object]:
    """NAME=VALUE, where the value is JSON or a word."""
    name, value = text.split("=")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    parser.add_argument("settings", nargs="*", type=setting, metavar="NAME=VALUE", help="of its EngineConfig")
    args = parser.parse_intermixed_args()
    if (architecture := gguf_architecture(args.model)) not in GGUF_ARCH_TO_REGISTRY:
        return say(unsupported=f"reads no {architecture} GGUF")
    offload = {"moe_strategy": "offload", "moe_cache_rate": args.cached, "moe_prefill_hit_d2d": True}
    settings = STANDARD | (offload if args.cached < 1 else {}) | dict(args.settings)
    if settings["moe_strategy"] == "hybrid":  # which divides the misses by its own measure of the CPU and of PCIe
        settings["moe_cpu_threads"] = THREADS
        tuning = ["freetoken.moe.benchbw", "--model", args.model, "--cpu-threads", str(THREADS)]
        subprocess.run([sys.executable, "-m", *tuning], stdout=sys.stderr, check=True)
    with TemporaryDirectory() as folder:
        # Only token ids are used, and one process needs no TCP store.
        scheduler.load_tokenizer = lambda _: types.SimpleNamespace(decode=lambda *_, **__: "")
        EngineConfig.distributed_addr = f"file://{folder}/store"
        vram, llm = Vram(), TimedLLM(args.model, **settings)
        llm.reply(WARM_UP)
        await_turn(args)
        say(**measure(llm.reply, args.repeats), **{} if args.wait else {"vram_gib": vram.held_gib()})
    os._exit(0)


if __name__ == "__main__":
    main()
