"""Users' own kernels: `package.module:function`, or an entry point. Their code is imported only when called."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from inspect import signature
from operator import attrgetter
from pathlib import Path
from typing import Any

from layersim.backends.base import Backend, Library
from layersim.backends.fingerprint import digest
from layersim.ops import OPS
from layersim.spec.errors import LayersimError, listing

ENTRY_POINT_GROUP = "layersim.backends"
TARGET = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
SOURCES = (".py", ".so", ".cu", ".cuh", ".cpp", ".h", ".hpp")
LIBRARY = Library("plugin", (), runs_on_cpu=True)
_imported: dict[str, int | None] = {}


class WrongArguments(LayersimError):
    """A user's function cannot take the arguments of a call."""


class Target:
    def __init__(self, op: str, path: str) -> None:
        self.op, self.path = op, path

    def __call__(self, *args: Any) -> Any:
        function = _resolve(self.path)
        try:
            return function(*args)
        except (TypeError, AttributeError) as error:
            op, inside = OPS[self.op], error.__traceback__ and error.__traceback__.tb_next
            options = listing(op.options_set(op.shape(*args)), "and") if op.case(op.shape(*args)) else ""
            # An option either adds an argument, or passes None in place of one.
            if options and (not inside or "NoneType" in str(error)):
                raise WrongArguments(
                    f"{self.path} cannot take {op.name}'s option {options} ({error}); write it for the arguments "
                    f"{', '.join(signature(op.reference).parameters)}, as in that op's reference"
                ) from None
            if inside:
                raise
            count = f"{len(args)} argument{'s' * (len(args) != 1)}"
            raise WrongArguments(f"{self.path} cannot take the op's {count}: {error}") from None


@cache
def _resolve(path: str) -> Callable[..., Any]:
    importlib.invalidate_caches()
    before = set(sys.modules)
    module, _, name = path.partition(":")
    try:
        return _find(module, name)
    finally:
        files = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in set(sys.modules) - before)
        _imported.update((file, _stamp(file)) for file in files if isinstance(file, str))


def _find(module_name: str, name: str) -> Callable[..., Any]:
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # one that the module itself imports
            raise
        way_out = "leave out .py" if module_name.endswith(".py") else "install it, or run from the folder that holds it"
        raise LayersimError(f"there is no module {module_name}; {way_out}") from None
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise LayersimError(f"{module_name} has no {name}") from None


def _stamp(file: str) -> int | None:
    return os.stat(file).st_mtime_ns if os.path.exists(file) else None


def edited_since_import() -> bool:
    """Whether this process would time an earlier version of a user's code."""
    return any(_stamp(file) != stamp for file, stamp in _imported.items())


def source_digest(target: Target) -> str:
    """Covers the loaded files of the function's top-level package. It imports them, so it belongs in a worker."""
    names = target.path.partition(":")[0], getattr(_resolve(target.path), "__module__", None) or ""
    packages = {name.partition(".")[0] for name in names}
    modules = [sys.modules[name] for name in sorted(sys.modules) if name.partition(".")[0] in packages]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return digest(b"".join(Path(file).read_bytes() for file in files if isinstance(file, str) and os.path.isfile(file)))


def folder_stamp(target: Target) -> str | None:
    """Changes with any source file in the function's top-level package, or beside its module. Nothing is imported."""
    name = target.path.partition(":")[0].partition(".")[0]
    try:
        spec = find_spec(name) or PathFinder.find_spec(name, [os.getcwd()])
        if spec and spec.submodule_search_locations:
            files = [file for folder in spec.submodule_search_locations for file in Path(folder).rglob("*")]
        elif spec and spec.origin and spec.has_location:
            files = list(Path(spec.origin).parent.iterdir())
        else:
            return None
    except (OSError, ValueError):
        return None
    return digest(repr([(file, _stamp(str(file))) for file in sorted(files) if file.suffix in SOURCES]).encode())


def is_plugin(backend: Backend) -> bool:
    return isinstance(backend.run, Target)


def from_target(op: str, path: str) -> Backend:
    if not TARGET.fullmatch(path):
        raise LayersimError(f"{op} backend {path!r} is not of the form package.module:function")
    return _backend(op, path, LIBRARY, path)


def _backend(op: str, name: str, library: Library, path: str) -> Backend:
    return Backend(op, name, library, Target(op, path), options=tuple(OPS[op].options), sensitive=True, trains=True)


@cache
def from_entry_points(op: str) -> dict[str, Backend]:
    """Entry points are named `OP.NAME`."""
    found = {}
    for point in _entry_points():
        point_op, _, name = point.name.partition(".")
        if point_op == op and name:
            library = Library(name, (point.dist.name,) if point.dist else (), runs_on_cpu=True)
            found[name] = _backend(op, name, library, f"{point.module}:{point.attr}")
    return found


@cache
def _entry_points() -> metadata.EntryPoints:
    return metadata.entry_points(group=ENTRY_POINT_GROUP)
