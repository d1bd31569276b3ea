import signal
import subprocess
import sys
import time

import pytest

from greenroom.timeouts import wait_awake

CHILD = """
import threading
from greenroom import timeouts
timeouts._SLICE_S = 0.1
done = threading.Event()
threading.Thread(target=lambda: (input(), done.set()), daemon=True).start()
print(timeouts.wait_awake(1, lambda timeout: print(flush=True) or done.wait(timeout)))
"""


def test_a_wait_that_never_ends_takes_its_time_and_no_more():
    slices = []
    assert not wait_awake(7.5, slices.append)
    assert sum(slices) == pytest.approx(7.5) and max(slices) <= 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_a_process_that_is_stopped_for_longer_than_the_limit_goes_on():
    with subprocess.Popen([sys.executable, "-c", CHILD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGSTOP)
        time.sleep(1.2)
        child.send_signal(signal.SIGCONT)
        child.stdout.readline()  # the next slice has begun
        assert child.communicate(b"\n")[0].split() == [b"True"]
