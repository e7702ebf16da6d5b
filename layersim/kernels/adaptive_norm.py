"""LayerNorm or RMSNorm with a gated residual add and a scale and shift, in bf16 or as a padded FP8 operand."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.direct import Direct
from layersim.kernels.fp8 import padded_rows, quantised
from layersim.kernels.launch import require, sizes, whole_row

THREAD_VALUES = 8


@triton.jit(do_not_specialize=["rows", "padded"])
def layersim_adaptive_norm(
    x: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    rows: int,
    padded: int,
    eps: float,
    GATE_STRIDE: tl.constexpr,
    GAMMA_STRIDE: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    CENTERED: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, entry = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    inside = column < DIM
    live = inside & (row < rows)
    place = (entry * rows + row) * DIM + column
    # Every load comes before the first sum or store, so that the kernel waits for memory only once.
    values = tl.load(x + place, live, 0.0).to(tl.float32)
    if residual is not None:
        before = tl.load(residual + place, live, 0.0).to(tl.float32)
    if gate is not None:
        gates = tl.load(gate + entry * GATE_STRIDE + column, live, 0.0).to(tl.float32)
    if weight is not None:
        weights = tl.load(weight + column, live, 0.0).to(tl.float32)
    if gamma is not None:
        gain = tl.load(gamma + entry * GAMMA_STRIDE + column, live, 0.0).to(tl.float32)
    if beta is not None:
        shift = tl.load(beta + entry * BETA_STRIDE + column, live, 0.0).to(tl.float32)
    if scale is not None:
        divisor = tl.load(scale)

    if residual is not None:
        if gate is not None:
            values *= gates
        values += before
        tl.store(total + place, values, live)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values, 0) / DIM, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / DIM + eps)
    if gamma is not None:
        values *= 1.0 + gain
    if weight is not None:
        values *= weights
    if beta is not None:
        values += shift
    if scale is not None:
        tl.store(out + (entry * padded + row) * DIM + column, quantised(values, divisor, live), inside)
    else:
        tl.store(out + place, values, live)


_LAUNCH = Direct(layersim_adaptive_norm)


def adaptive_norm(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    centered: bool,
    scale: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(1 + gamma) * norm(sum) * weight + beta, and sum = residual + gate * x, of x [batch, rows, dim].

    gate, gamma and beta [batch, dim] may be slices of wider rows. Given `scale` and `out` [batch * padded, dim], the
    first result is `out`: each batch entry's rows over the scale in e4m3, then zeros up to `padded`.
    """
    batch, rows, dim = shape = sizes("x", x, 3)
    require("x", x, shape, dense=True)
    if residual is not None:
        require("residual", residual, shape, dense=True)
    if weight is not None:
        require("weight", weight, (dim,))
    strides = (
        0 if gate is None else require("gate", gate, (batch, dim))[0],
        0 if gamma is None else require("gamma", gamma, (batch, dim))[0],
        0 if beta is None else require("beta", beta, (batch, dim))[0],
    )
    if scale is None or out is None:
        scale, out, padded = None, x.new_empty(shape), rows
    else:
        padded = padded_rows(out, scale, batch, rows, dim)
    total = x if residual is None else x.new_empty(shape)
    columns, warps = whole_row(dim, THREAD_VALUES)
    tensors = x, residual, gate, weight, gamma, beta, scale, out, total
    constants = *strides, centered, dim, columns
    _LAUNCH((padded, batch, 1), tensors, (rows, padded, float(eps)), constants, warps, x.get_device())
    return out, total
