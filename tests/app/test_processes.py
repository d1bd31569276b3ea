"""However the app ends, or changes its mind, no engine is left behind."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from greenroom.hardware import vram_release
from greenroom_app.single_instance import SingleInstance
from greenroom_app.state.engine import supervisor
from greenroom_app.state.engine.exit_reasons import explain_exit
from greenroom_app.state.engine.model_choice import DEMO_CHOICE
from tests.support.window_driver import shown

# The real entry point. It prints a line once the engine is ready, and closes the window if it then reads one.
APP = """
import sys
from PySide6.QtCore import QTimer
from greenroom_app import main

class Watched(main.MainWindow):
    def begin(self):
        super().begin()
        self.launcher.history.changed.connect(self.ready)
        self.launcher.engine.changed.connect(lambda: self.launcher.engine.failure and self.close())

    def ready(self):
        self.launcher.history.changed.disconnect(self.ready)
        print(self.launcher.engine.process_id, "torch" in sys.modules, flush=True)
        sys.stdin.readline()
        QTimer.singleShot(0, self.close)

main.MainWindow = Watched
sys.exit(main.run(sys.argv[1], ["--device", "cpu"]))
"""


def has_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_the_engine_ends_with_the_app(qtbot, verbose_model, ending, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", APP, str(verbose_model)],
        env={**os.environ, "QT_QPA_PLATFORM": "offscreen", "GREENROOM_HOME": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as app:
        try:
            engine_id, has_torch = app.stdout.readline().split()
            engine = psutil.Process(int(engine_id))
            assert "serve" in engine.cmdline()
            assert has_torch == "False"
            if ending == "closed":
                app.communicate("\n", timeout=60)
                assert app.returncode == 0
                assert has_gone(engine)
        finally:
            app.kill()
    qtbot.waitUntil(lambda: has_gone(engine), timeout=60_000)
    following = SingleInstance(tmp_path)
    assert following.claim()
    following.stop_answering()
    following.release()


def test_a_second_launch_raises_the_first_window(qtbot, tmp_path):
    first, calls = SingleInstance(tmp_path), []
    first.called.connect(lambda: calls.append(True))
    assert first.claim()
    second = subprocess.run(
        [sys.executable, "-c", "import sys; from greenroom_app.main import run; sys.exit(run('demo', []))"],
        env={**os.environ, "QT_QPA_PLATFORM": "offscreen", "GREENROOM_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert second.returncode == 0
    assert "already open" in second.stderr
    qtbot.waitUntil(lambda: calls == [True])
    assert [path.name for path in tmp_path.iterdir()] == ["app.lock"]
    first.stop_answering()
    first.release()


def test_a_stuck_engine_has_its_plan_previewed_and_is_gone_before_the_next(open_window, verbose_model, monkeypatch):
    monkeypatch.setattr(supervisor, "LOADING_GRACE_MS", 100)
    user = open_window(verbose_model, "--device", "cpu")
    user.window.begin()
    user.wait(lambda: user.engine.process_id)
    first = psutil.Process(user.engine.process_id)
    first.suspend()  # it can neither report a plan nor end by itself
    user.go("Monitor")
    user.wait(lambda: "CPU threads" in shown(user.window.monitor.plan))
    assert user.status == "Loading"
    user.launcher.open(DEMO_CHOICE)
    user.wait(lambda: user.engine.process_id not in (first.pid, None))
    assert has_gone(first)
    user.wait_until_ready()


def test_a_restart_waits_until_the_gpu_has_given_the_memory_back(open_window, verbose_model, monkeypatch):
    user = open_window(verbose_model, "--device", "cpu").start()
    old, history, early = user.engine.process_id, [], []

    def memory(gpu):  # the driver lists the process for two more polls, and frees a GiB at each of the next three
        history.append(min(max(len(history) - 2, 0), 3) * 2**30)
        early.append(user.engine._process)
        return SimpleNamespace(free=history[-1])

    def holders(card):
        return [SimpleNamespace(pid=old)] * (len(history) <= 3)

    monkeypatch.setattr(vram_release, "STEP_SECONDS", 0.03)
    for name, stand_in in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetComputeRunningProcesses": holders,
    }.items():
        monkeypatch.setattr(pynvml, name, stand_in)
    user.launcher.restart()
    user.wait(lambda: user.engine.process_id not in (old, None))
    assert [free >> 30 for free in history] == [0, 0, 0, 1, 2, 3, 3]
    assert not any(early)


@pytest.mark.parametrize("ending", ["closed", "freed"])
def test_a_loaded_engine_has_time_to_save_its_profile(open_window, ending, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "LOADING_GRACE_MS", 0)
    user = open_window("demo", "--device", "cpu", "--expert-cache", "20").start()
    user.request("Hello")
    assert not any(tmp_path.glob("home/profiles/*"))
    engine = psutil.Process(user.engine.process_id)
    if ending == "closed":
        user.state.close()
    else:
        user.press("Free the memory", user.window.header)
        user.wait(lambda: user.status == "Off")
    assert has_gone(engine)
    assert any(tmp_path.glob("home/profiles/*.profile"))


@pytest.mark.parametrize(
    ("status", "crashed", "stderr", "sentence"),
    [
        (2, False, "Downloading: 10%\r\nError: No room.\r\nFree some.\r\n", "No room.\nFree some."),
        (1, False, "Error: The GPU stopped answering.", "The GPU stopped answering."),
        (
            1,
            False,
            "Traceback (most recent call last):\nKeyError: 3",
            "The engine stopped unexpectedly (exit status 1).",
        ),
        (0, False, "", "The engine was shut down from outside this window."),
        (11, True, "", "The engine crashed (signal 11)."),
        (15, True, "", "The engine was ended by another program."),
        (-1073741819, True, "", "The engine crashed (code 0xC0000005)."),
    ],
)
def test_every_exit_is_a_sentence(status, crashed, stderr, sentence):
    failure = explain_exit(status, crashed, stderr)
    assert failure.message == sentence
    assert failure.refused == (status == 2)
    assert failure.log == ("" if failure.refused else stderr)
