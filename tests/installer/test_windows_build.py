"""What the Windows build names of the engine and the app is there. The build itself is tried by wine_run.py."""

import subprocess
import sys
from importlib import import_module

from windows.engine import SMOKE_TEST


def test_the_engines_smoke_test_passes_without_torch():
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {SMOKE_TEST}"], check=True)


def test_the_frozen_apps_script_imports():
    assert callable(import_module("windows.start_app").start)
