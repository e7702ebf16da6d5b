"""Everything a block computes, cut where engines fuse. Backends answer these calls."""

from layersim.ops import (
    activation,
    adaptive_norm,
    attention,
    collectives,
    conv,
    dense,
    fused_fp8,
    gdn,
    gemm_fp8,
    moe,
    norm,
    open_attention,
    padded,
    quantize,
    rotary,
    state,
)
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
        quantize.Quantize(),
        gemm_fp8.LinearFp8(),
        gemm_fp8.MoeFp8(),
        fused_fp8.NormFp8(),
        fused_fp8.SwigluFp8(),
        fused_fp8.GatedNormFp8(),
        fused_fp8.AttentionGateFp8(),
        dense.LinearBias(),
        adaptive_norm.AdaptiveNorm(),
        activation.Gelu(),
        activation.Silu(),
        open_attention.OpenAttention(),
        open_attention.Concat(),
        padded.PaddedNorm(),
        padded.PaddedSwiglu(),
        padded.PaddedGelu(),
        padded.PaddedQuantize(),
    )
}
COLLECTIVES: dict[str, Op] = {op.name: op for op in (collectives.AllReduce(), collectives.AllGather())}


def find_op(name: str) -> Op:
    try:
        return OPS[name.strip().lower()]
    except KeyError:
        raise unknown("op", name, OPS) from None
