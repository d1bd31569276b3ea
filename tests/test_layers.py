"""Which parts may load which. Each check imports in a new interpreter, so imports of imports count too."""

import ast
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
QT = {"PySide6", "shiboken6", "greenroom_app"}


def modules_in(folder):
    """The importable names under a package's folder, such as "engine/greenroom/hardware"."""
    paths = [path.relative_to(ROOT).with_suffix("") for path in sorted((ROOT / folder).rglob("*.py"))]
    assert paths
    return [".".join(path.parts[1:]).removesuffix(".__init__") for path in paths if path.name != "__main__"]


def loaded_by(modules):
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return {name.split(".")[0] for name in child.stdout.split()}


def named_in(folder, pattern="**/*.py"):
    """What the source imports anywhere, inside functions too."""
    nodes = [node for path in (ROOT / folder).glob(pattern) for node in ast.walk(ast.parse(path.read_bytes()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.split(".")[0] for name in names}


@pytest.mark.skipif(not find_spec("PySide6"), reason="needs PySide6")
def test_the_app_never_imports_torch():
    assert "torch" not in loaded_by(modules_in("app/greenroom_app")) | named_in("app")


def test_the_engine_never_imports_qt():
    assert not QT & loaded_by(modules_in("engine/greenroom"))
    # The bare `greenroom` command hands over to the app, and only then imports it.
    assert QT & named_in("engine") <= {"greenroom_app"}


def test_probing_planning_and_the_cpu_engine_need_no_torch():
    folders = "hardware", "planner", "hub", "experts", "generation", "embeddings", "server", "cli", "backends/cpu"
    assert "torch" not in loaded_by(name for folder in folders for name in modules_in(f"engine/greenroom/{folder}"))


def test_only_serving_needs_pydantic():
    assert "pydantic" not in loaded_by(
        [*modules_in("engine/greenroom/cli"), *modules_in("engine/greenroom/generation")]
    )


def test_the_set_up_needs_only_the_standard_library():
    own = {path.stem for path in (ROOT / "installer").glob("*.py")}
    assert named_in("installer", "*.py") - own - {"windows"} <= sys.stdlib_module_names


@pytest.mark.parametrize("package", ["greenroom", "greenroom.hub", "greenroom.planner", "greenroom.hardware"])
def test_exports_load_only_when_they_are_used(package):
    assert not {"numpy", "filelock", "psutil"} & loaded_by([package])
    module = import_module(package)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
