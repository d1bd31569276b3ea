import subprocess
import sys
import threading

import pytest

from greenroom.experts.copy_thread import CopyThread
from tests.support.commands import PATIENCE

STUCK = """
import itertools, threading
from greenroom.cli import main
from greenroom.experts import copies, memory

copies.TIMEOUT_S, copy, count = 1, memory.RamSlots.copy, itertools.count()
memory.RamSlots.copy = lambda *given: copy(*given) if next(count) < 3 else threading.Event().wait()
main()
"""


def test_work_runs_in_order_and_a_failure_stays_with_its_future():
    done = []
    with CopyThread("ordered") as thread:
        futures = [thread.submit(done.append, 1), thread.submit(divmod, 1, 0), thread.submit(done.append, 2)]
    assert done == [1, 2] and isinstance(futures[1].exception(), ZeroDivisionError)
    with pytest.raises(RuntimeError, match="shut down"):
        thread.submit(done.append, 3)


def test_shutting_down_can_drop_what_waits():
    thread, began, freed = CopyThread("held"), threading.Event(), threading.Event()
    running, waiting = thread.submit(lambda: (began.set(), freed.wait(60))), thread.submit(int)
    began.wait(60)
    thread.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled() and running.running()
    freed.set()


def test_the_thread_ends_with_its_owner():
    thread = CopyThread("forgotten")
    thread.submit(int).result()
    del thread
    assert "forgotten" not in {each.name for each in threading.enumerate()}


def test_a_command_exits_though_a_copy_never_ends(tiny_qwen):
    asked = ["generate", tiny_qwen, "--prompt", "Hello there", "--max-tokens", "60", "--temperature", "0"]
    line = [sys.executable, "-c", STUCK, *asked, "--device", "cpu", "--expert-cache", "12"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE / 5)
    assert result.returncode == 1 and "did not finish" in result.stderr
