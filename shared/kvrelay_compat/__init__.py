"""Keeps the Python names of release 0.1.0 importable, so that the live code need not.

`names.py` says where each has gone. Those whose arguments have changed too have adapters beside it.
Importing this package adds the names, so `kvrelay` and `kvrelay_kernels` import it first of all.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType

from kvrelay_compat.names import ATTRIBUTES, MOVED, REST


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MOVED and name not in ATTRIBUTES:
            return None
        # An upgrade may leave an old package's folder behind, which has no origin.
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _LiveModuleLoader(name, spec.origin)
            return spec
        is_package = any(each.startswith(f"{name}.") for each in MOVED)
        return ModuleSpec(name, _OldModuleLoader(), is_package=is_package)


class _LiveModuleLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)
        for owner, renamed in ATTRIBUTES.get(module.__name__, {}).items():
            for old, new in renamed.items():
                setattr(getattr(module, owner), old, property(attrgetter(new)))


class _OldModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        _add_old_names(module)


def _add_old_names(module: ModuleType) -> None:
    """Each is looked up when it is first asked for, so none imports anything before then."""
    moved = MOVED.get(module.__name__, {})

    def find(name: str) -> object:
        if name == "__all__" and REST in moved:  # for `from module import *`
            names = *dir(import_module(moved[REST])), *moved.keys() - {REST}
            return [each for each in names if not each.startswith("_")]
        if name.startswith("__") or not (target := moved.get(name, moved.get(REST))):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home, _, new_name = target.partition(":")
        return getattr(import_module(home), new_name or name)

    vars(module)["__getattr__"] = find


sys.meta_path.insert(0, _Finder())
