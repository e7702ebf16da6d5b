"""Everything a block computes, cut where engines fuse. Backends answer these calls."""

from layersim.ops import attention, collectives, conv, dense, gdn, moe, norm, rotary, state
from layersim.ops.base import Op
from layersim.ops.batch import Batch
from layersim.spec.errors import unknown

__all__ = ["COLLECTIVES", "OPS", "Batch", "Op", "find_op"]

OPS: dict[str, Op] = {
    op.name: op
    for op in (
        dense.Embedding(),
        norm.Norm(),
        dense.Linear(),
        conv.Conv(),
        gdn.GdnInputs(),
        state.StateLoad(),
        gdn.Gdn(),
        state.StateStore(),
        norm.GatedNorm(),
        rotary.Rotary(),
        attention.KvCache(),
        attention.Attention(),
        attention.AttentionGate(),
        dense.Swiglu(),
        moe.Route(),
        moe.Moe(),
        moe.MoeSum(),
        dense.LastTokens(),
    )
}
COLLECTIVES: dict[str, Op] = {op.name: op for op in (collectives.AllReduce(), collectives.AllGather())}


def find_op(name: str) -> Op:
    try:
        return OPS[name.strip().lower()]
    except KeyError:
        raise unknown("op", name, OPS) from None
