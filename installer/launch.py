"""Prepares what the arguments need, then hands over to Greenroom or to pytest."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from console import SetupError, say
from environment import Environment
from system_packages import QT_LIBRARIES, X11_LIBRARIES, require_qt

IN_PARALLEL = ["--numprocesses", "auto", "--dist", "loadgroup", "--no-loadscope-reorder"]
"""For the whole suite. tests/conftest.py chooses the number of processes, and which tests share one."""


def main(root: Path, arguments: list[str]) -> int:
    testing = arguments[:1] == ["test"]
    try:
        if sys.platform not in ("linux", "win32"):
            raise SetupError("Greenroom runs on Windows and Linux only.")
        try:
            require_qt(qt_libraries(arguments, os.environ))
        except SetupError as error:
            if testing:
                raise
            say(f"{error} Until then, Greenroom chats in the terminal.")
        environment = Environment(root)
        environment.prepare(["test", "lint"] if testing else [])
    except (SetupError, OSError) as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        say("Stopped. Run this again to go on from here.")
        return 130

    if testing:
        os.chdir(root)
        os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
        return _hand_over([str(environment.program("python")), "-m", "pytest", *(arguments[1:] or IN_PARALLEL)])
    greenroom = str(environment.program("greenroom"))
    if environment.changed or not arguments:
        quote = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        say(f"Next time, start Greenroom with: {quote([greenroom])}")
    return _hand_over([greenroom, *arguments])


def qt_libraries(arguments: list[str], env: Mapping[str, str]) -> dict[str, str]:
    """The system libraries that this start will load: none unless it opens the app or runs the tests."""
    command = arguments[0] if arguments and not arguments[0].startswith("-") else None
    if command == "test":
        return QT_LIBRARIES
    if command not in (None, "demo") or {"--help", "--version"} & set(arguments):
        return {}
    if env.get("WAYLAND_DISPLAY"):
        return QT_LIBRARIES
    return QT_LIBRARIES | X11_LIBRARIES if env.get("DISPLAY") else {}


def _hand_over(command: list[str]) -> int:
    if sys.platform != "win32":
        os.execv(command[0], command)
    # Windows cannot replace a process. Ctrl+C reaches the child too, and is the child's to answer.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.run(command).returncode
