"""fla's convolution, norms, activations and loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.backends.fla.library import LIBRARY
from layersim.backends.limits import WHOLE_GROUPS, at_most
from layersim.backends.shared import norm_then_rotate
from layersim.backends.tuning import Lengths, tuned_at
from layersim.ops.batch import Batch
from layersim.ops.gdn import split_heads
from layersim.ops.loss import NO_TARGET
from layersim.ops.norm import norm_scale
from layersim.ops.scan import L2_EPS
from layersim.spec.calls import Shape

WIDEST_TILED_ROW = 512
"""Up to this width, fla's norms take several rows at once and are tuned for each range of row counts."""


def _norm_range(shape: Shape) -> list[Lengths]:
    """The length to tune at. fla's ranges end at 2,048 rows and at each doubling of that."""
    return [(max(2048, 1 << (shape.tokens - 1).bit_length()),)] if shape["hidden"] <= WIDEST_TILED_ROW else []


def _gated_norm_range(shape: Shape) -> list[Lengths]:
    """The length to tune at. fla's ranges end at the multiples of 65,536 rows, and each head of a token is a row."""
    rows = -(-shape.tokens * shape["heads"] // 2**16) * 2**16
    return [(rows // shape["heads"],)] if shape["dim"] <= WIDEST_TILED_ROW else []


@LIBRARY.backend("gdn_inputs", "l2norm_fwd_kernel", trains=True)
@tuned_at("gdn_inputs")
def gdn_inputs(
    qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
) -> tuple[Tensor, ...]:
    from fla.modules.norm.l2norm import l2norm
    from fla.ops.gated_delta_rule.gate import fused_gdn_gate

    q, k, v = (x.contiguous() for x in split_heads(qkv, key_heads, key_dim, len(a_log)))
    b, a = ba.chunk(2, dim=1)
    log_decay = fused_gdn_gate(a.contiguous(), a_log, dt_bias)
    return l2norm(q, L2_EPS), l2norm(k, L2_EPS), v, log_decay, b.float().sigmoid()


@LIBRARY.backend("conv", "causal_conv1d_fwd_kernel", options=("bias", "no_cache", "halo"), trains=True)
@tuned_at("conv")
def conv(
    x: Tensor,
    weight: Tensor,
    cache: Tensor | None,
    batch: Batch,
    bias: Tensor | None = None,
    halo: Tensor | None = None,
) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    if cache is None:
        before = None if halo is None else F.pad(halo.mT, (1, 0))
        out, _ = causal_conv1d(
            x[None], weight, bias, initial_state=before, activation="silu", cu_seqlens=batch.cu_seqlens
        )
        # The backward pass of indexing would fill and copy, and that of `squeeze` is a view.
        return out.squeeze(0)
    # fla's state is [sequences, channels, width], with one column that it never reads.
    before = F.pad(cache[batch.slots].mT * batch.continues[:, None, None], (1, 0))
    out, after = causal_conv1d(
        x[None],
        weight,
        bias,
        initial_state=before,
        output_final_state=True,
        activation="silu",
        cu_seqlens=batch.cu_seqlens,
    )
    cache[batch.slots] = after.detach()[..., 1:].mT
    return out[0]


@LIBRARY.backend("row_conv", "causal_conv1d_fwd_kernel", trains=True)
def row_conv(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
    return batch.in_rows(conv(x, weight, None, batch, bias))


@LIBRARY.backend("norm", "layer_norm_fwd_kernel", trains=True)
@tuned_at("norm", then=_norm_range)
def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    from fla.modules.norm.layernorm import rms_norm

    scale = norm_scale(weight, True) if zero_centered else weight
    if residual is None:
        return rms_norm(x, scale, None, eps=eps), x
    return rms_norm(x, scale, None, residual=residual, eps=eps, prenorm=True)


@LIBRARY.backend("gated_norm", "layer_norm_gated_fwd_kernel", options=("sigmoid",), trains=True)
@tuned_at("gated_norm", then=_gated_norm_range)
def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float, sigmoid: bool = False) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, z, weight, None, eps=eps, **({"activation": "sigmoid"} if sigmoid else {})).flatten(1)


@LIBRARY.backend("group_norm", "layer_norm_fwd_kernel_group", limits=WHOLE_GROUPS, trains=True)
def group_norm(x: Tensor, z: Tensor, mean_square: None, weight: Tensor, groups: int, eps: float) -> Tensor:
    from fla.modules.norm.layernorm_gated import rmsnorm_fn

    return rmsnorm_fn(x, weight, None, z=z, eps=eps, group_size=x.shape[1] // groups, norm_before_gate=False)


@LIBRARY.backend("swiglu", "swiglu_fwd_kernel", trains=True)
@tuned_at("swiglu")
def swiglu(gate_up: Tensor) -> Tensor:
    from fla.modules.activations import swiglu

    return swiglu(*gate_up.chunk(2, dim=1))


@LIBRARY.backend("swiglu_pair", "swiglu_fwd_kernel", trains=True)
@tuned_at("swiglu_pair")
def swiglu_pair(gate: Tensor, up: Tensor) -> Tensor:
    from fla.modules.activations import swiglu

    return swiglu(gate, up)


@LIBRARY.backend("rotary", "rotary_embedding", limits=(at_most("head_dim", 256),))
def rotary(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    from fla.modules.rotary import rotary_embedding

    def rotate(q: Tensor, k: Tensor, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (half.contiguous() for half in torch.index_select(table, 0, positions).chunk(2, dim=1))
        q, k = (rotary_embedding(x.contiguous()[None], cos, sin, inplace=True)[0] for x in (q, k))
        return q, k

    return norm_then_rotate(norm, rotate, *args)


@LIBRARY.backend(
    "loss",
    "cross_entropy_fwd_kernel",
    "cross_entropy_bwd_kernel",
    caveat="fla's loss makes its gradients in the forward pass, and is set to sum the weight's in bf16",
    early_gradients=True,
    trains=True,
)
def loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss

    # By default the weight's gradient is an fp32 GEMM, which takes longer than all the rest.
    return fused_linear_cross_entropy_loss(x, targets, weight, ignore_index=NO_TARGET, accumulate_grad_in_fp32=False)
