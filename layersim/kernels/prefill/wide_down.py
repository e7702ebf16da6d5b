"""The experts' second GEMM for any width, in bf16 or block FP8. It adds each row to its token's sum, or stores it."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.experts_down import Tiling
from layersim.kernels.launch import dividing

IN_FP8, SHORT_TILES, TALL_TILES = Tiling(64, 128, 8, 4, 3), Tiling(128, 64, 4, 4, 3), Tiling(256, 64, 4, 8, 4)


@triton.jit
def _tile(
    operands: tl.tuple,
    tile: tl.tuple,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SUMMED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    hidden, hidden_scales, down, down_scales, order, out = operands
    expert, start, rows, column, span = tile
    STEPS: tl.constexpr = WIDTH // DEPTH
    row = tl.arange(0, ROWS)
    live, place = row < rows, (start + row).to(tl.int64)
    choice = tl.load(order + place, live, 0)
    first_target = out + (choice // TOP_K if SUMMED else choice).to(tl.int64) * HIDDEN + column
    inputs = hidden + place[:, None] * WIDTH + tl.arange(0, DEPTH)[None, :]
    for turn in tl.range(span, flatten=True):
        matrix_row, total = expert * HIDDEN + column + turn * COLUMNS, tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(STEPS):
            part = tl.trans(down.load([matrix_row, step * DEPTH]))
            values = tl.load(inputs + step * DEPTH, live[:, None], 0.0)
            if hidden_scales is None:
                total = tl.dot(values, part, total)
            else:
                scale = tl.load(hidden_scales + place * STEPS + step, live, 0.0)
                scale *= tl.load(down_scales + matrix_row // 128 * STEPS + step)
                total += tl.dot(values, part) * scale[:, None]
        target = (first_target + turn * COLUMNS)[:, None] + tl.arange(0, COLUMNS)[None, :]
        if SUMMED:
            tl.atomic_add(target, total.to(tl.bfloat16), live[:, None], sem="relaxed")
        else:
            tl.store(target, total, live[:, None])


@triton.jit(do_not_specialize=["span"])
def layersim_experts_wide_down(
    hidden: tl.tensor,
    hidden_scales: tl.tensor,
    down: tl.tensor,
    down_scales: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    span: int,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    entry = tiles + tl.program_id(0) * 3
    expert, start, rows = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    operands = hidden, hidden_scales, down, down_scales, order, out
    tile = expert, start, rows, tl.program_id(1) * span * COLUMNS, span
    if (rows > 0) & (expert < HELD):
        if ROWS > 64 and rows <= 64:
            _tile(operands, tile, TOP_K, HIDDEN, WIDTH, COLUMNS, DEPTH, SUMMED, 64)
        else:
            _tile(operands, tile, TOP_K, HIDDEN, WIDTH, COLUMNS, DEPTH, SUMMED, ROWS)


def wide_down(
    hidden: Tensor,
    hidden_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    order: Tensor,
    tiles: Tensor,
    rows: int,
    out: Tensor,
) -> None:
    """Adds to out [tokens, hidden], or fills this rank's choices of out [tokens, top_k, hidden]."""
    held, size, width = down.shape
    tiling = IN_FP8 if down_scales is not None else TALL_TILES if rows > 64 else SHORT_TILES
    columns = dividing(size, most=tiling.columns)
    strip = dividing(size, most=tiling.span * tiling.columns)
    matrix = TensorDescriptor.from_tensor(down.view(-1, width), [columns, tiling.depth])
    layersim_experts_wide_down[len(tiles), size // strip](
        *(hidden, hidden_scales, matrix, down_scales, order, tiles, out, strip // columns),
        *(held, len(order) // len(out), size, width, rows, columns, tiling.depth, out.ndim == 2),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
