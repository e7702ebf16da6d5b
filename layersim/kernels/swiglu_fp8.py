"""SwiGLU of a fused gate and up projection, quantised in the same pass."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.fp8 import BLOCK, new_operand, scale_for, scaled, scaled_by_block
from layersim.kernels.launch import WIDEST_ROW, ceil_div, power_of_two, require, sizes
from layersim.kernels.sigmoid import sigmoid

COLUMNS = 2048


@triton.jit(do_not_specialize=["tokens"])
def layersim_swiglu_fp8(
    gate_up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    SCALING: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    across = (WIDTH + PIECES * COLUMNS - 1) // (PIECES * COLUMNS)
    row, first = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * PIECES * COLUMNS
    # A row's scale needs the whole row. It is held in pieces, so that few lanes lie past its end.
    pieces = ()  # type: tuple
    largest = tl.zeros([COLUMNS], tl.float32)
    for piece in tl.static_range(PIECES):
        column = first + piece * COLUMNS + tl.arange(0, COLUMNS)
        gate = tl.load(gate_up + row * STRIDE + column, column < WIDTH, 0.0).to(tl.float32)
        up = tl.load(gate_up + row * STRIDE + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        values = gate * sigmoid(gate) * up
        pieces += (values,)
        largest = tl.maximum(largest, tl.abs(values))
    if SCALING == "row":
        scale = scale_for(tl.max(largest, 0))
        tl.store(scales + row, scale)
    elif SCALING == "tensor":
        scale = tl.load(scales)
    for piece in tl.static_range(PIECES):
        column = first + piece * COLUMNS + tl.arange(0, COLUMNS)
        if SCALING == "block":
            block = (first + piece * COLUMNS) // 128
            small = scaled_by_block(pieces[piece], scales + row, tokens, block, WIDTH // 128, COLUMNS)
        else:
            small = scaled(pieces[piece], scale)
        tl.store(out + row * WIDTH + column, small, column < WIDTH)


def swiglu_fp8(gate_up: Tensor, scale: Tensor | None, scaling: str) -> tuple[Tensor, Tensor]:
    """[tokens, 2 * width], the gate first, to silu(gate) * up as e4m3 values and scales."""
    tokens, both = shape = sizes("gate_up", gate_up, 2)
    if both % 2 or both > 2 * WIDEST_ROW:
        raise ValueError(f"gate_up must have an even number of columns, at most {2 * WIDEST_ROW:,}, not {both:,}")
    stride, width = require("gate_up", gate_up, shape)[0], both // 2
    out, scales = new_operand(gate_up, tokens, width, scale, scaling)
    columns = min(max(power_of_two(width), BLOCK), COLUMNS)
    across = ceil_div(width, columns)
    pieces = across if scaling == "row" else 1
    warps = max(columns // (512 if pieces <= 4 else 256), 1)
    layersim_swiglu_fp8[(tokens * across // pieces,)](
        gate_up, out, scales, tokens, scaling, stride, width, columns, pieces, num_warps=warps
    )
    return out, scales
