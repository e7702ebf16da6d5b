"""Routed SwiGLU experts and their sum as one autograd function.

The sum's gradient is the same for all of a token's experts, so the backward GEMMs gather it by token.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from layersim.kernels.backward.expert_gather import ROWS, activate, activate_backward
from layersim.kernels.backward.expert_scatter import scatter
from layersim.kernels.backward.expert_sum import shared_gate_backward, sum_rows
from layersim.kernels.backward.expert_weights import expert_bounds, weight_gradient
from layersim.kernels.expert_choices import Choices, require_experts, sorted_choices
from layersim.kernels.experts import MULTIPLE
from layersim.kernels.launch import require


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, gate_up, down, weights, shared, shared_gate, ids, ctx.first, total = args
        choices = sorted_choices(ids, ctx.first, len(down), total, ROWS)
        projected, hidden = activate(x, gate_up, weights, choices)
        gated = (None, None) if shared_gate is None else (shared, shared_gate)
        ctx.save_for_backward(x, gate_up, down, weights, *gated, ids, projected, *choices)
        routed = scatter(hidden, down, choices, transposed=True)
        return sum_rows(routed, ids, ctx.first, len(down), shared, shared_gate)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, down, weights, shared, shared_gate, ids, projected, *sorting = ctx.saved_tensors
        choices, d_out, needed = Choices(*sorting), d_out.contiguous(), ctx.needs_input_grad
        d_shared, d_gate = (d_out, None) if shared is None else shared_gate_backward(d_out, shared, shared_gate)
        d_projected, d_weights, hidden = activate_backward(d_out, down, weights, projected, choices)
        order, bounds = choices.order, expert_bounds(choices.tiles, len(down))
        d_down = weight_gradient(hidden, d_out, order, bounds, transposed=True) if needed[2] else None
        d_gate_up = weight_gradient(d_projected, x, order, bounds, transposed=False) if needed[1] else None
        d_x = None
        if needed[0]:
            d_x = sum_rows(scatter(d_projected, gate_up, choices, transposed=False), ids, ctx.first, len(down))
        return d_x, d_gate_up, d_down, d_weights, d_shared if needed[4] else None, d_gate, None, None, None


def summed_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    ids: Tensor,
    first: int,
    total: int,
    shared: Tensor | None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's experts and of `shared`, which is scaled by sigmoid(shared_gate) if given.

    gate_up [held, 2 * width, hidden] and down [held, hidden, width] are the experts from number `first` of `total`.
    """
    require_experts(x, gate_up, down, weights, ids, MULTIPLE)
    if shared is not None:
        require("shared", shared, x.shape, dense=True)
    if shared_gate is not None:
        require("shared_gate", shared_gate, (len(x), 1), dense=True)
    return _Experts.apply(x, gate_up, down, weights, shared, shared_gate, ids, first, total)
