"""The project's `.venv`. Each step records what it was made from, and runs again only when that changes."""

import hashlib
import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path

import system_packages
import torch_build
from console import SetupError, ask, run, say

RECORD_FORMAT = 1
DOWNLOAD_FAILED = (
    "Installing {} failed; the messages above say why. Check the connection and the free disk space, then run this "
    "again. Behind a firewall, set HTTPS_PROXY, or PIP_INDEX_URL to a mirror."
)


class Environment:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".venv"
        self.lock = root / "installer" / "requirements.lock"
        self.record_file = self.folder / "greenroom-setup.json"
        self.record = self._read_record()
        self.changed = False

    def program(self, name: str) -> Path:
        return self.folder / "Scripts" / f"{name}.exe" if sys.platform == "win32" else self.folder / "bin" / name

    def prepare(self, groups: Iterable[str]) -> None:
        """Bring everything up to date, with these of pyproject.toml's dependency groups."""
        project = tomllib.loads((self.root / "pyproject.toml").read_text(encoding="utf-8-sig"))
        lock = self.lock.read_text(encoding="utf-8-sig")
        sources = self._source_digest()
        # A missing compiler is better named before the downloads than after them.
        compiler = system_packages.require_compiler() if self.record.get("greenroom") != sources else ""
        self._step("venv", "made", self._create)

        version = re.findall(r"^torch==(\S+)", lock, re.MULTILINE)[0]
        # The CUDA build runs on the CPU too, so it stays when the GPU is away for a while.
        build = torch_build.CUDA if torch_build.CUDA in self.record.get("torch", "") else torch_build.wanted_build()
        self._step("torch", f"{version}+{build}", lambda: self._install_torch(version, build))

        def install(name: str, needs: list[str]) -> None:
            self._step(name, _digest([lock, build, *needs]), lambda: self._install_locked(name, needs))

        install("runtime", project["project"]["dependencies"])
        for group in ("build", *groups):
            install(group, project["dependency-groups"][group])
        self._step("greenroom", sources, lambda: self._install_project(compiler))

    def _step(self, name: str, made_from: str, action: Callable[[], None]) -> None:
        if self.record.get(name) == made_from:
            return
        self.changed = True
        if self.record.pop(name, None):  # an interrupted step must not count as its earlier self
            self._write_record()
        action()
        self.record[name] = made_from
        self._write_record()

    def _read_record(self) -> dict[str, str]:
        try:
            stored = json.loads(self.record_file.read_bytes())
            return dict(stored["steps"]) if stored["format"] == RECORD_FORMAT and self._python_runs() else {}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def _write_record(self) -> None:
        self.record_file.write_text(json.dumps({"format": RECORD_FORMAT, "steps": self.record}), encoding="utf-8")

    def _python_runs(self) -> bool:
        return ask([self.program("python"), "-S", "-c", ""]) is not None

    def _source_digest(self) -> str:
        """What the editable install holds: the built library, the kernel sources and the place of each module."""
        built = [self.root / "pyproject.toml", self.root / "CMakeLists.txt", *sorted(self.root.glob("native/**/*"))]
        modules = sorted(path for package in ("engine", "app") for path in self.root.glob(f"{package}/**/*.py"))
        contents = (hashlib.sha256(path.read_bytes()).hexdigest() for path in built if path.is_file())
        return _digest([*map(str, built + modules), *contents])

    def _create(self) -> None:
        if ask([self.program("python"), "-m", "pip", "--version"]):
            return
        if self.folder.is_dir() and any(self.folder.iterdir()) and not (self.folder / "pyvenv.cfg").exists():
            raise SetupError(f"{self.folder} is not a virtual environment. Move it away, then run this again.")
        system_packages.require_venv()
        say(f"Creating {self.folder}...")
        failure = f"{self.folder} could not be created. Check that you may write there, and that the disk has room."
        run([sys.executable, "-m", "venv", "--clear", self.folder], failure)

    def _install_torch(self, version: str, build: str) -> None:
        say(f"Installing torch {version}, the {'CPU' if build == torch_build.CPU else 'CUDA'} build...")
        listing = ask([self.program("python"), "-m", "pip", "index", "versions", "torch"], timeout=None)
        if listing is None:
            raise SetupError(
                "pip's package index cannot be reached, or has no torch for this system. Check the connection, "
                "then run this again. Behind a firewall, set HTTPS_PROXY, or PIP_INDEX_URL to a mirror."
            )
        wanted = torch_build.pip_arguments(version, build, sys.platform, torch_build.offered_versions(listing))
        # What torch depends on comes with the runtime packages, from pip's own sources and at the locked versions.
        self._pip_install(["--no-deps", *wanted], DOWNLOAD_FAILED.format("torch"))

    def _install_locked(self, name: str, needs: list[str]) -> None:
        say(f"Installing the {name} packages...")
        arguments = ["--only-binary", ":all:", "--constraint", str(self.lock), *needs]
        self._pip_install(arguments, DOWNLOAD_FAILED.format(f"the {name} packages"))

    def _install_project(self, compiler: str) -> None:
        say("Building the native library...")
        path = os.pathsep.join((str(self.program("python").parent), os.environ.get("PATH", "")))
        env = {**os.environ, "PATH": path, "CC": compiler, "CMAKE_GENERATOR": "Ninja"}
        failure = (
            "Building the native library failed; the messages above say why. "
            f"Close Greenroom if it is running, delete {self.root / 'build'}, then run this again."
        )
        self._pip_install(["--quiet", "--no-build-isolation", "--no-deps", "--editable", str(self.root)], failure, env)

    def _pip_install(self, arguments: list[str], failure: str, env: dict[str, str] | None = None) -> None:
        # Python compiles the few modules that are used when it first imports them.
        options = ["--disable-pip-version-check", "--no-compile", *([] if sys.stderr.isatty() else ["--quiet"])]
        run([self.program("python"), "-m", "pip", "install", *options, *arguments], failure, env)


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(list(texts)).encode()).hexdigest()
