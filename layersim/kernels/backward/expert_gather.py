"""The experts' GEMMs that gather rows of the tokens: the first of the forward pass, and the first of the backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.expert_choices import Choices
from layersim.kernels.launch import dividing
from layersim.kernels.sigmoid import sigmoid

ROWS = 128
"""The rows of a whole tile, in all GEMMs that go through the sorted choices."""
DEPTH, WARPS = 64, 8


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    """The left and the right half of the columns."""
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def _activate(
    tensors: tl.tuple,
    tile: tl.tuple,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    x, gate_up, weights, order, projected, hidden = tensors
    expert, start, rows, first_column = tile
    row, column = tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)[None, :]
    choice = tl.load(order + start + row, row < rows, 0)
    weight = tl.load(weights + choice)
    inputs = x + (choice // TOP_K).to(tl.int64)[:, None] * HIDDEN + tl.arange(0, DEPTH)[None, :]
    total = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
    for step in range(0, HIDDEN, DEPTH):
        part = tl.reshape(gate_up.load([2 * expert, first_column, step]), [2 * COLUMNS, DEPTH])
        total = tl.dot(tl.load(inputs + step), tl.trans(part), total)
    gate, up = _halves(total)
    place, inside = (start + row).to(tl.int64)[:, None] * WIDTH, (row < rows)[:, None]
    tl.store(projected + 2 * place + column, gate, inside)
    tl.store(projected + 2 * place + WIDTH + column, up, inside)
    tl.store(hidden + place + column, gate * sigmoid(gate) * up * weight[:, None], inside)


@triton.jit
def layersim_experts_activate(
    x: tl.tensor,
    gate_up: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    projected: tl.tensor,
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
    tensors = x, gate_up, weights, order, projected, hidden
    if (rows > 0) & (expert < HELD):
        if rows <= ROWS // 2:
            _activate(tensors, tile, TOP_K, HIDDEN, WIDTH, ROWS // 2, COLUMNS, DEPTH)
        else:
            _activate(tensors, tile, TOP_K, HIDDEN, WIDTH, ROWS, COLUMNS, DEPTH)


def activate(x: Tensor, gate_up: Tensor, weights: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
    """The projections [choices, 2 * width] and their weighted SwiGLU [choices, width], in the sorted order."""
    held, width, size, count = len(gate_up), gate_up.shape[1] // 2, x.shape[1], len(choices.order)
    columns = dividing(width, most=128)
    projected, hidden = x.new_empty(count, 2 * width), x.new_empty(count, width)
    matrix = TensorDescriptor.from_tensor(gate_up.view(2 * held, width, size), [2, columns, DEPTH])
    layersim_experts_activate[(len(choices.tiles) * width // columns,)](
        *(x, matrix, weights, choices.order, choices.tiles, projected, hidden),
        *(held, weights.shape[1], size, width, ROWS, columns, DEPTH),
        num_warps=WARPS,
        num_stages=4,
    )
    return projected, hidden


@triton.jit
def _activate_backward(
    tensors: tl.tuple,
    tile: tl.tuple,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    d_out, down, weights, order, projected, d_projected, hidden, d_weights = tensors
    expert, start, rows, first_column = tile
    row = tl.arange(0, ROWS)
    choice = tl.load(order + start + row, row < rows, 0)
    weight = tl.load(weights + choice)[:, None]
    inputs = d_out + (choice // TOP_K).to(tl.int64)[:, None] * HIDDEN + tl.arange(0, DEPTH)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(0, HIDDEN, DEPTH):
        total = tl.dot(tl.load(inputs + step), down.load([expert * HIDDEN + step, first_column]), total)
    place, inside = (start + row).to(tl.int64)[:, None] * WIDTH, (row < rows)[:, None]
    # The whole tile's projections would not fit in the registers beside it.
    parts = _halves(total.to(tl.bfloat16))
    parts = _halves(parts[0]) + _halves(parts[1])
    products = tl.zeros([ROWS], tl.float32)
    for index in tl.static_range(4):
        column = first_column + index * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        gate = tl.load(projected + 2 * place + column, inside, 0.0).to(tl.float32)
        up = tl.load(projected + 2 * place + WIDTH + column, inside, 0.0).to(tl.float32)
        d_hidden, opened = parts[index].to(tl.float32), sigmoid(gate)
        silu = gate * opened
        products += tl.sum(d_hidden * silu * up, 1)
        tl.store(hidden + place + column, silu * up * weight, inside)
        d_hidden *= weight
        tl.store(d_projected + 2 * place + column, d_hidden * up * (opened + silu * (1.0 - opened)), inside)
        tl.store(d_projected + 2 * place + WIDTH + column, d_hidden * silu, inside)
    tl.atomic_add(d_weights + choice, products, row < rows, sem="relaxed")


@triton.jit
def layersim_experts_activate_backward(
    d_out: tl.tensor,
    down: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    projected: tl.tensor,
    d_projected: tl.tensor,
    hidden: tl.tensor,
    d_weights: tl.tensor,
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
    tensors = d_out, down, weights, order, projected, d_projected, hidden, d_weights
    if (rows > 0) & (expert < HELD):
        if rows <= ROWS // 2:
            _activate_backward(tensors, tile, TOP_K, HIDDEN, WIDTH, ROWS // 2, COLUMNS, DEPTH)
        else:
            _activate_backward(tensors, tile, TOP_K, HIDDEN, WIDTH, ROWS, COLUMNS, DEPTH)


def activate_backward(
    d_out: Tensor, down: Tensor, weights: Tensor, projected: Tensor, choices: Choices
) -> tuple[Tensor, Tensor, Tensor]:
    """From the gradient [tokens, hidden] of the experts' sum, those of `projected` and `weights`.

    The third result is `activate`'s second, which is cheaper to make again than to keep.
    """
    held, size, width = down.shape
    columns = dividing(width, most=256)
    d_projected, hidden = projected.new_empty(projected.shape), projected.new_empty(len(projected), width)
    d_weights = torch.zeros_like(weights)
    matrix = TensorDescriptor.from_tensor(down.view(-1, width), [DEPTH, columns])
    layersim_experts_activate_backward[(len(choices.tiles) * width // columns,)](
        *(d_out, matrix, weights, choices.order, choices.tiles, projected, d_projected, hidden, d_weights),
        *(held, weights.shape[1], size, width, ROWS, columns, DEPTH),
        num_warps=WARPS,
        num_stages=4 if columns == 256 else 3,  # with three, two narrow programs share an SM
    )
    return d_projected, d_weights, hidden
