#!/usr/bin/env python3
"""Time llama.cpp's server with its expert cache on the stand-in, in the standard run. Prints a JSON line.

Flags after `--` go to the server, and override the standard run's: `-- --moe-cache-cpu-share 0.1 -ub 2048`.
"""

import argparse
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import median

from benchmarks.vram_meter import Vram

PROMPT, GENERATE, WARM_UP, STRETCHES = 4096, 256, 28000, (1000, 9000, 14000)
EXPERT_BYTES, START_LIMIT_S = 1_382_400, 150
STANDARD = "-ngl 99 -fa on -c 32768 -b 4096 -ub 4096 -t 6 -lm none --fit off --cache-ram 0"


def ask(port: int, path: str, body: dict | None = None) -> dict:
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def reply(port: int, first: int, prompt: int = PROMPT) -> dict:
    ids = list(range(first, first + prompt + GENERATE + 1))
    body = {"prompt": ids[:prompt], "n_predict": GENERATE + 1, "temperature": 0, "top_k": 1}
    done = ask(port, "/completion", body | {"cache_prompt": False, "return_tokens": True, "ignore_eos": True})
    return done["timings"] | {"right": done["tokens"] == ids[prompt:]}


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
    """The port of a server that is ready. If it fails, the end of its log is shown."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log) as server,
    ):
        try:
            await_health(server, port)
            yield port
        except OSError as error:
            log.seek(0)
            raise SystemExit(f"{log.read()[-3000:]}\n{error} (exit status {server.poll()})") from error
        finally:
            server.kill()


def measure(port: int, clients: int) -> dict[str, object]:
    reply(port, WARM_UP)
    runs = [reply(port, first) for first in STRETCHES]
    figures = {
        "prompt_tok_s": round(median(run["prompt_per_second"] for run in runs)),
        "decode_tok_s": round(median(run["predicted_per_second"] for run in runs), 1),
        "decode_runs": [round(run["predicted_per_second"], 1) for run in runs],
        "counted_right": all(run["right"] for run in runs),
    }
    if clients > 1:
        with ThreadPoolExecutor(clients) as threads:
            together = list(threads.map(lambda n: reply(port, 2000 + 3000 * n, 64), range(clients)))
        figures[f"{clients}_clients_tok_s"] = round(sum(run["predicted_per_second"] for run in together), 1)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server")
    parser.add_argument("model")
    parser.add_argument("slots", help="the cache's size, or 'all'")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--clients", type=int, default=1, help="also time this many replies together")
    args = parser.parse_intermixed_args()
    cache = [] if args.slots == "all" else ["-cmoe", "--moe-cache-mib", str(int(args.slots) * EXPERT_BYTES >> 20)]
    command = [args.llama_server, "-m", args.model, "-np", str(args.clients), *STANDARD.split(), *cache, *args.flags]
    vram, began = Vram(), time.perf_counter()
    with serving(command) as port:
        run = {"slots": args.slots, "flags": " ".join(args.flags), "start_s": round(time.perf_counter() - began, 1)}
        print(json.dumps({**run, **measure(port, args.clients), "vram_gib": vram.held_gib()}))


if __name__ == "__main__":
    main()
