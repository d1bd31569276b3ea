"""A stand-in for the self-check's child, without torch. It notes its arguments in `runs` in the data folder.

The environment's SCRIPT is JSON. By GPU and step it lists what happens in the first run of that step, the second and so
on: `{"0 prefill": ["crash", "hang"]}`. Any other run passes.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

_, index, trials, failed = sys.argv[1:]
home, script = Path(os.environ["GREENROOM_HOME"]), json.loads(os.environ["SCRIPT"])
with (home / "runs").open("a") as runs:
    print(json.dumps({"gpu": int(index), "trials": trials, "failed": failed, "pid": os.getpid()}), file=runs)
print("A library says something.\n[1]")
for step in "start", *trials.split(","):
    with (home / f"{index} {step}").open("a") as tally:
        earlier = tally.tell()
        tally.write(".")
    outcome = [*script.get(f"{index} {step}", [])[earlier:], "passed"][0]
    if outcome == "hang":
        time.sleep(60)
    if outcome == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if outcome == "crash":
        os._exit(3)
    print(json.dumps({"step": step, "outcome": outcome, "cause": f"scripted {outcome}"}), flush=True)
    if outcome != "passed":
        break
