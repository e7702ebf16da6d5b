"""A digest of the code behind a backend, so that `calibrate` can tell which measurements still hold."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

KERNELS = Path(__file__).parents[1] / "kernels"


@cache
def fingerprint(run: Any) -> str:
    """Covers a backend's `run` and our functions that it calls by name. Comments, layout and types do not count.

    It also covers the files of our kernels that they import, where types do count, since Triton reads them.
    """
    kernels: dict[Path, str] = {}
    found: dict[FunctionType, str] = {}
    pending = list(_entry_points(run))
    while pending:
        if (function := pending.pop()) not in found:
            tree = _bare(ast.parse(textwrap.dedent(inspect.getsource(function))))
            found[function] = ast.unparse(tree)
            pending += _callees(tree, function.__globals__)
            _add_kernels(tree, kernels)
    return digest("\n".join(sorted([*found.values(), *kernels.values()])).encode())


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _entry_points(run: Any) -> Iterator[FunctionType]:
    if inspect.isfunction(run):
        yield inspect.unwrap(run)
    else:  # a compiled reference
        yield from (run.op.reference, *filter(inspect.isfunction, vars(type(run)).values()))


def _bare(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            # The decorators that remain change what is run; the one that registers a backend does not.
            node.decorator_list = [d for d in node.decorator_list if "LIBRARY.backend(" not in ast.unparse(d)]
            node.returns, node.body = None, node.body[1:] if ast.get_docstring(node) else node.body
    return tree


def _add_kernels(tree: ast.Module, found: dict[Path, str]) -> None:
    """Reads the files, because importing them would import Triton."""
    for name in _imports(tree):
        if not name.startswith("layersim.kernels."):
            continue
        path = KERNELS / f"{name.split('.')[2]}.py"
        if path not in found:
            module = ast.parse(path.read_text(encoding="utf-8"))
            for node in ast.walk(module):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    node.body = [line for line in node.body if not _is_docstring(line)]
            found[path] = ast.unparse(module)
            _add_kernels(module, found)


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _callees(tree: ast.Module, names: dict[str, Any]) -> Iterator[FunctionType]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            value = names.get(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = names.get(node.value.id)
            value = getattr(owner, node.attr, None) if inspect.isclass(owner) else None
        else:
            continue
        if inspect.isfunction(value) and value.__module__.startswith("layersim."):
            yield inspect.unwrap(value)
