"""A projection of few tokens, alone or with the SwiGLU or the sigmoid gate that follows it."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.decode.products import matrix_product, paired_rows, paired_swiglu, vector_product
from layersim.kernels.decode.tiles import linear_tile
from layersim.kernels.launch import ceil_div, require, sizes
from layersim.kernels.sigmoid import sigmoid


@triton.jit(do_not_specialize=["tokens"])
def layersim_skinny_linear(
    x: tl.tensor,
    weight: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    tokens: int,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SWIGLU: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row = paired_rows(block, WIDTH, ROWS) if SWIGLU else block * ROWS + tl.arange(0, ROWS)
    if gate is not None:
        scale = tl.load(gate + token * GATE_STRIDE, token < tokens, 0.0).to(tl.float32)
    if TOKENS == 1:
        result = vector_product(x + tl.program_id(1) * X_STRIDE, weight, row, INPUTS, COLUMNS)[None, :]
    else:
        result = matrix_product(x + token * X_STRIDE, token < tokens, weight + row * INPUTS, INPUTS, COLUMNS)
    if SWIGLU:
        result = paired_swiglu(result)
    if gate is not None:
        result *= sigmoid(scale)[:, None]
    column = block * result.shape[1] + tl.arange(0, result.shape[1])
    tl.store(out + token[:, None] * WIDTH + column[None, :], result, token[:, None] < tokens)


def linear(x: Tensor, weight: Tensor, gate: Tensor | None = None, swiglu: bool = False) -> Tensor:
    """x [tokens, inputs] by weight [outputs, inputs]. Then SwiGLU, or times sigmoid(gate [tokens, 1]), if asked for."""
    (tokens, inputs), outputs = sizes("x", x, 2), len(weight)
    stride = require("x", x, (tokens, inputs))[0]
    require("weight", weight, (outputs, inputs), dense=True)
    gate_stride = 0 if gate is None else require("gate", gate, (tokens, 1))[0]
    tile, width = linear_tile(tokens, outputs, inputs, swiglu), outputs // (1 + swiglu)
    out = x.new_empty(tokens, width)
    layersim_skinny_linear[outputs // tile.rows, ceil_div(tokens, tile.tokens)](
        x, weight, gate, out, tokens, stride, gate_stride, inputs, width, swiglu, *tile[:3], **tile.options
    )
    return out
