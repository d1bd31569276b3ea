#!/usr/bin/env python3
"""Time `greenroom generate` on the stand-in from its start to its first token, with the file in RAM.

The first start has an empty data folder, so it compiles every kernel. One more start is sampled for a timeline of its
phases, and does not count. The last line is JSON. Other flags are settings, after the standard run's.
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

from greenroom.cli.bench_runs import time_imports
from greenroom.hardware.probe import probe
from greenroom.models import load_model
from greenroom.planner import forecast
from greenroom.planner.placement import placement_of
from greenroom.settings import Settings
from greenroom.weights.gguf import GgufFile

STANDARD = "--expert-cache 4900 --pool-workers 6 --max-context 32768"
PROMPT = range(1000, 1016)


def first_token_s(module, arguments, environment):
    request = f"--prompt-ids {PROMPT[0]}..{PROMPT[-1]} --temperature 0 --max-tokens 1"
    command = [sys.executable, "-m", module, "generate", *arguments, *request.split()]
    start = time.time()
    environment = os.environ | environment | {"STARTED_AT": str(start)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as engine:
        text = engine.stdout.read(1)
        waited = time.time() - start
        engine.stdout.read()
    if engine.returncode or not text:
        raise SystemExit("The engine gave no token.")
    return waited


def expected_s(model, arguments, import_s):
    """The planner's figure begins where the imports end."""
    chosen = json.loads(subprocess.check_output([sys.executable, "-m", "greenroom", "plan", *arguments, "--json"]))
    placed = placement_of(probe(model), load_model(GgufFile(model)), Settings(**chosen["settings"]))
    return import_s + forecast.first_token_s(placed, chosen["disk_bytes"], len(PROMPT), import_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--later", type=int, default=3, help="how many starts follow the first")
    parser.add_argument("--lines", type=int, default=0, help="also list this many of the slowest lines of code")
    parser.add_argument("--standard", default=STANDARD, help="the flags of the standard run")
    args, flags = parser.parse_known_args()
    arguments, waits, imports = [args.model, *args.standard.split(), *flags], [], []
    with tempfile.TemporaryDirectory() as home:
        for title in "first", *["later"] * args.later:
            waits.append(first_token_s("greenroom", arguments, {"GREENROOM_HOME": home}))
            imports.append(time_imports())  # between the starts, since a shared host's speed changes
            print(f"{title}: {waits[-1]:.2f} s, and the imports alone {imports[-1]:.2f}", flush=True)
        sampled = {"GREENROOM_HOME": home, "SLOWEST_LINES": str(args.lines)}
        print(f"sampled: {first_token_s('benchmarks.start_phases', arguments, sampled):.2f} s")
    seconds = {"first_token_s": median(waits[1:]), "first_start_s": waits[0], "import_s": median(imports)}
    seconds["expected_first_token_s"] = expected_s(args.model, arguments, seconds["import_s"])
    print(json.dumps({name: round(value, 2) for name, value in seconds.items()}))


if __name__ == "__main__":
    main()
