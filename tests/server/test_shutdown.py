"""However the server is asked to end, it closes the engine, which saves what the cache has learnt."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.commands import PATIENCE, Client, command_line, wait_until

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send a process this signal")


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts a background job with SIGINT ignored, and the server would inherit that."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.mark.parametrize("ending", ["stdin", *(pytest.param(name, marks=POSIX) for name in ("SIGTERM", "SIGINT"))])
def test_the_profile_is_saved_even_during_a_reply(tiny_qwen, tmp_path, ending):
    line = command_line("serve", tiny_qwen, "--port", 0, "--exit-with-stdin", "--device", "cpu", "--expert-cache", 20)
    env = os.environ | {"GREENROOM_HOME": str(tmp_path)}
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            client = Client(process.stdout.readline().removeprefix("Listening on ").strip())
            wait_until(lambda: client.ask("/health")[0] == 200)
            request = client.send("/v1/completions", {"prompt": [5, 6], "max_tokens": 10**6, "temperature": 0})
            wait_until(lambda: client.stats()["counters"]["expert_lookups"])
            assert not any(tmp_path.glob("profiles/*"))
            if ending == "stdin":
                process.stdin.close()
            else:
                process.send_signal(getattr(signal, ending))
            assert process.wait(PATIENCE) == 0
            request.close()
        finally:
            process.kill()
    assert any(tmp_path.glob("profiles/*"))
