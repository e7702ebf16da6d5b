"""Identifies the version of a backend's code, so that `calibrate` can tell which stored times are still valid."""

import ast
import hashlib
import inspect
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from layersim.backends.base import Backend

KERNELS = Path(__file__).parents[1] / "kernels"
OWN_LIBRARY = "triton"


@cache
def fingerprint(backend: Backend, training: bool = False) -> str:
    """A built-in backend's revision, as `r0`. One of our own kernels gets a digest of its files instead.

    Comments and docstrings do not count in that digest. Types do, because Triton reads them.
    """
    if backend.library.name != OWN_LIBRARY:
        return f"r{backend.revision}"
    sources: dict[Path, str] = {}
    _add_kernels(ast.parse(inspect.getsource(backend.runner(training))), sources)
    return digest("\n".join([str(backend.revision), *sorted(sources.values())]).encode())


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _add_kernels(tree: ast.Module, found: dict[Path, str]) -> None:
    """Reads the files, because importing them would import Triton."""
    for name in _imports(tree):
        if not name.startswith("layersim.kernels."):
            continue
        path = _file_of(name)
        if path not in found:
            module = ast.parse(path.read_text(encoding="utf-8"))
            for node in ast.walk(module):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    node.body = [line for line in node.body if not _is_docstring(line)]
            found[path] = ast.unparse(module)
            _add_kernels(module, found)


def _file_of(name: str) -> Path:
    """The file of an imported module, or of the module from which the last part of the name is imported."""
    path = KERNELS.joinpath(*name.split(".")[2:])
    return next(file for file in (path.with_suffix(".py"), path.parent.with_suffix(".py")) if file.is_file())


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
