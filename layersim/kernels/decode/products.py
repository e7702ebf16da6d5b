"""The inner loops of a projection of few tokens, which the dense layers and the experts share."""

import triton
import triton.language as tl

from layersim.kernels.sigmoid import sigmoid

MOST_UNROLLED = tl.constexpr(16)
"""The time to compile a longer unrolled loop grows so fast that it reaches minutes."""


@triton.jit
def spread(row: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Indices of rows [a, b, 1] and columns [a, 1, COLUMNS], where a rows are one 16-byte load for each of 128 threads.

    Each thread then loads the part of a vector that it needs. Otherwise the weights pass through shared memory.
    """
    abreast: tl.constexpr = min(1024 // COLUMNS, row.shape[0])
    column = tl.broadcast_to(tl.arange(0, COLUMNS)[None, None, :], [abreast, 1, COLUMNS])
    return tl.reshape(row, [abreast, row.shape[0] // abreast])[:, :, None], column


@triton.jit
def _terms(vector: tl.tensor, rows: tl.tensor, start: int, column: tl.tensor) -> tl.tensor:
    weights = tl.load(rows + start + column, eviction_policy="evict_first")
    return weights.to(tl.float32) * tl.load(vector + start + column).to(tl.float32)


@triton.jit
def vector_product(
    vector: tl.tensor, matrix: tl.tensor, row: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The fp32 products of one vector with some rows of a matrix. It is unrolled, so that all loads start at once."""
    rows, column = spread(row, COLUMNS)
    total = tl.zeros([rows.shape[0], rows.shape[1], COLUMNS], tl.float32)
    if INPUTS <= MOST_UNROLLED * COLUMNS:
        for start in tl.static_range(0, INPUTS, COLUMNS):
            total += _terms(vector, matrix + rows * INPUTS, start, column)
    else:
        for start in tl.range(0, INPUTS, COLUMNS, loop_unroll_factor=8):
            total += _terms(vector, matrix + rows * INPUTS, start, column)
    return tl.reshape(tl.sum(total, 2), row.shape)


@triton.jit
def matrix_product(
    vectors: tl.tensor, used: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """fp32 [vectors, rows], from pointers to the start of each. The weights take the tensor cores' long side."""
    column = tl.arange(0, COLUMNS)
    total = tl.zeros([rows.shape[0], vectors.shape[0]], tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        weights = tl.load(rows[:, None] + start + column[None, :], eviction_policy="evict_first")
        values = tl.load(vectors[None, :] + start + column[:, None], used[None, :], 0.0)
        total = tl.dot(weights, values, total)
    return tl.trans(total)


@triton.jit
def paired_rows(block: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """`ROWS` rows of a gate_up matrix, in which each row of the gate is followed by its row of up."""
    place = tl.arange(0, ROWS)
    return block * (ROWS // 2) + place // 2 + place % 2 * WIDTH


@triton.jit
def paired_swiglu(products: tl.tensor) -> tl.tensor:
    """The SwiGLU of products [tokens, rows] whose rows are `paired_rows`."""
    gate, up = tl.split(tl.reshape(products, [products.shape[0], products.shape[1] // 2, 2]))
    return gate * sigmoid(gate) * up
