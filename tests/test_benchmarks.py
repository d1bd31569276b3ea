"""Most benchmarks need a GPU or a large file, so nothing else would notice one that a rename has broken."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODULES = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sorted(ROOT.glob("benchmarks/**/*.py"))]
PEERS = {"freetoken", "llama_cpp"}


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_imports(name):
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        pytest.skip(f"needs {error.name}")
