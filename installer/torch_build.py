"""Which build of torch suits this PC, and where pip finds it."""

import re
from collections.abc import Collection

from console import ask, say

PYTORCH_INDEX = "https://download.pytorch.org/whl/"
CPU, CUDA = "cpu", "cu130"
OLDEST_DRIVER = 580  # for CUDA 13
OLDEST_CAPABILITY = 7.5


def wanted_build() -> str:
    """The CUDA build takes gigabytes, so it is only for a GPU and a driver that can run it."""
    listing = ask(["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"], timeout=20)
    gpus = re.findall(r"^(\d+\.\d+), *(\d+)", listing or "", re.MULTILINE)
    drivers = [int(driver) for capability, driver in gpus if float(capability) >= OLDEST_CAPABILITY]
    if drivers and drivers[0] >= OLDEST_DRIVER:
        return CUDA
    if drivers:
        say(f"NVIDIA driver {drivers[0]} is too old, so the CPU is used. The GPU needs {OLDEST_DRIVER} or newer.")
    return CPU


def pip_arguments(version: str, build: str, platform: str, offered: Collection[str]) -> list[str]:
    """How to ask for a build, given the versions `offered` by pip's own sources, which come first."""
    labelled = f"{version}+{build}"
    # PyPI's files carry no label: they are the CUDA build on Linux and the CPU build on Windows.
    unlabelled_build = CUDA if platform == "linux" else CPU
    if labelled in offered:
        return [f"torch=={labelled}"]
    if build == unlabelled_build and version in offered:
        return [f"torch==={version}"]  # `==` would also take any labelled build
    return [f"torch=={labelled}", "--index-url", PYTORCH_INDEX + build]


def offered_versions(listing: str) -> list[str]:
    """From what `pip index versions` prints."""
    found = re.search(r"^Available versions: (.*)$", listing, re.MULTILINE)
    return found[1].strip().split(", ") if found else []
