"""The experts of so few tokens that they rarely share one. Each choice reads its own expert."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.decode.products import paired_rows, paired_swiglu, spread, vector_product
from layersim.kernels.decode.tiles import Tile


@triton.jit(do_not_specialize=["first", "held"])
def layersim_choice_up(
    x: tl.tensor,
    gate_up: tl.tensor,
    ids: tl.tensor,
    inner: tl.tensor,
    first: int,
    held: int,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    block, choice = tl.program_id(0), tl.program_id(1)
    expert = tl.load(ids + choice).to(tl.int64) - first
    if (expert >= 0) & (expert < held):
        matrix, row = gate_up + expert * (2 * WIDTH * HIDDEN), paired_rows(block, WIDTH, ROWS)
        products = vector_product(x + choice // TOP_K * HIDDEN, matrix, row, HIDDEN, COLUMNS)
        column = block * (ROWS // 2) + tl.arange(0, ROWS // 2)
        tl.store(inner + choice * WIDTH + column[None, :], paired_swiglu(products[None, :]))


@triton.jit(do_not_specialize=["first", "held"])
def layersim_choice_down(
    inner: tl.tensor,
    down: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    first: int,
    held: int,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = spread(tl.program_id(0) * ROWS + tl.arange(0, ROWS), COLUMNS)
    choice = tl.program_id(1)
    expert, weight = tl.load(ids + choice).to(tl.int64) - first, tl.load(weights + choice)
    inside = (expert >= 0) & (expert < held) & (column < WIDTH)
    matrix = tl.load(down + (expert * HIDDEN + row) * WIDTH + column, inside, 0.0, eviction_policy="evict_first")
    vector = tl.load(inner + choice * WIDTH + column, inside, 0.0)
    tl.store(
        out + choice * HIDDEN + row, tl.sum(matrix.to(tl.float32) * vector.to(tl.float32), 2, keep_dims=True) * weight
    )


def by_choice(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, up: Tile, back: Tile
) -> Tensor:
    (held, hidden, width), (tokens, top_k) = down.shape, ids.shape
    inner, out = x.new_empty(tokens, top_k, width), x.new_empty(tokens, top_k, hidden)
    layersim_choice_up[2 * width // up.rows, tokens * top_k](
        x, gate_up, ids, inner, first, held, hidden, width, top_k, up.rows, up.columns, **up.options
    )
    layersim_choice_down[hidden // back.rows, tokens * top_k](
        inner, down, weights, ids, out, first, held, hidden, width, back.rows, back.columns, **back.options
    )
    return out
