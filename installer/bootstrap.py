"""Sets Greenroom up in `.venv` and starts it. It needs only Python's standard library.

    python installer/bootstrap.py                  the app; with no display, a chat in the terminal
    python installer/bootstrap.py ARGUMENTS        `greenroom ARGUMENTS`
    python installer/bootstrap.py test [OPTIONS]   all tests on several cores, or pytest with these options

This file alone must run on older and newer Pythons, so that it can look for one that the locked packages support.
"""

import subprocess
import sys
from pathlib import Path

SUPPORTED_MINORS = (13, 12, 11)


def run_with_another_python() -> int:
    for minor in SUPPORTED_MINORS:
        python = ["py", f"-3.{minor}"] if sys.platform == "win32" else [f"python3.{minor}"]
        check = f"import sys; sys.exit(sys.version_info[1] != {minor})"
        try:
            found = subprocess.run([*python, "-c", check], capture_output=True).returncode == 0
        except OSError:
            continue
        if found:
            return subprocess.run([*python, __file__, *sys.argv[1:]]).returncode
    remedy = "winget install Python.Python.3.13" if sys.platform == "win32" else "your package manager or python.org"
    print(
        f"Greenroom needs Python 3.11, 3.12 or 3.13, and this is {sys.version.split()[0]}. "
        f"Install one ({remedy}), then run this again.",
        file=sys.stderr,
    )
    return 2


def main() -> int:
    if sys.version_info[1] not in SUPPORTED_MINORS:
        return run_with_another_python()
    import launch

    return launch.main(Path(__file__).resolve().parent.parent, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
