"""flash-linear-attention's Triton kernels."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.backends.base import Library, at_most
from layersim.backends.shared import norm_then_rotate, packed_scan
from layersim.backends.tuning import Lengths, tuned_at
from layersim.ops.batch import Batch
from layersim.ops.gdn import L2_EPS, split_heads
from layersim.ops.norm import norm_scale
from layersim.spec.calls import Shape

LIBRARY = Library("fla", ("fla-core",), "fla")
WIDEST_TILED_ROW = 512
"""Up to this width, fla's norms take several rows at once and are tuned for each range of row counts."""


def _norm_range(shape: Shape) -> list[Lengths]:
    """The ranges end at 2,048 rows and at each doubling of that."""
    return [(max(2048, 1 << (shape.tokens - 1).bit_length()),)] if shape["hidden"] <= WIDEST_TILED_ROW else []


def gated_norm_range(shape: Shape) -> list[Lengths]:
    """The ranges end at the multiples of 65,536 rows, and each head of a token is a row."""
    rows = -(-shape.tokens * shape["heads"] // 2**16) * 2**16
    return [(rows // shape["heads"],)] if shape["dim"] <= WIDEST_TILED_ROW else []


def delta_rule(*inputs: Tensor, state: Tensor, batch: Batch, **options: Any) -> tuple[Tensor, Tensor]:
    # Otherwise fla hands the call to FlashQLA whenever that is installed.
    os.environ["FLA_FLASH_QLA"] = "0"
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return packed_scan(chunk_gated_delta_rule, *inputs, state=state, batch=batch, state_v_first=True, **options)


@LIBRARY.backend(
    "gdn",
    "chunk_gated_delta_rule_fwd_kernel_inter_solve",
    limits=(at_most("key_dim", 256),),
    slow_compile=True,
    trains=True,
)
@tuned_at("gdn")
def gdn(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    return delta_rule(q, k, v, log_decay, beta, state=state, batch=batch)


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


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor, batch: Batch) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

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


@LIBRARY.backend("conv", "causal_conv1d_fwd_kernel")
@tuned_at("conv")
def conv(x: Tensor, weight: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    return _conv(x, weight, None, cache, batch)


LIBRARY.backend("conv_bias", "causal_conv1d_fwd_kernel")(tuned_at("conv_bias")(_conv))


@LIBRARY.backend("norm", "layer_norm_fwd_kernel", trains=True)
@tuned_at("norm", then=_norm_range)
def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    from fla.modules.norm.layernorm import rms_norm

    scale = norm_scale(weight, True) if zero_centered else weight
    if residual is None:
        return rms_norm(x, scale, None, eps=eps), x
    return rms_norm(x, scale, None, residual=residual, eps=eps, prenorm=True)


@LIBRARY.backend("gated_norm", "layer_norm_gated_fwd_kernel", trains=True)
@tuned_at("gated_norm", then=gated_norm_range)
def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, z, weight, None, eps=eps).flatten(1)


@LIBRARY.backend("swiglu", "swiglu_fwd_kernel", trains=True)
@tuned_at("swiglu")
def swiglu(gate_up: Tensor) -> Tensor:
    from fla.modules.activations import swiglu

    return swiglu(*gate_up.chunk(2, dim=1))


@LIBRARY.backend("rotary", "rotary_embedding", limits=(at_most("head_dim", 256),))
def rotary(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    from fla.modules.rotary import rotary_embedding

    def rotate(q: Tensor, k: Tensor, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (half.contiguous() for half in torch.index_select(table, 0, positions).chunk(2, dim=1))
        q, k = (rotary_embedding(x.contiguous()[None], cos, sin, inplace=True)[0] for x in (q, k))
        return q, k

    return norm_then_rotate(norm, rotate, *args)
