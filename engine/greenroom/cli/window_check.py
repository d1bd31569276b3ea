"""Whether the app's window can open."""

import os
import re
import subprocess
import sys

# Qt aborts the process when its platform plugin cannot load, so a child process tries first.
_TRIAL = "from PySide6.QtWidgets import QApplication; QApplication([])"
_TRIAL_SECONDS = 60
_PACKAGES = {  # on Debian and Ubuntu, where the name does not follow from the library's
    "libglib-2.0.so.0": "libglib2.0-0",
    "libgthread-2.0.so.0": "libglib2.0-0",
}


def why_no_window() -> str | None:
    """A sentence or two for the user, or None if the window can open."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        return "There is no display."
    try:
        trial = subprocess.run(
            [sys.executable, "-c", _TRIAL],
            env={**os.environ, "QT_DEBUG_PLUGINS": "1"},  # makes Qt name the library that a plugin lacks
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except subprocess.TimeoutExpired:
        return "The display does not answer."
    return explain_qt_failure(trial.stderr) if trial.returncode else None


def explain_qt_failure(output: str) -> str:
    if "No module named" in output:
        return "The app needs the Python package PySide6-Essentials (pip install PySide6-Essentials)."
    if missing := re.search(r"((lib[\w.+-]+?)\.so\.(\d+)): cannot open shared object file", output):
        library, stem, version = missing.groups()
        package = _PACKAGES.get(library, f"{stem.lower()}{'-' if stem[-1].isdigit() else ''}{version}")
        return f"The app needs the system library {library} (on Debian and Ubuntu: sudo apt install {package})."
    if "could not connect to display" in output or "Failed to create wl_display" in output:
        return "The display that DISPLAY or WAYLAND_DISPLAY names cannot be reached."
    causes = re.findall(r"(?:ImportError|qt\.qpa\.plugin): (.+)", output)
    return f"Qt cannot start ({causes[-1].strip() if causes else 'it gave no reason'})."
