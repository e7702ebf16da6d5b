"""The gates that follow GDN and attention, quantised with block scales in the same pass."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.fp8 import BLOCK, new_operand, scale_for, scaled
from layersim.kernels.launch import ceil_div, require, sizes
from layersim.kernels.sigmoid import sigmoid

ROWS, WARPS = 16, 4


@triton.jit(do_not_specialize=["tokens"])
def layersim_gated_fp8(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    eps: float,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    Z_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # A program takes one block of several tokens, whose scales are neighbours.
    BLOCKS: tl.constexpr = HEADS * DIM // 128
    block = tl.program_id(0) % BLOCKS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, column, live = block // (DIM // 128), block % (DIM // 128) * 128 + tl.arange(0, 128)[None, :], token < tokens
    values = tl.load(x + token * X_STRIDE + head * X_HEAD_STRIDE + column, live, 0.0).to(tl.float32)
    gate = tl.load(z + token * Z_STRIDE + head * Z_HEAD_STRIDE + column, live, 0.0).to(tl.float32)
    gated = values * sigmoid(gate)
    if weight is not None:
        gated *= (
            gate
            * tl.load(weight + tl.broadcast_to(column, values.shape), live).to(tl.float32)
            * tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + eps)
        )
    scale = scale_for(tl.max(tl.abs(gated), 1))[:, None]
    tl.store(out + (token * HEADS + head) * DIM + column, scaled(gated, scale), live)
    tl.store(scales + block.to(tl.int64) * tokens + token, scale, live)


def gated_fp8(x: Tensor, z: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Of x and z [tokens, heads, dim]: rmsnorm(x) * weight * silu(z), or without a weight x * sigmoid(z)."""
    tokens, heads, dim = shape = sizes("x", x, 3)
    if dim % BLOCK or (weight is not None and dim != BLOCK):
        raise ValueError(f"a head must be a multiple of {BLOCK} values, and {BLOCK} to be normalised, not {dim}")
    strides = require("x", x, shape)[:2] + require("z", z, shape)[:2]
    if weight is not None:
        require("weight", weight, (dim,))
    out, scales = new_operand(x, tokens, heads * dim, None, "block")
    layersim_gated_fp8[(ceil_div(tokens, ROWS) * heads * dim // BLOCK,)](
        x, z, weight, out, scales, tokens, eps, *strides, heads, dim, ROWS, num_warps=WARPS
    )
    return out, scales
