"""The residual add and RMSNorm with a backward pass, which keeps only the sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from layersim.kernels.backward.partial_sums import new_partials, summed
from layersim.kernels.launch import whole_row
from layersim.kernels.norm import add_norm

PROGRAMS, THREAD_VALUES, STAGES = 528, 16, 3
"""Each program takes rows in turn, and sums the weight's gradient over them."""


@triton.jit(do_not_specialize=["tokens"])
def layersim_add_norm_backward(
    total: tl.tensor,
    weight: tl.tensor,
    d_out: tl.tensor,
    d_total: tl.tensor,
    d_x: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    eps: float,
    STRIDE: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    inside = column < HIDDEN
    weights = tl.load(weight + column, inside, 0.0).to(tl.float32)
    if ZERO_CENTERED:
        weights += 1.0
    d_weight = tl.zeros([COLUMNS], tl.float32)
    for token in tl.range(tl.program_id(0), tokens, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(token, tl.int64)
        values = tl.load(total + row * STRIDE + column, inside, 0.0).to(tl.float32)
        incoming = tl.load(d_out + row * HIDDEN + column, inside, 0.0).to(tl.float32)
        passed = 0.0 if d_total is None else tl.load(d_total + row * HIDDEN + column, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 0) / HIDDEN + eps)
        normed, d_normed = values * scale, incoming * weights
        d_weight += incoming * normed
        along = tl.sum(d_normed * normed, 0) / HIDDEN
        tl.store(d_x + row * HIDDEN + column, (d_normed - normed * along) * scale + passed, inside)
    tl.store(partials + tl.program_id(0) * HIDDEN + column, d_weight, inside)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        _, residual, weight, ctx.eps, ctx.zero_centered = args
        out, total = add_norm(*args)
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        return out, None if residual is None else total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        d_x, d_weight = d_total, None
        if d_out is not None:
            (tokens, hidden), d_x = total.shape, total.new_empty(total.shape)
            columns, warps = whole_row(hidden, THREAD_VALUES)
            stages = STAGES if columns <= 8192 else 1
            partials = new_partials(min(tokens, PROGRAMS if columns <= 2048 else PROGRAMS // 2), weight)
            layersim_add_norm_backward[(len(partials),)](
                *(total, weight, d_out.contiguous(), None if d_total is None else d_total.contiguous(), d_x, partials),
                *(tokens, ctx.eps, total.stride(0), ctx.zero_centered, hidden, columns, stages),
                num_warps=warps,
            )
            d_weight = summed(partials, weight)
        return d_x, d_x if ctx.needs_input_grad[1] else None, d_weight, None, None


def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    """As `add_norm`."""
    out, total = _Norm.apply(x, residual, weight, eps, zero_centered)
    return out, x if total is None else total
