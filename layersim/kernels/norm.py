"""The residual add and RMSNorm, which can quantise its result too."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.fp8 import new_operand, scale_for, scaled, scaled_by_block
from layersim.kernels.launch import require, sizes, whole_row

THREAD_VALUES = 32


@triton.jit(do_not_specialize=["tokens"])
def layersim_add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    operand: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    eps: float,
    SCALING: tl.constexpr,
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
    normed = values * tl.rsqrt(tl.sum(values * values, 0) / HIDDEN + eps) * weights
    if out is not None:
        tl.store(out + row * HIDDEN + column, normed, inside)
    if SCALING == "block":
        small = scaled_by_block(normed, scales + row, tokens, 0, HIDDEN // 128, COLUMNS)
    elif SCALING == "row":
        scale = scale_for(tl.max(tl.abs(normed), 0))
        tl.store(scales + row, scale)
        small = scaled(normed, scale)
    elif SCALING == "tensor":
        small = scaled(normed, tl.load(scales))
    if operand is not None:
        tl.store(operand + row * HIDDEN + column, small, inside)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """rmsnorm(x + residual) * weight and the sum, each [tokens, hidden]. `zero_centered` scales by 1 + weight.

    `overwrite` lets the results take the inputs' places, whose lines may still be in the L2 cache.
    """
    shape = sizes("x", x, 2)
    in_place = overwrite and residual is not None and x.is_contiguous() and residual.is_contiguous()
    out, total = (x, residual) if in_place else (x.new_empty(shape), None)
    return out, _launch(x, residual, weight, eps, zero_centered, out, total, (None, None), "none")


def add_norm_fp8(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    keep: bool,
    scale: Tensor | None,
    scaling: str,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """`add_norm`'s result as e4m3 values and scales, with `keep` in bf16 too, and the sum."""
    tokens, hidden = sizes("x", x, 2)
    operand, out = new_operand(x, tokens, hidden, scale, scaling), x.new_empty(tokens, hidden) if keep else None
    return *operand, out, _launch(x, residual, weight, eps, zero_centered, out, None, operand, scaling)


def _launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    out: Tensor | None,
    total: Tensor | None,
    operand: tuple[Tensor | None, Tensor | None],
    scaling: str,
) -> Tensor:
    tokens, hidden = shape = x.shape
    strides = require("x", x, shape)[0], 0 if residual is None else require("residual", residual, shape)[0]
    require("weight", weight, (hidden,))
    columns, warps = whole_row(hidden, THREAD_VALUES)
    if total is None:
        total = x if residual is None else x.new_empty(shape)
    constants = *strides, zero_centered, hidden, columns
    layersim_add_norm[(tokens,)](
        x, residual, weight, out, total, *operand, tokens, eps, scaling, *constants, num_warps=warps
    )
    return total
