"""SwiGLU with a backward pass, which writes the gradients of the gate and of up side by side."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from layersim.kernels.launch import ceil_div, tile
from layersim.kernels.sigmoid import sigmoid
from layersim.kernels.swiglu import swiglu


@triton.jit(do_not_specialize=["tokens"])
def layersim_swiglu_backward(
    gate_up: tl.tensor,
    d_out: tl.tensor,
    d_gate_up: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    gate = tl.load(gate_up + row * STRIDE + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * STRIDE + WIDTH + column, inside, 0.0).to(tl.float32)
    incoming = tl.load(d_out + row * WIDTH + column, inside, 0.0).to(tl.float32)
    opened = sigmoid(gate)
    silu = gate * opened
    tl.store(d_gate_up + row * 2 * WIDTH + column, incoming * up * (opened + silu * (1.0 - opened)), inside)
    tl.store(d_gate_up + row * 2 * WIDTH + WIDTH + column, incoming * silu, inside)


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return swiglu(gate_up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (gate_up,), (tokens, width) = ctx.saved_tensors, d_out.shape
        d_gate_up, (rows, columns) = gate_up.new_empty(gate_up.shape), tile(width)
        layersim_swiglu_backward[(ceil_div(tokens, rows) * ceil_div(width, columns),)](
            gate_up, d_out.contiguous(), d_gate_up, tokens, gate_up.stride(0), width, rows, columns
        )
        return d_gate_up
