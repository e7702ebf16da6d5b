"""One file for each library. A library is imported only when one of its backends is called."""

from functools import cache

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
    triton,
    vllm,
)
from layersim.backends.base import Backend
from layersim.ops import find_op
from layersim.spec.errors import unknown

__all__ = ["Backend", "backends_for", "find_backend"]

# In the order in which a backend that cannot run is replaced when no preset was asked for.
# Ours come after PyTorch, which can run every op, so that they never stand in for another.
LIBRARIES = tuple(
    module.LIBRARY
    for module in (vllm, flashinfer, fla, flash_qla, flash_attn, sgl_kernel, liger, inductor, pytorch, triton)
)


def backends_for(op: str, with_plugins: bool = False) -> dict[str, Backend]:
    """An op's backends by name. An entry point cannot take a built-in backend's name."""
    built_in = {b.name: b for library in LIBRARIES for b in library.backends if b.op == op}
    return plugins.from_entry_points(op) | built_in if with_plugins else built_in


@cache
def find_backend(op: str, name: str) -> Backend:
    op, name = find_op(op).name, name.strip()
    if ":" in name:
        return plugins.from_target(op, name)
    for with_plugins in (False, True):  # reading the entry points takes longer than an estimate
        known = backends_for(op, with_plugins)
        if found := known.get(name) or known.get(name.lower().replace("-", "_")):
            return found
    raise unknown(f"{op} backend", name, [*known, "package.module:function"])
