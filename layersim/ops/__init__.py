"""Everything that a block computes, divided into ops where engines divide their kernels. Backends run the ops."""

from importlib import import_module
from pkgutil import walk_packages

from layersim.ops.base import DEFINED, Op
from layersim.ops.batch import Batch
from layersim.ops.collectives import Collective
from layersim.spec.errors import LayersimError, unknown
from layersim.spec.merged_ops import MERGED

__all__ = ["COLLECTIVES", "OPS", "Batch", "Op", "find_op"]

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)

# In alphabetical order, with each op's variants right after it.
_ALL = sorted((kind() for kind in DEFINED), key=lambda op: (op.family, op.variant_of, op.name))
OPS: dict[str, Op] = {op.name: op for op in _ALL if not isinstance(op, Collective)}
COLLECTIVES = {op.name: op for op in _ALL if isinstance(op, Collective)}


def find_op(name: str) -> Op:
    key = name.strip().lower()
    if merged := MERGED.get(key):
        raise LayersimError(f"there is no op {key}; use {merged.op}, which has the option {merged.option}")
    if key not in OPS:
        raise unknown("op", name, OPS)
    return OPS[key]
