"""The gated RMSNorm of each head with a backward pass, which keeps only the inputs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from layersim.kernels.backward.partial_sums import new_partials, summed
from layersim.kernels.gated_norm import gated_norm
from layersim.kernels.launch import ceil_div, whole_row
from layersim.kernels.sigmoid import sigmoid

PROGRAMS, TILE_VALUES, STAGES = 528, 1024, 3
"""Each program takes tiles in turn, and sums the weight's gradient over them."""


@triton.jit(do_not_specialize=["tokens"])
def layersim_gated_norm_backward(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_z: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    eps: float,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    Z_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # The weights are loaded in the tile's shape. In another layout they would send each tile through shared memory.
    channel = tl.arange(0, COLUMNS)
    column = tl.broadcast_to(channel[None, :], [ROWS, COLUMNS])
    weights = tl.load(weight + column, column < DIM, 0.0).to(tl.float32)
    d_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, tokens * HEADS, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)[:, None]
        token, head, place = (row // HEADS).to(tl.int64), row % HEADS, row.to(tl.int64) * DIM + column
        inside = (token < tokens) & (column < DIM)
        values = tl.load(x + token * X_STRIDE + head * X_HEAD_STRIDE + column, inside, 0.0).to(tl.float32)
        gate = tl.load(z + token * Z_STRIDE + head * Z_HEAD_STRIDE + column, inside, 0.0).to(tl.float32)
        incoming = tl.load(d_out + place, inside, 0.0).to(tl.float32)
        scale, opened = tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + eps), sigmoid(gate)
        normed, silu = values * scale, gate * opened
        d_weight += incoming * silu * normed
        d_normed = incoming * silu * weights
        tl.store(d_z + place, incoming * normed * weights * (opened + silu * (1.0 - opened)), inside)
        tl.store(d_x + place, (d_normed - normed * (tl.sum(d_normed * normed, 1)[:, None] / DIM)) * scale, inside)
    tl.store(partials + tl.program_id(0) * DIM + channel, tl.sum(d_weight, 0), channel < DIM)


class GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, z, weight)
        ctx.eps = eps
        return gated_norm(x, z, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, z, weight = ctx.saved_tensors
        (tokens, heads, dim), d_x, d_z = x.shape, x.new_empty(x.shape), x.new_empty(x.shape)
        columns, warps = whole_row(dim)
        rows = max(TILE_VALUES // columns, 1)
        partials = new_partials(min(ceil_div(tokens * heads, rows), PROGRAMS), weight)
        layersim_gated_norm_backward[(len(partials),)](
            *(x, z, weight, d_out.contiguous(), d_x, d_z, partials, tokens, ctx.eps),
            *(*x.stride()[:2], *z.stride()[:2], heads, dim, rows, columns, STAGES if columns <= 8192 else 1),
            num_warps=max(warps, 4),
        )
        return d_x, d_z, summed(partials, weight), None
