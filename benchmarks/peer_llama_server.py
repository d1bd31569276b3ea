"""Time llama.cpp's server with its expert cache on a stand-in, in the standard run. Prints JSON lines.

Flags after `--` go to the server, and override the standard run's: `-- -ub 2048`.
"""

import argparse
import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException
from math import ceil
from pathlib import Path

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
from greenroom.weights.gguf import GgufFile

START_LIMIT_S = 150
# One ubatch, so that the experts cross PCIe once. Checkpoints would split it, and copy the state.
STANDARD = (
    f"-ngl 999 -fa on -c {CONTEXT} -b {PROMPT} -ub {PROMPT} -t {THREADS} -lm none --fit off --cache-ram 0 -ctxcp 0"
)
GREEDY = {"temperature": 0, "top_k": 1, "ignore_eos": True, "return_tokens": True, "cache_prompt": False}


def ask(port: int, path: str, body: dict | None = None) -> dict:
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def complete(port: int, prompt: list[int], tokens: int, **options: bool) -> dict:
    done = ask(port, "/completion", GREEDY | {"prompt": prompt, "n_predict": tokens} | options)
    return done["timings"] | {"ids": done["tokens"]}


def reply(port: int, backend_sampling: bool, first: int) -> Reply:
    """Two requests, since a sampler on the GPU makes the server plan its graph again, which would slow the prefill."""
    prompt = list(range(first, first + PROMPT))
    start = complete(port, prompt, 1)
    rest = complete(port, prompt + start["ids"], GENERATE, cache_prompt=True, backend_sampling=backend_sampling)
    return Reply(start["prompt_per_second"], rest["predicted_per_second"], start["ids"] + rest["ids"])


def backend_sampling_is_faster(port: int) -> bool:
    """The first of three equal replies brings their experts into the cache."""
    prompt = list(range(WARM_UP - 32, WARM_UP))
    _, on_gpu, on_cpu = (complete(port, prompt, 24, backend_sampling=on) for on in (False, True, False))
    return on_gpu["predicted_per_second"] > on_cpu["predicted_per_second"]


def together(port: int, clients: int, backend_sampling: bool) -> float:
    def rate(first: int) -> float:
        prompt = list(range(first, first + 64))
        return complete(port, prompt, GENERATE + 1, backend_sampling=backend_sampling)["predicted_per_second"]

    with ThreadPoolExecutor(clients) as threads:
        return round(sum(threads.map(rate, range(2000, 2000 + 3000 * clients, 3000))), 1)


def cache_flags(model: Path, cached: float) -> list[str]:
    """llama.cpp sizes its cache in bytes, and divides them so that experts of each size have the same share."""
    experts = sum(tensor.nbytes for name, tensor in GgufFile(model).tensors.items() if name.endswith("_exps.weight"))
    return ["-cmoe", "--moe-cache-mib", str(ceil(experts * cached / 2**20))] if cached < 1 else []


def await_health(server: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + START_LIMIT_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            ask(port, "/health")
            return
        time.sleep(0.1)
    raise OSError("the server did not start")


@contextmanager
def serving(command: list[str]):
    """The port of a server that is ready. If it fails, the end of its log is shown, and then its first complaint."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log) as server,
    ):
        try:
            await_health(server, port)
            yield port
        except (OSError, HTTPException) as error:
            log.seek(0)
            text = log.read()
            if unknown := re.search(r"unknown model architecture: '(.*?)'", text):
                say(unsupported=f"reads no {unknown[1]} GGUF")
            # A line of the log's level "error", or an abort.
            complaint = re.search(r"((?<=\d E )|\w+\.(cu|cuh|c|cpp):\d+: ).*", text)
            raise SystemExit(f"{text[-3000:]}\n{complaint[0] if complaint else error}") from error
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server")
    add_arguments(parser)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--clients", type=int, default=1, help="also time this many replies together")
    parser.add_argument("--cpu-share", help="of the misses, to compute on the CPU")
    args = parser.parse_intermixed_args()
    cache = cache_flags(Path(args.model), args.cached)
    cache += ["--moe-cache-cpu-share", args.cpu_share] if args.cpu_share else []
    command = [args.llama_server, "-m", args.model, "-np", str(args.clients), *STANDARD.split(), *cache, *args.flags]
    vram = None if args.wait else Vram()  # whoever waits for a turn shares the GPU
    with serving(command) as port:
        reply(port, False, WARM_UP)
        await_turn(args)
        on_gpu = backend_sampling_is_faster(port)
        figures = measure(partial(reply, port, on_gpu), args.repeats) | {"backend_sampling": on_gpu}
        if args.clients > 1:
            figures[f"{args.clients}_clients_tok_s"] = together(port, args.clients, on_gpu)
        say(**figures, **{"vram_gib": vram.held_gib()} if vram else {})


if __name__ == "__main__":
    main()
