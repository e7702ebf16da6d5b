"""SiLU or GELU, gated or not, over a few hundred rows: in bf16 or as a padded FP8 operand."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.direct import Direct
from layersim.kernels.fp8 import padded_rows, quantised
from layersim.kernels.launch import ceil_div, require, sizes
from layersim.kernels.sigmoid import sigmoid

TILE, SMALL_TILE = (512, 4, ""), (256, 8, "evict_last")
"""Columns, warps and the loads' cache hint. The hint speeds up a tiny launch; a large one would crowd the cache."""
FEW_VALUES = 16_384


@triton.jit(do_not_specialize=["live_rows"])
def layersim_activation(
    gate: tl.tensor,
    up: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    live_rows: int,
    FUNCTION: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    HINT: tl.constexpr,
) -> None:
    across = (DIM + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < DIM
    # The padding's programs start last, and would otherwise end last too.
    if row >= live_rows:
        tl.store(out + row * DIM + column, tl.zeros([COLUMNS], tl.float32), inside)
        return
    values = tl.load(gate + row * GATE_STRIDE + column, inside, 0.0, eviction_policy=HINT).to(tl.float32)
    if up is not None:
        ups = tl.load(up + row * UP_STRIDE + column, inside, 0.0, eviction_policy=HINT).to(tl.float32)
    if scale is not None:
        divisor = tl.load(scale, eviction_policy=HINT)
    if FUNCTION == "silu":
        values *= sigmoid(values)
    elif FUNCTION == "gelu":
        # (1 + tanh(u)) / 2 is sigmoid(2 u).
        values *= sigmoid(values * (1.5957691216057308 + 0.07135481627260025 * values * values))
    if up is not None:
        values *= ups
    if scale is not None:
        tl.store(out + row * DIM + column, quantised(values, divisor, inside), inside)
    else:
        tl.store(out + row * DIM + column, values, inside)


_LAUNCH = Direct(layersim_activation)


def activation(
    function: Literal["silu", "gelu", "none"],
    gate: Tensor,
    up: Tensor | None,
    scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """function(gate) * up as [batch * rows, dim]. gate and up [batch, rows, dim] may be slices of wider rows.

    Given `scale` and `out` [batch * padded, dim], it returns `out`: those rows over the scale in e4m3, then zeros.
    """
    batch, rows, dim = shape = sizes("gate", gate, 3)
    strides = _row_stride("gate", gate, shape), 0 if up is None else _row_stride("up", up, shape)
    if scale is None or out is None:
        scale, out, padded = None, gate.new_empty(batch * rows, dim), rows
    else:
        padded = padded_rows(out, scale, batch, rows, dim)
    columns, warps, hint = SMALL_TILE if batch * rows * dim <= FEW_VALUES else TILE
    grid, constants = (batch * padded * ceil_div(dim, columns), 1, 1), (function, *strides, dim, columns, hint)
    _LAUNCH(grid, (gate, up, scale, out), (batch * rows,), constants, warps, gate.get_device())
    return out


def _row_stride(name: str, tensor: Tensor, shape: tuple[int, ...]) -> int:
    (batch, rows, _), strides = shape, require(name, tensor, shape)
    if rows == 1:  # the stride of an axis of one is arbitrary
        return strides[0]
    if batch > 1 and strides[0] != rows * strides[1]:
        raise ValueError(f"{name} must have evenly spaced rows across the batch, but its strides are {list(strides)}")
    return strides[1]
