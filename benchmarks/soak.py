#!/usr/bin/env python3
"""Soak the server: many clients at once, half of which hang up in the middle of each reply. Prints JSON lines.

It starts `greenroom serve` without a model, or with it if `--one-model` is given. Every whole reply must equal the one
that the same request got alone, every refusal must be a 429 or 503 with Retry-After, and memory must stay flat.
A refused client waits for `--retry` seconds, which by default is far less than it was told. Other flags go to the
server. The exit status is 1 if a check fails.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import psutil

from greenroom.hub.installed import Inventory, find_named
from greenroom.installation import greenroom_command
from greenroom.server.listener import LISTENING

PROMPTS = 16
GROWTH_MIB = 16  # the most, from the run's second quarter to its last
QUICK_SECONDS = 1.0  # for 99% of the refusals


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    refusal_seconds: list[float] = field(default_factory=list)
    samples: list[tuple[float, int]] = field(default_factory=list)  # MiB and open files, of all the server's processes


async def ask(session: aiohttp.ClientSession, body: dict, hang_up: bool = False) -> tuple[str, str]:
    """The outcome and the text."""
    async with session.post("/v1/completions", json=body) as response:
        if response.status != 200:
            await response.read()
            refused = response.status in (429, 503) and response.headers.get("Retry-After", "").isdigit()
            return "refused" if refused else f"status {response.status}", ""
        if not body["stream"]:
            return "whole", (await response.json())["choices"][0]["text"]
        text = ""
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                return "whole", text
            if line.startswith(b"data: "):
                if "error" in (event := json.loads(line[6:])):
                    return "error event", text
                text += event["choices"][0]["text"]
                if hang_up and text:
                    response.close()
                    return "hung up", text
        return "cut short", text


async def client(session, number: int, known: list[tuple[dict, str]], tally: Tally, end: float, retry: float) -> None:
    rng, hangs_up = random.Random(number), number % 2 == 1
    while (began := time.monotonic()) < end:
        body, expected = rng.choice(known)
        try:
            outcome, text = await ask(session, body | {"stream": hangs_up or rng.random() < 0.5}, hangs_up)
        except aiohttp.ClientError as error:
            outcome, text = type(error).__name__, ""
        if not expected.startswith(text) or (outcome == "whole" and text != expected):
            outcome = "wrong"
        tally.outcomes[outcome] += 1
        if outcome == "refused":
            tally.refusal_seconds.append(time.monotonic() - began)
        if outcome not in ("whole", "hung up"):
            await asyncio.sleep(retry * rng.uniform(0.5, 1.5))


def sample(server: psutil.Process) -> tuple[float, int]:
    processes = [server, *server.children(recursive=True)]
    files = sum(each.num_handles() if sys.platform == "win32" else each.num_fds() for each in processes)
    return round(sum(each.memory_info().rss for each in processes) / 2**20, 1), files


async def soak(args: argparse.Namespace, url: str, server: psutil.Process) -> bool:
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(sock_read=600)}
    async with aiohttp.ClientSession(url, **unlimited) as session:
        known, tally = [], Tally()
        for at in range(PROMPTS):
            body = {"model": args.model, "prompt": list(range(40 + at, 56 + at)), "max_tokens": args.tokens}
            body |= {"temperature": at % 2, "seed": at, "ignore_eos": True, "stream": False}
            while (alone := await ask(session, body))[0] == "refused":  # it is still loading
                await asyncio.sleep(0.2)
            if alone[0] != "whole":
                sys.exit(f"A lone request failed: {alone[0]}.")
            known.append((body, alone[1]))

        end = (began := time.monotonic()) + args.seconds
        clients = asyncio.gather(*(client(session, at, known, tally, end, args.retry) for at in range(args.clients)))
        while time.monotonic() < end:
            await asyncio.sleep(args.seconds / 40)
            tally.samples.append(now := sample(server))
            row = {"seconds": round(time.monotonic() - began), "mib": now[0], "files": now[1], **tally.outcomes}
            print(json.dumps(row), flush=True)
        await clients
        await asyncio.sleep(1)  # for the last hang-ups to arrive
        async with session.get("/stats") as response:
            busy = (await response.json())["busy"]

    memory, quarter = [mib for mib, _ in tally.samples], len(tally.samples) // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    waits = sorted(tally.refusal_seconds) or [0.0]
    median, slow, slowest = (round(waits[int(share * (len(waits) - 1))], 3) for share in (0.5, 0.99, 1))
    checks = {
        "right": bool(tally.outcomes["whole"]) and tally.outcomes.keys() <= {"whole", "hung up", "refused"},
        "flat": late - early <= GROWTH_MIB,
        "quick": slow <= QUICK_SECONDS,
        "idle_afterwards": not busy,
    }
    figures = {"distinct_replies": len({text for _, text in known}), "mib": [early, late]}
    figures["refusal_seconds"] = {"median": median, "p99": slow, "max": slowest}
    print(json.dumps({**tally.outcomes, **figures, **checks}))
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="as `greenroom list` names it")
    parser.add_argument("--one-model", action="store_true")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--tokens", type=int, default=64, help="in a reply")
    parser.add_argument("--retry", type=float, default=1.0)
    args, flags = parser.parse_known_args()
    if not (model := find_named(Inventory().scan(), args.model)):
        parser.error(f"No model is called {args.model}.")
    # A prompt that is partly cached is computed in other pieces, and may round differently from the lone request's.
    line = [*greenroom_command(), "serve", *[model.path] * args.one_model, "--prompt-cache", "0", *flags]
    with subprocess.Popen(
        [*line, "--port", "0", "--exit-with-stdin"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        url = server.stdout.readline().removeprefix(LISTENING).strip() or sys.exit(server.wait())
        passed = asyncio.run(soak(args, url, psutil.Process(server.pid)))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
