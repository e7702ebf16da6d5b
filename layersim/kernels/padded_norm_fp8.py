"""Adaptive RMSNorm, quantised into the padded operand of an FP8 GEMM."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.fp8 import padded_rows, quantised
from layersim.kernels.launch import require, sizes, whole_row


@triton.jit(do_not_specialize=["rows", "padded"])
def layersim_padded_norm_fp8(
    x: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: int,
    padded: int,
    eps: float,
    GAMMA_STRIDE: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, entry = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    inside = column < DIM
    live = inside & (row < rows)
    values = tl.load(x + (entry * rows + row) * DIM + column, live, 0.0).to(tl.float32)
    weights = tl.load(weight + column, live, 0.0).to(tl.float32)
    gain = tl.load(gamma + entry * GAMMA_STRIDE + column, live, 0.0).to(tl.float32)
    shift = tl.load(beta + entry * BETA_STRIDE + column, live, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 0) / DIM + eps)
    result = quantised((1.0 + gain) * normed * weights + shift, scale, live)
    tl.store(out + (entry * padded + row) * DIM + column, result, inside)


def padded_norm_fp8(
    x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, scale: Tensor, out: Tensor, eps: float = 1e-6
) -> Tensor:
    """Fills and returns out [batch * padded, dim]: each batch entry's rows, then zeros up to `padded`.

    The rows are ((1 + gamma) * rmsnorm(x) * weight + beta) / scale, of x [batch, rows, dim] and weight [dim].
    gamma and beta [batch, dim] may be slices of wider rows.
    """
    batch, rows, dim = shape = sizes("x", x, 3)
    require("x", x, shape, dense=True)
    require("weight", weight, (dim,))
    strides = require("gamma", gamma, (batch, dim))[0], require("beta", beta, (batch, dim))[0]
    padded = padded_rows(out, scale, batch, rows, dim)
    columns, warps = whole_row(dim)
    layersim_padded_norm_fp8[padded, batch](
        x, weight, gamma, beta, scale, out, rows, padded, eps, *strides, dim, columns, num_warps=warps
    )
    return out
