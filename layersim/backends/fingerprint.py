"""A digest of the code behind a backend, so that `calibrate` can tell which measurements still hold."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache
from types import FunctionType
from typing import Any


@cache
def fingerprint(run: Any) -> str:
    """Covers a backend's `run` and our functions that it calls by name. Comments, layout and types do not count."""
    found: dict[FunctionType, str] = {}
    pending = list(_entry_points(run))
    while pending:
        if (function := pending.pop()) not in found:
            tree = _bare(ast.parse(textwrap.dedent(inspect.getsource(function))))
            found[function] = ast.unparse(tree)
            pending += _callees(tree, function.__globals__)
    return digest("\n".join(sorted(found.values())).encode())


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
            node.decorator_list = [d for d in node.decorator_list if not ast.unparse(d).startswith("LIBRARY.")]
            node.returns, node.body = None, node.body[1:] if ast.get_docstring(node) else node.body
    return tree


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
