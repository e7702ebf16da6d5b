"""SwiGLU, quantised into the padded operand of an FP8 GEMM."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.fp8 import padded_rows, quantised
from layersim.kernels.launch import ceil_div, require, sizes

COLUMNS, WARPS = 2048, 4
"""Sixteen values for each thread, which is one 16-byte store."""


@triton.jit(do_not_specialize=["live_rows"])
def layersim_padded_swiglu_fp8(
    gate: tl.tensor,
    up: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    live_rows: int,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < DIM
    live = inside & (row < live_rows)
    gates = tl.load(gate + row * GATE_STRIDE + column, live, 0.0).to(tl.float32)
    ups = tl.load(up + row * UP_STRIDE + column, live, 0.0).to(tl.float32)
    tl.store(out + row * DIM + column, quantised(gates * tl.sigmoid(gates) * ups, scale, live), inside)


def padded_swiglu_fp8(gate: Tensor, up: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    """Fills and returns out [batch * padded, dim]: all batch * rows rows of silu(gate) * up / scale, then zeros.

    gate and up [batch, rows, dim] may be slices of wider rows, such as the halves of one projection.
    """
    batch, rows, dim = shape = sizes("gate", gate, 3)
    strides = _row_stride("gate", gate, shape), _row_stride("up", up, shape)
    grid = batch * padded_rows(out, scale, batch, rows, dim), ceil_div(dim, COLUMNS)
    layersim_padded_swiglu_fp8[grid](gate, up, scale, out, batch * rows, *strides, dim, COLUMNS, num_warps=WARPS)
    return out


def _row_stride(name: str, tensor: Tensor, shape: tuple[int, ...]) -> int:
    (batch, rows, _), strides = shape, require(name, tensor, shape)
    if rows == 1:  # the stride of an axis of one is arbitrary
        return strides[0]
    if batch > 1 and strides[0] != rows * strides[1]:
        raise ValueError(f"{name} must have evenly spaced rows across the batch, but its strides are {list(strides)}")
    return strides[1]
