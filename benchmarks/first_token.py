#!/usr/bin/env python3
"""Time `greenroom generate` on the stand-in from its start to its first token, with the file in RAM.

The first start has an empty data folder, so it compiles every kernel. One more start is sampled for a timeline of its
phases, and does not count. The last line is JSON. Other flags go to `generate`, after the standard run's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

STANDARD = "--expert-cache 4900 --pool-workers 6 --max-context 32768 --prompt-ids 1000..1015 --temperature 0"


def first_token_s(module, arguments, environment):
    command = [sys.executable, "-m", module, "generate", *arguments, "--max-tokens", "1"]
    start = time.time()
    environment = os.environ | environment | {"STARTED_AT": str(start)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as engine:
        text = engine.stdout.read(1)
        waited = time.time() - start
        engine.stdout.read()
    if engine.returncode or not text:
        raise SystemExit("The engine gave no token.")
    return waited


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--later", type=int, default=3, help="how many starts follow the first")
    parser.add_argument("--lines", type=int, default=0, help="also list this many of the slowest lines of code")
    parser.add_argument("--standard", default=STANDARD, help="the flags of the standard run")
    args, flags = parser.parse_known_args()
    arguments, waits = [args.model, *args.standard.split(), *flags], []
    with tempfile.TemporaryDirectory() as home:
        for title in "first", *["later"] * args.later:
            waits.append(first_token_s("greenroom", arguments, {"GREENROOM_HOME": home}))
            print(f"{title}: {waits[-1]:.2f} s", flush=True)
        sampled = {"GREENROOM_HOME": home, "SLOWEST_LINES": str(args.lines)}
        print(f"sampled: {first_token_s('benchmarks.start_phases', arguments, sampled):.2f} s")
    print(json.dumps({"first_token_s": round(median(waits[1:]), 2), "first_start_s": round(waits[0], 2)}))


if __name__ == "__main__":
    main()
