"""RMSNorm of each head, gated by SiLU."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import TILE_ELEMENTS, ceil_div, require, sizes, whole_row
from layersim.kernels.sigmoid import sigmoid


@triton.jit(do_not_specialize=["tokens"])
def layersim_gated_norm(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: int,
    eps: float,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    Z_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // HEADS, row % HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < DIM)
    values = tl.load(x + token * X_STRIDE + head * X_HEAD_STRIDE + column, inside, 0.0).to(tl.float32)
    gate = tl.load(z + token * Z_STRIDE + head * Z_HEAD_STRIDE + column, inside, 0.0).to(tl.float32)
    weights = tl.load(weight + column, column < DIM, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + eps)
    tl.store(out + row * DIM + column, normed * weights * gate * sigmoid(gate), inside)


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    """rmsnorm(x) * weight * silu(z) for each head: [tokens, heads, dim] to [tokens, heads * dim]."""
    tokens, heads, dim = shape = sizes("x", x, 3)
    strides = require("x", x, shape)[:2] + require("z", z, shape)[:2]
    require("weight", weight, (dim,))
    columns, warps = whole_row(dim)
    rows = max(TILE_ELEMENTS // columns, 1)
    out = x.new_empty(tokens, heads * dim)
    layersim_gated_norm[(ceil_div(tokens * heads, rows),)](
        x, z, weight, out, tokens, eps, *strides, heads, dim, rows, columns, num_warps=max(warps, 4)
    )
    return out
