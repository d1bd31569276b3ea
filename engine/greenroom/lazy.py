"""Lazy exports for a package's `__init__.py` (PEP 562), so that importing the package loads none of its modules."""

from collections.abc import Callable, Collection
from importlib import import_module


def lazy_exports(names: Collection[str], *modules: str) -> Callable[[str], object]:
    """A module `__getattr__` that takes each of `names` from the first module that has it. List light modules first."""

    def export(name: str) -> object:
        if name in names:
            for module in map(import_module, modules):
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(name)

    return export
