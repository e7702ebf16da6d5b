"""The experts' GEMM that puts rows back in their tokens' places: the last of each pass."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.backward.expert_gather import ROWS
from layersim.kernels.expert_choices import Choices
from layersim.kernels.experts_down import Tiling
from layersim.kernels.launch import dividing


def tiling_for(inner: int) -> Tiling:
    """The fastest of those tried on an H200. With a depth of `inner`, a tile's rows stay in shared memory."""
    if inner == 256:
        return Tiling(64, 256, 64, 8, 4)
    if inner < 256:
        return Tiling(128, 64, 8, 4, 3)
    return Tiling(256, 64, 4, 8, 3) if inner < 1024 else Tiling(256, 64, 1, 8, 4)


@triton.jit
def _part(
    matrices: tl.tensor,
    expert: tl.tensor,
    step: int,
    column: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        part = tl.trans(matrices.load([expert * HIDDEN + column, step]))
    else:
        part = matrices.load([expert * INNER + step, column])
    return part


@triton.jit
def _tile(
    tensors: tl.tuple,
    tile: tl.tuple,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    source, matrices, order, out = tensors
    expert, start, rows, first_column = tile
    row = tl.arange(0, ROWS)
    choice = tl.load(order + start + row, row < rows, 0)
    target = out + choice.to(tl.int64)[:, None] * HIDDEN + first_column + tl.arange(0, COLUMNS)[None, :]
    if DEPTH == INNER:
        kept = source.load([start, 0])
        for turn in range(SPAN):
            part = _part(matrices, expert, 0, first_column + turn * COLUMNS, HIDDEN, INNER, TRANSPOSED)
            tl.store(target + turn * COLUMNS, tl.dot(kept, part), (row < rows)[:, None])
    else:
        for turn in tl.range(SPAN, flatten=True):
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for step in range(0, INNER, DEPTH):
                part = _part(matrices, expert, step, first_column + turn * COLUMNS, HIDDEN, INNER, TRANSPOSED)
                total = tl.dot(source.load([start, step]), part, total)
            tl.store(target + turn * COLUMNS, total, (row < rows)[:, None])


@triton.jit
def layersim_experts_scatter(
    source: tl.tensor,
    half_source: tl.tensor,
    matrices: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    HELD: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    across = HIDDEN // (SPAN * COLUMNS)
    entry = tiles + tl.program_id(0) // across * 3
    expert, rows = tl.load(entry), tl.load(entry + 2)
    tile = expert, tl.load(entry + 1), rows, tl.program_id(0) % across * SPAN * COLUMNS
    if (rows > 0) & (expert < HELD):
        # Rows that stay in shared memory leave no room there for a second size of tile.
        if DEPTH < INNER and rows <= ROWS // 2:
            _tile((half_source, matrices, order, out), tile, HIDDEN, INNER, TRANSPOSED, ROWS // 2, COLUMNS, DEPTH, SPAN)
        else:
            _tile((source, matrices, order, out), tile, HIDDEN, INNER, TRANSPOSED, ROWS, COLUMNS, DEPTH, SPAN)


def scatter(source: Tensor, matrices: Tensor, choices: Choices, transposed: bool) -> Tensor:
    """Sorted rows [choices, inner] times matrices [held, inner, hidden], or `transposed` [held, hidden, inner].

    Returns [choices, hidden] in the tokens' order. The rows of other ranks' experts are left unwritten.
    """
    inner, size = source.shape[1], matrices.shape[1 if transposed else 2]
    tiling = tiling_for(inner)
    columns, out = dividing(size, most=tiling.columns), source.new_empty(len(source), size)
    span = next(span for span in range(tiling.span, 0, -1) if size // columns % span == 0)
    block = [columns, tiling.depth] if transposed else [tiling.depth, columns]
    layersim_experts_scatter[(len(choices.tiles) * size // (span * columns),)](
        *(TensorDescriptor.from_tensor(source, [rows, tiling.depth]) for rows in (ROWS, ROWS // 2)),
        *(TensorDescriptor.from_tensor(matrices.flatten(0, 1), block), choices.order, choices.tiles, out),
        *(len(matrices), size, inner, transposed, ROWS, columns, tiling.depth, span),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
