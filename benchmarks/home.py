"""A data folder for one run. An expert profile that an earlier run had saved would know the prompts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from greenroom.paths import data_home, kernels_folder


@contextmanager
def fresh_home() -> Iterator[Path]:
    """It shares the compiled kernels and the measured speeds with the present one."""
    kernels_folder().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as folder:
        for shared in kernels_folder(), data_home() / "speeds.json":
            (Path(folder) / shared.name).symlink_to(shared)
        yield Path(folder)
