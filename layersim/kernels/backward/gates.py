"""The gated delta rule's decay and beta, with a kernel for each pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from layersim.kernels.backward.partial_sums import new_partials, summed
from layersim.kernels.gates import gate_inputs, softplus, store_gates
from layersim.kernels.launch import ceil_div, power_of_two, require, sizes

TILE_VALUES = 512


@triton.jit(do_not_specialize=["tokens"])
def layersim_gates(
    tensors: tl.tuple,
    log_decay: tl.tensor,
    beta: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    store_gates(tensors, log_decay, beta, tl.program_id(0) * ROWS, tokens, STRIDE, HEADS, ROWS, COLUMNS)


@triton.jit(do_not_specialize=["tokens"])
def layersim_gates_backward(
    tensors: tl.tuple,
    d_log_decay: tl.tensor,
    d_beta: tl.tensor,
    d_ba: tl.tensor,
    log_partials: tl.tensor,
    bias_partials: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (head < HEADS)
    b, a, rate = gate_inputs(tensors, row, head, inside, STRIDE, HEADS)
    d_softplus = tl.load(d_log_decay + row * HEADS + head, inside, 0.0) * rate
    d_b = tl.load(d_beta + row * HEADS + head, inside, 0.0) * tl.sigmoid(b) * tl.sigmoid(-b)
    d_a = d_softplus * tl.sigmoid(a)
    tl.store(d_ba + row * 2 * HEADS + head, d_b, inside)
    tl.store(d_ba + row * 2 * HEADS + HEADS + head, d_a, inside)
    tl.store(log_partials + tl.program_id(0) * HEADS + head, tl.sum(d_softplus * softplus(a), 0)[None, :], head < HEADS)
    tl.store(bias_partials + tl.program_id(0) * HEADS + head, tl.sum(d_a, 0)[None, :], head < HEADS)


class Gates(torch.autograd.Function):
    """From ba [tokens, 2 * heads], a_log and dt_bias [heads] to fp32 log_decay and beta [tokens, heads]."""

    @staticmethod
    def forward(ctx: Any, ba: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
        (heads,), tokens = sizes("a_log", a_log, 1), len(ba)
        require("a_log", a_log, (heads,), dtype=None)
        require("dt_bias", dt_bias, (heads,), dtype=None)
        columns = power_of_two(heads)
        rows = max(TILE_VALUES // columns, 1)
        ctx.programs = ceil_div(tokens, rows)
        ctx.sizes = tokens, require("ba", ba, (tokens, 2 * heads))[0], heads, rows, columns
        ctx.save_for_backward(ba, a_log, dt_bias)
        log_decay, beta = (ba.new_empty(tokens, heads, dtype=torch.float32) for _ in range(2))
        layersim_gates[(ctx.programs,)]((ba, a_log, dt_bias), log_decay, beta, *ctx.sizes)
        return log_decay, beta

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_decay: Tensor, d_beta: Tensor) -> tuple[Tensor, ...]:
        ba, *weights = tensors = ctx.saved_tensors
        d_ba, partials = ba.new_empty(ba.shape), [new_partials(ctx.programs, weight) for weight in weights]
        layersim_gates_backward[(ctx.programs,)](
            tensors, d_log_decay.contiguous(), d_beta.contiguous(), d_ba, *partials, *ctx.sizes
        )
        return d_ba, *map(summed, partials, weights)
