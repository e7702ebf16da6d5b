"""Everything a block computes, cut where engines fuse. Backends answer these calls."""

from layersim.ops import (
    activation,
    adaptive_norm,
    attention,
    collectives,
    comba,
    conv,
    conv_bias,
    dense,
    dplr,
    fresh,
    fused_fp8,
    gdn,
    gdn_l2,
    gemm_fp8,
    kda,
    loss,
    mixer_norms,
    moe,
    norm,
    open_attention,
    padded,
    quantize,
    rotary,
    rwkv,
    separate,
    ssd,
    state,
    ungated,
    updating,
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
        gemm_fp8.MoeSummed(),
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
        conv_bias.ConvBias(),
        ssd.Ssd(),
        mixer_norms.GroupSquares(),
        mixer_norms.GroupNorm(),
        gdn_l2.GdnL2(),
        kda.Kda(),
        comba.CombaInputs(),
        comba.Comba(),
        mixer_norms.SigmoidNorm(),
        rwkv.TokenShift(),
        rwkv.TokenMix(),
        rwkv.Squash(),
        rwkv.DplrInputs(),
        dplr.Dplr(),
        rwkv.DplrNorm(),
        ungated.Relu2(),
        ungated.RouteSigmoid(),
        ungated.MoeRelu2(),
        ungated.MoeAdd(),
        fresh.Lookup(),
        fresh.FreshConv(),
        fresh.FreshShift(),
        separate.RowConv(),
        separate.RowGdnInputs(),
        separate.RowGdn(),
        separate.SwigluPair(),
        loss.Loss(),
        updating.Optimizer(),
        updating.Autograd(),
        updating.Accumulate(),
    )
}
COLLECTIVES: dict[str, Op] = {op.name: op for op in (collectives.AllReduce(), collectives.AllGather())}


def find_op(name: str) -> Op:
    try:
        return OPS[name.strip().lower()]
    except KeyError:
        raise unknown("op", name, OPS) from None
