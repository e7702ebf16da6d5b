"""SwiGLU of a fused gate and up projection."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, require, sizes, tile


@triton.jit(do_not_specialize=["tokens"])
def layersim_swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Consecutive programs take consecutive memory.
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    gate = tl.load(gate_up + row * STRIDE + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * STRIDE + WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def swiglu(gate_up: Tensor) -> Tensor:
    """[tokens, 2 * width], the gate first, to silu(gate) * up."""
    tokens, both = shape = sizes("gate_up", gate_up, 2)
    if both % 2:
        raise ValueError(f"gate_up must have an even number of columns, not {both}")
    stride, width = require("gate_up", gate_up, shape)[0], both // 2
    rows, columns = tile(width)
    out = gate_up.new_empty(tokens, width)
    programs = ceil_div(tokens, rows) * ceil_div(width, columns)
    layersim_swiglu[(programs,)](gate_up, out, tokens, stride, width, rows, columns)
    return out
