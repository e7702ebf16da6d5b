"""Routed SwiGLU experts in bf16 or block FP8, and their sum with the shared expert.

The second GEMM adds each row to its token's sum by bf16 atomics. All experts finish one strip of columns before the
next, so that the strip stays in the L2 cache. The order of the additions, and so the last bit, varies between runs.
"""

import torch
from torch import Tensor

from layersim.kernels.expert_choices import Choices, require_experts, sorted_choices
from layersim.kernels.experts import FEW_ROWS, MULTIPLE
from layersim.kernels.experts_up import project_up
from layersim.kernels.fp8 import BLOCK
from layersim.kernels.launch import require
from layersim.kernels.prefill.experts_up_fp8 import project_up_fp8
from layersim.kernels.prefill.start_sum import start_sum
from layersim.kernels.prefill.wide_down import wide_down

NARROW = (128, 256)
"""The widths at which a tile's rows fit in registers."""
Scaled = tuple[Tensor, Tensor | None]
"""bf16 values and None, or e4m3 values and their block scales."""


def experts(x: Scaled, gate_up: Scaled, down: Scaled, weights: Tensor, ids: Tensor, first: int, total: int) -> Tensor:
    """Each token's weighted expert outputs, [tokens, top_k, hidden], with zeros for experts of other ranks.

    gate_up [held, 2 * width, hidden] and down [held, hidden, width] are the experts from number `first` of `total`.
    """
    hidden, choices, rows = _activations(x, gate_up, down, weights, ids, first, total)
    new = x[0].new_empty if len(down[0]) == total else x[0].new_zeros
    out = new(*ids.shape, x[0].shape[1], dtype=torch.bfloat16)
    _project_down(hidden, down, choices, rows, out)
    return out


def summed_experts(
    x: Scaled,
    gate_up: Scaled,
    down: Scaled,
    weights: Tensor,
    ids: Tensor,
    first: int,
    total: int,
    shared: Tensor | None,
    shared_gate: Tensor | None,
) -> Tensor:
    """The sum of `experts` over each token's choices, plus shared * sigmoid(shared_gate): [tokens, hidden]."""
    hidden, choices, rows = _activations(x, gate_up, down, weights, ids, first, total)
    if shared is None or shared_gate is None:
        out = x[0].new_zeros(*x[0].shape, dtype=torch.bfloat16)
    else:
        out = start_sum(shared, shared_gate, len(ids), x[0].shape[1])
    _project_down(hidden, down, choices, rows, out)
    return out


def _activations(
    x: Scaled, gate_up: Scaled, down: Scaled, weights: Tensor, ids: Tensor, first: int, total: int
) -> tuple[Scaled, Choices, int]:
    """The first GEMM's result, the sorted choices, and the rows of a whole tile."""
    multiple, dtype = (MULTIPLE, torch.bfloat16) if x[1] is None else (BLOCK, torch.float8_e4m3fn)
    require_experts(x[0], gate_up[0], down[0], weights, ids, multiple, dtype)
    if x[1] is not None:
        require("the transposed scales of x", x[1].T, (x[0].shape[1] // BLOCK, len(ids)), torch.float32)
    for name, (values, scales) in (("gate_up", gate_up), ("down", down)):
        if scales is not None:
            held, outputs, inputs = values.shape
            blocks = held, outputs // BLOCK, inputs // BLOCK
            require(f"the scales of {name}", scales, blocks, torch.float32, dense=True)
    rows = 64 if ids.numel() < FEW_ROWS * total else 128
    choices = sorted_choices(ids, first, len(down[0]), total, rows)
    if x[1] is None or gate_up[1] is None:
        return (project_up(x[0], gate_up[0], weights, *choices, rows), None), choices, rows
    return project_up_fp8(x[0], x[1], gate_up[0], gate_up[1], weights, *choices, rows), choices, rows


def _project_down(hidden: Scaled, down: Scaled, choices: Choices, rows: int, out: Tensor) -> None:
    if down[0].shape[2] in NARROW:
        from layersim.kernels.prefill.narrow_down import narrow_down

        narrow_down(*hidden, *down, *choices, rows, out)
    else:
        wide_down(*hidden, *down, *choices, rows, out)
