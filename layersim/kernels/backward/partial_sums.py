"""The last step of a small weight's gradient: adding up the sums that the programs made over their own tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div

ROWS, COLUMNS = 256, 16


@triton.jit(do_not_specialize=["rows"])
def layersim_partial_sums(
    partials: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(0, rows, ROWS, loop_unroll_factor=2):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(partials + row.to(tl.int64) * WIDTH + column[None, :], (row < rows) & (column < WIDTH), 0.0)
    tl.store(out + column % LENGTH * (WIDTH // LENGTH) + column // LENGTH, tl.sum(total, 0), column < WIDTH)


def new_partials(programs: int, weight: Tensor) -> Tensor:
    return weight.new_empty(programs, weight.numel(), dtype=torch.float32)


def summed(partials: Tensor, weight: Tensor) -> Tensor:
    """The sum of the rows, in the weight's shape and type. For a matrix, each row holds its transpose."""
    rows, width = partials.shape
    out = weight.new_empty(weight.shape)
    layersim_partial_sums[(ceil_div(width, COLUMNS),)](
        partials, out, rows, width, len(weight), ROWS, COLUMNS, num_warps=8
    )
    return out
