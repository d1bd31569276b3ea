"""Builds dist/Greenroom-Setup-VERSION.exe, on Windows or through Wine on Linux: `python installer/build_windows.py`."""

import argparse
import re
import shutil
import sys
from pathlib import Path

from console import SetupError, say
from windows import engine
from windows.host import NATIVE, Host, windows_host
from windows.notices import write_notices
from windows.tools import HERE, PROJECT, ROOT, VERSION, Tools

WORK = ROOT / "build" / "windows"
FILES = WORK / "files"
LIST_HEADING = "Greenroom's files, format 1"  # chores.c reads the list


def build() -> Path:
    tools = Tools(ROOT / "build" / "windows-tools")
    if WORK.exists():
        shutil.rmtree(WORK)
    python = WORK / "python"
    say("Fetching Python for Windows...")
    engine.fetch_python(tools, python)
    say("Building the native library...")
    wheel = engine.build_wheel(tools, WORK)
    with windows_host(WORK / "wine", python) as host:
        say("Freezing the app...")
        freeze(tools, host, python, wheel)
        say("Laying out the engine...")
        engine.lay_out(tools, python, wheel, FILES / "engine")
        engine.try_out(host, FILES / "engine")
    build_programs(tools)
    write_notices(python, FILES / "engine", FILES / "licenses")
    say("Compressing...")
    return wrap(tools, VERSION, ROOT / "dist")


def freeze(tools: Tools, host: Host, python: Path, wheel: Path) -> None:
    wanted = [wheel, *PROJECT["dependency-groups"]["freeze"]]
    tools.install(python / "Lib" / "site-packages", wanted, ["torch", "nvidia-cuda-nvrtc"])
    icon = ROOT / "app" / "greenroom_app" / "resources" / "icon.svg"
    places = "--workpath", WORK / "freezing", "--distpath", WORK
    host.run([python / "python.exe", "-I", HERE / "artwork.py", icon, WORK], "The icon could not be drawn.")
    host.run(
        [python / "python.exe", "-I", "-m", "PyInstaller", "--log-level=WARN", *places, HERE / "greenroom.spec"],
        "PyInstaller failed; the messages above say why.",
    )


def build_programs(tools: Tools) -> None:
    folder = WORK / "programs"
    values = f"-DVERSION={VERSION}", f"-DICON={(WORK / 'icon.ico').as_posix()}"
    tools.run("cmake", "-S", HERE, "-B", folder, "--toolchain", HERE / "mingw.cmake", "--log-level=WARNING", *values)
    tools.run("cmake", "--build", folder)
    (FILES / "bin").mkdir()
    shutil.copy2(folder / "greenroom.exe", FILES / "bin")


def file_list(folder: Path) -> str:
    """What an uninstallation removes. A folder ends in a backslash, and follows all that it holds."""
    paths = sorted(folder.rglob("*"), reverse=True)
    lines = ("\\".join(path.relative_to(folder).parts) + "\\" * path.is_dir() for path in paths)
    return "\n".join([LIST_HEADING, *lines]) + "\n"


def wrap(tools: Tools, version: str, folder: Path) -> Path:
    (WORK / "installed-files.txt").write_text(file_list(FILES), encoding="utf-16", newline="\r\n")
    partial, target = WORK / "partial.exe", folder / f"Greenroom-Setup-{version}.exe"
    values = {
        "VERSION": version,
        "RELEASE": ".".join(re.findall(r"\d+", version)[:3]),
        # NSIS for Windows comes without the 64-bit form, and a 64-bit Wine runs no other.
        "TARGET": "x86-unicode" if NATIVE else "amd64-unicode",
        "FILES": FILES,
        "WORK": WORK,
        "SIZE_KB": sum(path.stat().st_size for path in FILES.rglob("*") if path.is_file()) // 1024,
        "OUTPUT": partial,
    }
    tools.run(
        "makensis", "-V2", "-WX", *(f"-D{name}={value}" for name, value in values.items()), HERE / "installer.nsi"
    )
    folder.mkdir(exist_ok=True)
    return partial.replace(target)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        installer = build()
    except (SetupError, OSError) as error:
        say(str(error))
        return 2
    say(f"Built {installer.stat().st_size / 1e6:.0f} MB:")
    print(installer)
    return 0


if __name__ == "__main__":
    sys.exit(main())
