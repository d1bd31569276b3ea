#!/usr/bin/env python3
"""Time `greenroom generate` on the stand-in from its start to its first token, with the file in RAM.

The first start has an empty data folder, so it probes the PC and compiles every kernel.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STANDARD = "--expert-cache 4900 --pool-workers 6 --max-context 32768 --prompt-ids 1000..1015 --temperature 0"


def first_token_s(model, home):
    command = [sys.executable, "-m", "greenroom", "generate", model, *STANDARD.split(), "--max-tokens", "1"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"GREENROOM_HOME": home}) as engine:
        text = engine.stdout.read(1)
        waited = time.perf_counter() - start
        engine.stdout.read()
    if engine.returncode or not text:
        raise SystemExit("The engine gave no token.")
    return waited


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--later", type=int, default=2, help="how many starts follow the first")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        for title in "first", *["later"] * args.later:
            print(f"{title}: {first_token_s(args.model, home):.1f} s", flush=True)


if __name__ == "__main__":
    main()
