import subprocess
import sys
import threading

import pytest

from greenroom.experts.copy_thread import CopyThread
from tests.support.commands import PATIENCE

STUCK = """
import itertools, threading
from greenroom.backends.cpu import fetch_thread
from greenroom.cli import main
from greenroom.experts import copy_queue
from greenroom.experts import slot_memory

copy_queue.TIMEOUT_S = fetch_thread.TIMEOUT_S = 1
copy, count = slot_memory.RamSlots.copy, itertools.count()
slot_memory.RamSlots.copy = lambda *given: copy(*given) if next(count) < 3 else threading.Event().wait()
main()
"""


def test_work_runs_in_order_and_a_failure_stays_with_its_future():
    done = []
    with CopyThread("ordered", 60) as thread:
        futures = [thread.submit(done.append, 1), thread.submit(divmod, 1, 0), thread.submit(done.append, 2)]
    assert done == [1, 2] and isinstance(futures[1].exception(), ZeroDivisionError)
    with pytest.raises(RuntimeError, match="shut down"):
        thread.submit(done.append, 3)


def test_shutting_down_can_drop_what_waits():
    thread, began, freed = CopyThread("held", 60), threading.Event(), threading.Event()
    running, waiting = thread.submit(lambda: (began.set(), freed.wait(60))), thread.submit(int)
    began.wait(60)
    thread.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled() and running.running()
    freed.set()


def test_the_thread_ends_with_its_owner():
    thread = CopyThread("forgotten", 60)
    thread.submit(int).result()
    del thread
    assert "forgotten" not in {each.name for each in threading.enumerate()}


@pytest.mark.parametrize("flags", [[], ["--pcie-frac", "0.2"], ["--adapt-lag", "nowait"]])
def test_a_command_says_so_and_exits_when_a_copy_never_ends(tiny_qwen, flags):
    asked = ["generate", tiny_qwen, "--prompt", "Hello there", "--max-tokens", "60", "--temperature", "0"]
    line = [sys.executable, "-c", STUCK, *asked, "--device", "cpu", "--expert-cache", "12", *flags]
    result = subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE / 5)
    assert result.returncode == 1 and result.stderr.count("did not finish") == 1
    assert ("tok/s" in result.stderr) == ("nowait" in flags), "only a reply that waits for no copy reaches its end"
