"""Imports a module of ours right after another package's, without importing that package for its sake."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _follow(leader: str, follower: str) -> None:
    try:
        importlib.import_module(follower)
    except (ImportError, AttributeError) as error:  # Neither package may fail for the other's version.
        warnings.warn(f"nullskip cannot work with this version of {leader.partition('.')[0]}: {error}", stacklevel=1)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, follower: str) -> None:
        self._loader, self._follower = loader, follower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _follow(module.__name__, self._follower)


class _Finder:
    def __init__(self, leader: str, follower: str) -> None:
        self._leader, self._follower = leader, follower

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._leader:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _Loader(spec.loader, self._follower)
                return spec  # type: ignore[no-any-return]
        return None


def after_import(leader: str, follower: str) -> None:
    """Imports `follower` now if `leader` is imported, and otherwise when it is."""
    if leader in sys.modules:
        _follow(leader, follower)
    else:
        sys.meta_path.insert(0, _Finder(leader, follower))
