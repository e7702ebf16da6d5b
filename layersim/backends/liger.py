"""Liger's Triton kernels, called as Functions: `liger_kernel.functional` prefers other code on Hopper."""

from typing import Any

import torch
from torch import Tensor

from layersim.backends.base import Library
from layersim.backends.limits import at_most
from layersim.backends.shared import norm_then_rotate

LIBRARY = Library("liger", ("liger-kernel",), "liger")
ROW_LIMIT = 65_536


@LIBRARY.backend("norm", "rms_norm_forward_kernel", limits=(at_most("hidden", ROW_LIMIT),), trains=True)
def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    if residual is None:
        return LigerRMSNormFunction.apply(x, weight, eps, float(zero_centered), "gemma", False), x
    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, eps, float(zero_centered), "gemma")


@LIBRARY.backend("swiglu", "_swiglu_fused_gate_up_forward_kernel", limits=(at_most("width", ROW_LIMIT),), trains=True)
def swiglu(gate_up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    return LigerFusedGateUpSiLUMulFunction.apply(gate_up)


@LIBRARY.backend("rotary", "_triton_rope")
def rotary(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    def rotate(q: Tensor, k: Tensor, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = torch.index_select(table, 0, positions).chunk(2, dim=1)
        q, k = LigerStridedRopeFunction.apply(q[None], k[None], cos, sin, table.shape[1], 1)
        return q[0], k[0]

    return norm_then_rotate(norm, rotate, *args)


@LIBRARY.backend("swiglu_pair", "_swiglu_forward_kernel", limits=(at_most("width", ROW_LIMIT),), trains=True)
def swiglu_pair(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


@LIBRARY.backend(
    "loss",
    "liger_cross_entropy_kernel",
    caveat="liger's loss makes its gradients in the forward pass",
    early_gradients=True,
    trains=True,
)
def loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(x, weight, targets)[0]
