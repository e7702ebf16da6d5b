"""Routed SwiGLU experts in bf16 or block FP8, and their sum with the shared expert.

The second GEMM adds each row to its token's sum by bf16 atomics. All experts finish one strip of columns before the
next, so that the strip stays in the L2 cache. The order of the additions, and so the last bit, varies between runs.
"""

import torch
from torch import Tensor

from layersim.kernels.expert_rows import sorted_rows
from layersim.kernels.experts_up import project_up
from layersim.kernels.fp8 import BLOCK
from layersim.kernels.launch import require, sizes
from layersim.kernels.prefill.experts_up_fp8 import project_up_fp8
from layersim.kernels.prefill.start_sum import start_sum
from layersim.kernels.prefill.wide_down import wide_down

MULTIPLE, MOST_SORTED = 64, 1023
FEW_ROWS = 48
"""With fewer than this for each expert, reading the weights is all the work, and smaller tiles are faster."""
NARROW = (128, 256)
"""The widths at which a tile's rows fit in registers."""
Sorting = tuple[Tensor, Tensor, int]
"""The results of `sorted_rows`, and the rows of a whole tile."""
Scaled = tuple[Tensor, Tensor | None]
"""bf16 values and None, or e4m3 values and their block scales."""


def experts(x: Scaled, gate_up: Scaled, down: Scaled, weights: Tensor, ids: Tensor, first: int, total: int) -> Tensor:
    """Each token's weighted expert outputs, [tokens, top_k, hidden], with zeros for experts of other ranks.

    gate_up [held, 2 * width, hidden] and down [held, hidden, width] are the experts from number `first` of `total`.
    """
    hidden, sorting = _activations(x, gate_up, down, weights, ids, first, total)
    new = x[0].new_empty if len(down[0]) == total else x[0].new_zeros
    out = new(*ids.shape, x[0].shape[1], dtype=torch.bfloat16)
    _project_down(hidden, down, sorting, out)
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
    hidden, sorting = _activations(x, gate_up, down, weights, ids, first, total)
    if shared is None or shared_gate is None:
        out = x[0].new_zeros(*x[0].shape, dtype=torch.bfloat16)
    else:
        out = start_sum(shared, shared_gate, len(ids), x[0].shape[1])
    _project_down(hidden, down, sorting, out)
    return out


def _activations(
    x: Scaled, gate_up: Scaled, down: Scaled, weights: Tensor, ids: Tensor, first: int, total: int
) -> tuple[Scaled, Sorting]:
    (held, size, width), (tokens, top_k) = sizes("down", down[0], 3), sizes("ids", ids, 2)
    dtype, multiple = (torch.bfloat16, MULTIPLE) if x[1] is None else (torch.float8_e4m3fn, BLOCK)
    if size % multiple or width % multiple:
        raise ValueError(f"hidden and width must be multiples of {multiple}, not {size} and {width}")
    require("x", x[0], (tokens, size), dtype, dense=True)
    if x[1] is not None:
        require("the transposed scales of x", x[1].T, (size // BLOCK, tokens), torch.float32)
    for name, (values, scales), outputs, inputs in (("gate_up", gate_up, 2 * width, size), ("down", down, size, width)):
        require(name, values, (held, outputs, inputs), dtype, dense=True)
        if scales is not None:
            require(
                f"the scales of {name}", scales, (held, outputs // BLOCK, inputs // BLOCK), torch.float32, dense=True
            )
    require("weights", weights, (tokens, top_k), torch.float32, dense=True)
    require("ids", ids, (tokens, top_k), torch.int32, dense=True)
    rows = 64 if tokens * top_k < FEW_ROWS * total else 128
    if held < total <= MOST_SORTED:
        # The other ranks' choices would all queue on one counter. This sorts them too, after this rank's own.
        ids, first, held = (ids - first) % total, 0, total
    sorting = *sorted_rows(ids, first, held, rows), rows
    if x[1] is None or gate_up[1] is None:
        return (project_up(x[0], gate_up[0], weights, *sorting), None), sorting
    return project_up_fp8(x[0], x[1], gate_up[0], gate_up[1], weights, *sorting), sorting


def _project_down(hidden: Scaled, down: Scaled, sorting: Sorting, out: Tensor) -> None:
    if down[0].shape[2] in NARROW:
        from layersim.kernels.prefill.narrow_down import narrow_down

        narrow_down(*hidden, *down, *sorting, out)  # type: ignore[arg-type]
    else:
        wide_down(*hidden, *down, *sorting, out)  # type: ignore[arg-type]
