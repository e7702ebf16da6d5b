"""The experts' first GEMM. It ends with SwiGLU and the routing weight, so its wide result is never stored."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.launch import dividing

DEPTH, STAGES = 64, 4


@triton.jit
def _tile(
    x: tl.tensor,
    gate_up: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    hidden: tl.tensor,
    tile: tl.tuple,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, start, rows, first_column = tile
    row = tl.arange(0, ROWS)
    choice = tl.load(order + start + row, row < rows, 0)
    weight = tl.load(weights + choice)
    inputs = x + (choice // TOP_K).to(tl.int64)[:, None] * HIDDEN + tl.arange(0, DEPTH)[None, :]
    # The gate's columns and up's make one wide product, which reads the rows from shared memory only once.
    total = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
    for step in range(0, HIDDEN, DEPTH):
        part = tl.reshape(gate_up.load([2 * expert, first_column, step]), [2 * COLUMNS, DEPTH])
        total = tl.dot(tl.load(inputs + step), tl.trans(part), total)
    gate, up = tl.split(tl.permute(tl.reshape(total, [ROWS, 2, COLUMNS]), [0, 2, 1]))
    target = hidden + (start + row).to(tl.int64)[:, None] * WIDTH + first_column + tl.arange(0, COLUMNS)[None, :]
    tl.store(target, gate * tl.sigmoid(gate) * up * weight[:, None], (row < rows)[:, None])


@triton.jit
def layersim_experts_up(
    x: tl.tensor,
    gate_up: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    hidden: tl.tensor,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    entry = tiles + tl.program_id(0) // (WIDTH // COLUMNS) * 3
    expert, rows = tl.load(entry), tl.load(entry + 2)
    tile = expert, tl.load(entry + 1), rows, tl.program_id(0) % (WIDTH // COLUMNS) * COLUMNS
    if (rows > 0) & (expert < HELD):
        # An expert's last tile is half empty on average.
        if rows <= ROWS // 2:
            _tile(x, gate_up, weights, order, hidden, tile, TOP_K, HIDDEN, WIDTH, ROWS // 2, COLUMNS, DEPTH)
        else:
            _tile(x, gate_up, weights, order, hidden, tile, TOP_K, HIDDEN, WIDTH, ROWS, COLUMNS, DEPTH)


def project_up(x: Tensor, gate_up: Tensor, weights: Tensor, order: Tensor, tiles: Tensor, rows: int) -> Tensor:
    """The weighted activations [choices, width], in `order`. `tiles` have at most `rows` rows."""
    held, width, size = len(gate_up), gate_up.shape[1] // 2, x.shape[1]
    columns, hidden = dividing(width, most=rows), x.new_empty(len(order), width)
    matrix = TensorDescriptor.from_tensor(gate_up.view(2 * held, width, size), [2, columns, DEPTH])
    layersim_experts_up[(len(tiles) * width // columns,)](
        *(x, matrix, weights, order, tiles, hidden),
        *(held, weights.shape[1], size, width, rows, columns, DEPTH),
        num_warps=rows // 16,
        num_stages=STAGES,
    )
    return hidden
