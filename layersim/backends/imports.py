"""Checks an adapter's imports against the installed files. Importing a library instead would take seconds."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any


@cache
def missing_import(function: Callable[..., Any], package: str) -> str | None:
    """The first name that the function, or a helper that it names, would fail to import.

    Besides `from x import y`, it reads calls such as `load("package.old", "package.new")`, which need one of them.
    """
    functions = [inspect.unwrap(function)]
    for each in filter(inspect.isfunction, functions):
        for node in ast.walk(_syntax(each)):
            if isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                if missing := next((name for name in names if not _provides(name)), None):
                    return missing
            elif isinstance(node, ast.Call):
                texts = (str(arg.value) for arg in node.args if isinstance(arg, ast.Constant))
                if (modules := [t for t in texts if t.startswith(f"{package}.")]) and not any(map(is_module, modules)):
                    return modules[0]
            elif isinstance(node, ast.Name) and callable(helper := each.__globals__.get(node.id)):
                helper = inspect.unwrap(helper)
                if str(helper.__module__).startswith("layersim.backends.") and helper not in functions:
                    functions.append(helper)
    return None


@cache
def _syntax(function: Callable[..., Any]) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def _paths(name: str) -> list[Path]:
    """Where a module of this name would be, without its suffix."""
    top, *parts = name.split(".")
    spec = util.find_spec(top)
    return [Path(folder, *parts) for folder in (spec and spec.submodule_search_locations) or ()]


def is_module(name: str) -> bool:
    return any(path.is_dir() or path.with_suffix(".py").is_file() for path in _paths(name))


def _provides(name: str) -> bool:
    """Whether this is a module, or a name that its module's source mentions or could take from elsewhere."""
    module, _, last = name.rpartition(".")
    mention = re.compile(rf"\b{last}\b|import \*|\ndef __getattr__".encode())
    files = (file for path in _paths(module) for file in (path / "__init__.py", path.with_suffix(".py")))
    return is_module(name) or any(file.is_file() and mention.search(file.read_bytes()) for file in files)


def skip_init(package: str) -> None:
    """Lets the package's modules be imported without running its `__init__.py`."""
    if package not in sys.modules and (spec := util.find_spec(package)):
        sys.modules[package] = util.module_from_spec(spec)
