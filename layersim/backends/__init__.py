"""One file for each library. A library is imported only when one of its backends is called."""

from layersim.backends import (
    fla,
    flash_attn,
    flash_qla,
    flashinfer,
    inductor,
    liger,
    plugins,
    pytorch,
    sgl_kernel,
    vllm,
)
from layersim.backends.base import Backend
from layersim.ops import find_op
from layersim.spec.errors import unknown

__all__ = ["Backend", "backends_for", "find_backend"]

# In the order in which a backend that cannot run is replaced when no preset was asked for.
LIBRARIES = tuple(
    module.LIBRARY
    for module in (vllm, flashinfer, fla, flash_qla, flash_attn, sgl_kernel, liger, inductor, pytorch)
)


def backends_for(op: str) -> dict[str, Backend]:
    """The built-in backends of an op, by name."""
    return {
        backend.name: backend for library in LIBRARIES for backend in library.backends if backend.op == op
    }


def find_backend(op: str, name: str) -> Backend:
    op, name = find_op(op).name, name.strip()
    if ":" in name:
        return plugins.from_target(op, name)
    known = {**plugins.from_entry_points(op), **backends_for(op)}
    try:
        return known.get(name) or known[name.lower().replace("-", "_")]
    except KeyError:
        raise unknown(f"{op} backend", name, [*known, "package.module:function"]) from None
