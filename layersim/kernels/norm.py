"""The residual add and RMSNorm."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import require, sizes, whole_row


@triton.jit
def layersim_add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    eps: float,
    X_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    inside = column < HIDDEN
    values = tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32)
    weights = tl.load(weight + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * RESIDUAL_STRIDE + column, inside, 0.0).to(tl.float32)
        tl.store(total + row * HIDDEN + column, values, inside)
    if ZERO_CENTERED:
        weights += 1.0
    normed = values * tl.rsqrt(tl.sum(values * values, 0) / HIDDEN + eps)
    tl.store(out + row * HIDDEN + column, normed * weights, inside)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """rmsnorm(x + residual) * weight and the sum, each [tokens, hidden]. `zero_centered` scales by 1 + weight."""
    tokens, hidden = shape = sizes("x", x, 2)
    strides = require("x", x, shape)[0], 0 if residual is None else require("residual", residual, shape)[0]
    require("weight", weight, (hidden,))
    columns, warps = whole_row(hidden)
    out, total = x.new_empty(shape), x if residual is None else x.new_empty(shape)
    layersim_add_norm[(tokens,)](
        x, residual, weight, out, total, eps, *strides, zero_centered, hidden, columns, num_warps=warps
    )
    return out, total
