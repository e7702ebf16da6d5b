"""The experts' second GEMM, which puts each row back in its token's place."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.launch import dividing


class Tiling(NamedTuple):
    columns: int
    depth: int
    span: int
    """Tiles of columns that one program takes in turn."""
    warps: int
    stages: int


def tiling_for(rows: int, width: int) -> Tiling:
    """The fastest of those tried on an H200. At a width of 256 a tile's rows stay in shared memory throughout."""
    if rows < 128:
        return Tiling(128, 64, 1, 4, 3)
    if width == 256:
        return Tiling(64, 256, 64, 8, 4)
    return Tiling(128, 64, 8, 4, 3) if width < 256 else Tiling(256, 64, 4, 8, 3)


@triton.jit
def _tile(
    hidden: tl.tensor,
    down: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    tile: tl.tuple,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    expert, start, rows, first_column = tile
    row, matrix_row = tl.arange(0, ROWS), expert * HIDDEN + first_column
    choice = tl.load(order + start + row, row < rows, 0)
    inputs = hidden + (start + tl.minimum(row, rows - 1)).to(tl.int64)[:, None] * WIDTH + tl.arange(0, DEPTH)[None, :]
    target = out + choice.to(tl.int64)[:, None] * HIDDEN + first_column + tl.arange(0, COLUMNS)[None, :]
    if DEPTH == WIDTH:
        held = tl.load(inputs)
        for turn in range(SPAN):
            part = down.load([matrix_row + turn * COLUMNS, 0])
            tl.store(target + turn * COLUMNS, tl.dot(held, tl.trans(part)), (row < rows)[:, None])
    else:
        for turn in tl.range(SPAN, flatten=True):
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for step in range(0, WIDTH, DEPTH):
                part = down.load([matrix_row + turn * COLUMNS, step])
                total = tl.dot(tl.load(inputs + step), tl.trans(part), total)
            tl.store(target + turn * COLUMNS, total, (row < rows)[:, None])


@triton.jit
def layersim_experts_down(
    hidden: tl.tensor,
    down: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    HELD: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    across = HIDDEN // (SPAN * COLUMNS)
    entry, column = tiles + tl.program_id(0) // across * 3, tl.program_id(0) % across * SPAN * COLUMNS
    expert, start, rows = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    tile = expert, start, rows, column
    if expert == HELD:
        row = tl.arange(0, ROWS)
        choice = tl.load(order + start + row, row < rows, 0).to(tl.int64)
        for step in range(0, SPAN * COLUMNS, 64):
            target = out + choice[:, None] * HIDDEN + column + step + tl.arange(0, 64)[None, :]
            tl.store(target, 0.0, (row < rows)[:, None])
    elif rows > 0:
        # Rows that stay in shared memory leave no room there for a second size of tile.
        if DEPTH < WIDTH and rows <= ROWS // 2:
            _tile(hidden, down, order, out, tile, HIDDEN, WIDTH, ROWS // 2, COLUMNS, DEPTH, SPAN)
        else:
            _tile(hidden, down, order, out, tile, HIDDEN, WIDTH, ROWS, COLUMNS, DEPTH, SPAN)


def project_down(hidden: Tensor, down: Tensor, order: Tensor, tiles: Tensor, rows: int) -> Tensor:
    """From `project_up`'s result to [choices, hidden], with zeros for the choices of other ranks."""
    held, size, width = down.shape
    tiling = tiling_for(rows, width)
    columns, out = dividing(size, most=tiling.columns), hidden.new_empty(len(order), size)
    span = next(span for span in range(tiling.span, 0, -1) if size // columns % span == 0)
    matrix = TensorDescriptor.from_tensor(down.view(-1, width), [columns, tiling.depth])
    layersim_experts_down[(len(tiles) * size // (span * columns),)](
        *(hidden, matrix, order, tiles, out),
        *(held, size, width, rows, columns, tiling.depth, span),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
