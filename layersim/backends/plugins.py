"""Users' own kernels: `package.module:function`, or an entry point. Their code is imported only when called."""

import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from layersim.backends.base import Backend, Library
from layersim.backends.fingerprint import digest
from layersim.spec.errors import LayersimError

ENTRY_POINT_GROUP = "layersim.backends"
TARGET = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
LIBRARY = Library("plugin", (), runs_on_cpu=True)
_imported: dict[str, int | None] = {}


class Target:
    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, *args: Any) -> Any:
        return _resolve(self.path)(*args)


@cache
def _resolve(path: str) -> Callable[..., Any]:
    importlib.invalidate_caches()
    before = set(sys.modules)
    function = pkgutil.resolve_name(path)
    files = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in set(sys.modules) - before)
    _imported.update((file, _stamp(file)) for file in files if isinstance(file, str))
    return function


def _stamp(file: str) -> int | None:
    return os.stat(file).st_mtime_ns if os.path.exists(file) else None


def edited_since_import() -> bool:
    """Whether this process would time an earlier version of a user's code."""
    return any(_stamp(file) != stamp for file, stamp in _imported.items())


def source_digest(target: Target) -> str:
    """Imports the user's code, so it belongs in a worker. Covers the file that defines the function."""
    _resolve(target.path)
    file = sys.modules[target.path.partition(":")[0]].__file__
    return digest(Path(file).read_bytes() if file else b"")


def is_plugin(backend: Backend) -> bool:
    return isinstance(backend.run, Target)


def from_target(op: str, path: str) -> Backend:
    if not TARGET.fullmatch(path):
        raise LayersimError(f"{op} backend {path!r} is not of the form package.module:function")
    return Backend(op, path, LIBRARY, Target(path), sensitive=True)


@cache
def from_entry_points(op: str) -> dict[str, Backend]:
    """Entry points are named `OP.NAME`."""
    found = {}
    for point in _entry_points():
        point_op, _, name = point.name.partition(".")
        if point_op == op and name:
            library = Library(name, (point.dist.name,) if point.dist else (), runs_on_cpu=True)
            found[name] = Backend(op, name, library, Target(f"{point.module}:{point.attr}"), sensitive=True)
    return found


@cache
def _entry_points() -> metadata.EntryPoints:
    return metadata.entry_points(group=ENTRY_POINT_GROUP)
